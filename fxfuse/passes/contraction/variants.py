"""The other forms that algebra gives a product: spread over a sum or a `cat`, or moved ahead of a lookup."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxfuse.ir.index import Axis, Index, axes_in, bind, radix_axes
from fxfuse.ir.sizes import product as size_product
from fxfuse.ir.terms import Element, Gathered, Joined, Pointwise, Term
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.product import Product, product_of
from fxfuse.passes.lift.arithmetic import SUMS
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.step import replaced

OPENABLE = frozenset((*SUMS, *MATMULS, *JOINS, *GATHERS))
_DEPTH = 2
_MOST_TERMS = 16


@dataclass(frozen=True)
class Variants:
    """A product, and perhaps another form of it. All lifting is done before any of them is planned."""

    product: Product
    other: Spread | Lookup | None = None

    @property
    def nests_lookups(self) -> bool:
        """Whether it would be computed for every pair of two tables' rows."""
        return isinstance(self.other, Lookup) and isinstance(self.other.inner.other, Lookup)


@dataclass(frozen=True)
class Spread:
    terms: tuple[Variants, ...]


@dataclass(frozen=True)
class Lookup:
    """`inner` is the product for every row of a table, from which `rows` then picks."""

    inner: Variants
    row: Index
    rows: Element
    wraps_negative: bool


def variants_of(expander: Expander, product: Product, depth: int = _DEPTH) -> Variants:
    """Only the largest factor that has a promising form is opened."""
    sizes = [expander.site.count(factor.axes) for factor in product.factors] if depth else []
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place])[:2]:
        if found := expander.opened(product.factors[place], OPENABLE):
            term, ops = found
            rest = replace(product, ops=product.ops + ops)
            if isinstance(term, Gathered):
                other: Spread | Lookup | None = _lookup(expander, rest, place, term, depth)
            else:
                terms = (_over_join if isinstance(term, Joined) else _over_sum)(expander, rest, place, term)
                is_usable = 0 < len(terms) <= _MOST_TERMS and all(x.factors and x.is_usable for x in terms)
                other = (
                    Spread(tuple(variants_of(expander, x, depth - 1) for x in terms)) if is_usable else None
                )
            if other:
                return Variants(product, other)
    return Variants(product)


def summands(expander: Expander, term: Term, depth: int = _MOST_TERMS) -> list[Product]:
    """Of a sum or difference, and of those directly within it. Empty for any other term."""
    if not (depth and isinstance(term, Pointwise) and term.name in ("add", "sub")):
        return []
    found = []
    for place, operand in enumerate(term.operands):
        part = product_of(operand)
        if part is None or not part.is_usable:
            return []
        part = expander.expanded(part.times(Product(scale=-1 if place and term.name == "sub" else 1)))
        found += _nested(expander, part, depth - 1) or [part]
    return found


def _nested(expander: Expander, part: Product, depth: int) -> list[Product]:
    found = len(part.factors) == 1 and expander.opened(part.factors[0], SUMS)
    if not found:
        return []
    return [part.times(Product(ops=found[1])).times(x, 0) for x in summands(expander, found[0], depth)]


def _is_dense(piece: Product, axes: tuple[Axis, ...]) -> bool:
    """Whether a factor is as large as the piece itself."""
    return any(set(axes) <= set(factor.axes) for factor in piece.factors)


def _over_sum(expander: Expander, product: Product, place: int, term: Term) -> list[Product]:
    pieces, axes = summands(expander, term), product.factors[place].axes
    is_promising = any(x.summed for x in pieces) or not any(_is_dense(x, axes) for x in pieces)
    return [product.times(piece, place) for piece in pieces] if is_promising else []


def _over_join(expander: Expander, product: Product, place: int, term: Term) -> list[Product]:
    """For a `cat` along axes that are summed."""
    assert isinstance(term, Joined)
    axes, size = radix_axes(term.position), sum(piece.size for piece in term.pieces)
    if not axes or not set(axes) <= set(product.summed) or len(term.pieces) > _MOST_TERMS:
        return []
    if term.position.constant != 0 or size_product(axis.size for axis in axes) != size:
        return []
    terms, is_promising = [], False
    for piece in term.pieces:
        loop = Index.over(piece.size)
        loops = (*(Index.of(axis) for axis in product.summed if axis not in axes), loop)
        rest = replace(product.substitute(bind([term.position], [loop + piece.start])), loops=loops)
        element = piece.at(loop).substitute(bind([term.position], [loop + piece.start]))
        inner = expander.expanded(Product((element,)))
        parts = _nested(expander, inner, _MOST_TERMS)
        parts = parts if parts and not any(_is_dense(x, element.axes) for x in parts) else [inner]
        is_promising |= not all(_is_dense(x, element.axes) for x in parts)
        terms += [rest.times(part, place) for part in parts]
    return terms if is_promising else []


def _lookup(expander: Expander, product: Product, place: int, term: Gathered, depth: int) -> Lookup | None:
    """For a table that one tensor of indices picks from, along axes that are not summed."""
    picked = [(dim, entry) for dim, entry in enumerate(term.index) if isinstance(entry, Element)]
    if len(picked) != 1 or not product.summed:
        return None
    (dim, rows), count = picked[0], expander.site.count
    row = Index.over(term.value.shape[dim])
    table = Element(term.value, replaced(term.index, dim, row), term.time)
    if not (row.axes and rows.is_plain and table.is_plain) or set(rows.axes) & set(product.summed):
        return None
    if count(axes_in([row])) >= count(rows.axes):
        return None
    inner = product.times(Product((table,)), place)
    return Lookup(variants_of(expander, inner, depth - 1), row, rows, term.wraps_negative)

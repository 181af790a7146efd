"""The other forms that algebra gives a product, such as spread over a sum, or moved ahead of a lookup."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from fxfuse.ir.index import Axis, Index, bind, radix_axes
from fxfuse.ir.sizes import product as size_product
from fxfuse.ir.terms import Element, Gathered, Joined, Term
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.contraction.op import accumulator_for
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.picks import Picks
from fxfuse.passes.algebra.product import Product, product_of
from fxfuse.passes.algebra.sums import Summand, is_addition, summands_of
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.lift.pointwise import SUMS
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.rules.contraction.cancellation import dtype_to_spread_in
from fxfuse.passes.rules.contraction.index_maps import one_hot_of, without_diagonals
from fxfuse.passes.rules.contraction.stand_ins import StandIn, binned, gathered

OPENABLE = frozenset((*SUMS, *MATMULS, *JOINS, *GATHERS))
_DEPTH = 2
_MOST_TERMS = 16
Closed = frozenset[Value]  # factors that must not be opened


@dataclass(frozen=True)
class Variants:
    """A product, and perhaps another form of it. All lifting is done before any of them is planned."""

    product: Product
    other: Variants | Spread | Lookup | Indexed | None = None

    @property
    def nests_lookups(self) -> bool:
        """Whether it would be computed for every pair of two tables' rows."""
        return isinstance(self.other, Lookup) and isinstance(self.other.inner.other, Lookup)


@dataclass(frozen=True)
class Spread:
    """A product with a sum as a sum of products, as `x @ (a + b)` is `x @ a + x @ b`."""

    terms: tuple[Variants, ...]
    dtype: torch.dtype  # the narrowest in which the terms may be computed and added


@dataclass(frozen=True)
class Lookup:
    """`inner` is the product for every row of a table, from which the indices then pick."""

    inner: Variants
    table: Element
    picks: Picks


@dataclass(frozen=True)
class Indexed:
    """`inner` has stand-ins among its factors. Eager reads only the picked rows of `table`."""

    inner: Variants
    stand_ins: tuple[StandIn, ...]
    table: Element | None = None


def variants_of(
    expander: Expander, product: Product, depth: int = _DEPTH, closed: Closed = frozenset()
) -> Variants:
    """Index maps come first. Of the other factors, only the largest that has a promising form is opened."""
    if simpler := without_diagonals(expander, product):
        return Variants(product, variants_of(expander, simpler, depth, closed))
    sizes = [expander.site.count(factor.axes) for factor in product.factors] if depth else []
    for place in sorted(range(len(sizes)), key=lambda place: -sizes[place])[:2]:
        is_open = product.factors[place].value not in closed
        if is_open and (other := _other_form(expander, product, place, depth - 1, closed)):
            return Variants(product, other)
    return Variants(product)


def _other_form(
    expander: Expander, product: Product, place: int, depth: int, closed: Closed
) -> Variants | Spread | Lookup | Indexed | None:
    factor = product.factors[place]
    if one_hot := one_hot_of(expander, factor):
        rest = product.times(Product(ops=one_hot[1]), place)
        return _indexed(expander, rest, one_hot[0], None, depth, closed)
    if merged := expander.repeated(product, place):
        return variants_of(expander, merged, depth, closed)
    is_shared_lookup = expander.source(factor).name in GATHERS and expander.is_worth_repeating(product, place)
    if not (found := expander.opened(factor, OPENABLE, is_shared_lookup)):
        return None
    opening = _Opening(expander, product, place, *found, depth, closed)
    if isinstance(opening.term, Gathered):
        return _lookup(opening)
    return _over_join(opening) if isinstance(opening.term, Joined) else _over_sum(opening)


@dataclass(frozen=True)
class _Opening:
    """`ops` make the factor at `place` as `term`. `depth` and `closed` hold for the new form's products."""

    expander: Expander
    product: Product
    place: int
    term: Term
    ops: tuple[Op, ...]
    depth: int
    closed: Closed

    @property
    def rest(self) -> Product:
        return replace(self.product, ops=self.product.ops + self.ops)

    def variants(self, product: Product, closed: Iterable[Element] = ()) -> Variants:
        return variants_of(self.expander, product, self.depth, self.closed | {x.value for x in closed})


def products_in(expander: Expander, term: Term) -> list[Product]:
    """Those that a sum or difference adds up. Empty for any other term."""

    def scaled_sum(term: Term) -> Summand | None:
        part = product_of(term)
        part = expander.expanded(part) if part and part.is_usable else None
        found = expander.opened(part.factors[0], SUMS) if part and len(part.factors) == 1 else None
        if not (part and found and _adds_products(found[0])):
            return None
        return Summand(found[0], part.times(Product(ops=found[1]), 0))

    if not _adds_products(term):
        return []
    summands = summands_of(term, scaled_sum, until=lambda found: len(found) > _MOST_TERMS)
    return [expander.expanded(part) for summand in summands if (part := summand.product())]


def _adds_products(term: Term) -> bool:
    return is_addition(term) and all((part := x.product()) and part.is_usable for x in summands_of(term))


def _is_dense(piece: Product, axes: tuple[Axis, ...]) -> bool:
    """Whether a factor is as large as the piece itself."""
    return any(set(axes) <= set(factor.axes) for factor in piece.factors)


def _are_usable(products: list[Product]) -> bool:
    return 0 < len(products) <= _MOST_TERMS and all(x.factors and x.is_usable for x in products)


def _over_sum(opening: _Opening) -> Spread | None:
    product, place = opening.rest, opening.place
    pieces, axes = products_in(opening.expander, opening.term), product.factors[place].axes
    has_dense_piece = any(_is_dense(x, axes) for x in pieces)
    is_promising = any(x.summed for x in pieces) or not has_dense_piece
    terms = [product.times(piece, place) for piece in pieces]
    if not (is_promising and _are_usable(terms)):
        return None
    dtype = dtype_to_spread_in(pieces, opening.ops, has_dense_piece)
    # The other factors stay whole, since a product of two sums would cancel in any dtype.
    others = replaced(product.factors, place)
    return Spread(tuple(opening.variants(x, others) for x in terms), dtype) if dtype else None


def _over_join(opening: _Opening) -> Spread | None:
    """For a `cat` along axes that are summed."""
    expander, product, place, term = opening.expander, opening.rest, opening.place, opening.term
    assert isinstance(term, Joined)
    axes, size = radix_axes(term.position), sum(piece.size for piece in term.pieces)
    if not axes or not set(axes) <= set(product.summed) or len(term.pieces) > _MOST_TERMS:
        return None
    if term.position.constant != 0 or size_product(axis.size for axis in axes) != size:
        return None
    terms, is_promising = [], False
    for piece in term.pieces:
        loop = Index.over(piece.size)
        loops = (*(Index.of(axis) for axis in product.summed if axis not in axes), loop)
        rest = replace(product.substitute(bind([term.position], [loop + piece.start])), loops=loops)
        element = piece.at(loop).substitute(bind([term.position], [loop + piece.start]))
        inner = expander.expanded(Product((element,)))
        whole = rest.times(inner, place)
        if not _are_usable([whole]):
            return None
        found = len(inner.factors) == 1 and expander.opened(inner.factors[0], SUMS)
        spread = found and _over_sum(replace(opening, product=whole, term=found[0], ops=found[1]))
        is_promising |= bool(spread) or not _is_dense(inner, element.axes)
        terms.append((whole, spread))
    if not is_promising:
        return None
    variants = (Variants(whole, spread) if spread else opening.variants(whole) for whole, spread in terms)
    return Spread(tuple(variants), accumulator_for(expander.dtype))  # as a matmul holds its partial sums


def _lookup(opening: _Opening) -> Lookup | Indexed | None:
    """For a small table that one tensor of indices picks from."""
    product, term, count = opening.rest, opening.term, opening.expander.site.count
    assert isinstance(term, Gathered)
    picked = [(dim, entry) for dim, entry in enumerate(term.index) if isinstance(entry, Element)]
    if len(picked) != 1 or not product.summed:
        return None
    dim, rows = picked[0]
    row = Index.over(term.value.shape[dim])
    table = Element(term.value, replaced(term.index, dim, row), term.time)
    if not (row.axes and rows.is_plain and table.is_plain) or count(row.axes) >= count(rows.axes):
        return None
    picks = Picks(rows, row, term.wraps_negative)
    # The table stays whole, so that its unused rows can be masked.
    if set(rows.axes) & set(product.summed):
        inner = product.times(Product((table,), loops=(row,)), opening.place)
        return _indexed(opening.expander, inner, picks, table, opening.depth, opening.closed | {table.value})
    return Lookup(opening.variants(product.times(Product((table,)), opening.place), [table]), table, picks)


def _indexed(
    expander: Expander, product: Product, picks: Picks, table: Element | None, depth: int, closed: Closed
) -> Indexed | None:
    """`product` times `picks`. With a `table`, or a row that is not summed, the indices' axes are summed."""
    site, row = expander.site, set(picks.row_axes)
    gathers = table is None and row <= set(product.summed)
    apart = set(table.axes if table else ())
    gone = (
        picks.row_axes
        if gathers
        else tuple(x for x in picks.rows.axes if x in product.summed and x not in apart)
    )
    sources = tuple(x for x in product.factors if set(x.axes) & set(gone))
    if not sources or any(set(x.axes) & set(gone) for x in product.divisors):
        return None
    if not all(row <= set(x.axes) if gathers else row.isdisjoint(x.axes) for x in sources):
        return None
    made = [gathered(site, picks, x) for x in sources] if gathers else [binned(site, picks, sources, gone)]
    factors = (*(x for x in product.factors if x not in sources), *(x.factor for x in made))
    loops = tuple(Index.of(axis) for axis in product.summed if axis not in gone)
    inner = variants_of(expander, replace(product, factors=factors, loops=loops), depth, closed)
    return Indexed(inner, tuple(made), table)

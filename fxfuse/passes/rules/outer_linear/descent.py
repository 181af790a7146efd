"""Follows a value down through a linear layer to the outer product under it, chunk by chunk."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxfuse.ir.index import Index, bind, radix_axes
from fxfuse.ir.sizes import product as size_product
from fxfuse.ir.terms import Element, Joined, Pointwise, Term, is_literal_zero
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.sums import Summand, is_addition, summands_of
from fxfuse.passes.lift.assembly import JOINS
from fxfuse.passes.lift.pointwise import SUMS
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.rules.outer_linear.roles import Roles, roles_of

_ADDING = frozenset((*SUMS, *MATMULS))
_MOST_STEPS, _MOST_TERMS = 16, 256


@dataclass(frozen=True)
class Chunk:
    """`after * (product + addends)`: all of the value, one term of it, or one piece of a `cat`."""

    product: Product
    addends: tuple[Product, ...] = ()
    after: Product = Product()
    weights: tuple[Element, ...] = ()  # the factors of the linear layer, once it has been passed
    joined: Index | None = None  # the position along the `cat`
    loop: Index = Index()  # and within this piece
    is_part: bool = False

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(op for product in (self.product, self.after, *self.addends) for op in product.ops)

    def roles(self) -> Roles | None:
        return roles_of(self.product, self.weights)


def chunks_of(expander: Expander, root: Element) -> list[Chunk]:
    return _descend(expander, Chunk(Product((root,))), 0, _MOST_STEPS)


def _descend(expander: Expander, chunk: Chunk, place: int, steps: int) -> list[Chunk]:
    """Opens the factor at `place`. Empty unless every chunk below is a match."""
    factor = chunk.product.factors[place]
    if not steps:
        return []
    if inner := expander.step(factor):
        return _multiplied(expander, chunk, place, inner, steps - 1)
    found = expander.opened(factor, _ADDING | {*JOINS, "copy"})
    if found is None:
        return []
    chunk = replace(chunk, product=chunk.product.times(Product(ops=found[1])))
    if isinstance(found[0], Joined):
        return _pieces(expander, chunk, place, found[0], steps - 1)
    return _terms(expander, chunk, place, found[0], steps - 1)


def _multiplied(expander: Expander, chunk: Chunk, place: int, inner: Product, steps: int) -> list[Chunk]:
    narrow = replace(inner, factors=())
    for factor in inner.factors:
        narrow = narrow.times(expander.narrowest(factor))
    factors, below = narrow.factors, replace(chunk, product=chunk.product.times(narrow, place))
    every = {axis for factor in factors for axis in factor.axes}
    widest = [n for n, factor in enumerate(factors) if set(factor.axes) == every]
    if not (factors and below.product.is_usable):
        return []
    if widest:  # the op only scales or sums one of its factors
        widest.sort(key=lambda n: expander.source(factors[n]).op is None)
        return _descend(expander, below, place + widest[0], steps)
    if chunk.weights:
        return [below] if below.roles() else []
    by_size = sorted(below.product.factors, key=lambda x: (x in factors, expander.site.count(x.axes)))
    whole = replace(below, weights=tuple(by_size))
    if (roles := whole.roles()) and roles.is_full:
        return [whole]
    for n, factor in enumerate(factors):
        weights = tuple(x for x in factors if x is not factor)
        if found := _descend(expander, replace(below, weights=weights), place + n, steps):
            return found
    return []


def _pieces(expander: Expander, chunk: Chunk, place: int, term: Joined, steps: int) -> list[Chunk]:
    axes, size = radix_axes(term.position), sum(piece.size for piece in term.pieces)
    if chunk.is_part or not axes or term.position.constant != 0 or size_product(x.size for x in axes) != size:
        return []
    is_summed = set(axes) <= set(chunk.product.summed)
    if not is_summed and set(axes) & set(chunk.product.summed):
        return []
    chunks = []
    for piece in term.pieces:
        loop = Index.over(piece.size)
        values = bind([term.position], [loop + piece.start])
        product = chunk.product.times(Product((piece.at(loop),)), place).substitute(values)
        if is_summed:
            product = replace(product, loops=(*(Index.of(x) for x in product.summed if x not in axes), loop))
        part = Chunk(
            product,
            tuple(addend.substitute(values) for addend in chunk.addends),
            chunk.after.substitute(values),
            tuple(weight.substitute(values) for weight in chunk.weights),
            None if is_summed else term.position,
            loop,
            is_part=True,
        )
        found = _descend(expander, part, place, steps)
        if not found:
            return []
        chunks += found
    return chunks


def _terms(expander: Expander, chunk: Chunk, place: int, term: Term, steps: int) -> list[Chunk]:
    """Before the linear layer every term must be a match. After it, the others are added to the result."""
    terms, outside = _products_in(expander, term), chunk.product.times(Product(), place)
    if not chunk.weights:
        if outside.loops or chunk.addends:
            return []
        chunk, place = replace(chunk, product=Product((chunk.product.factors[place],)), after=outside), 0
    if not all(each.is_usable for each in terms):
        return []
    part = replace(chunk, is_part=True)
    matches = [] if chunk.is_part else [_multiplied(expander, part, place, x, steps) for x in terms]
    chunks = [found for match in matches for found in match]
    addends = tuple(each for each, match in zip(terms, matches) if not match)
    if chunk.weights:
        return [] if addends else chunks
    if chunks[1:]:
        return [] if any(x.loops for x in addends) else [replace(x, addends=addends) for x in chunks]
    for main in terms[:2]:
        addends = tuple(each for each in terms if each is not main)
        is_simple = not any(x.loops for x in addends)
        if is_simple and (
            chunks := _multiplied(expander, replace(chunk, addends=addends), place, main, steps)
        ):
            return chunks
    return []


def _products_in(expander: Expander, term: Term) -> list[Product]:
    """Those that a sum adds up, without zeros. Empty if any of its terms is no product."""

    def sum_behind(term: Term) -> Summand | None:
        found = expander.opened(term, _ADDING) if isinstance(term, Element) else None
        return Summand(found[0], Product(ops=found[1])) if found and is_addition(found[0]) else None

    summands = summands_of(term, sum_behind, until=lambda found: len(found) > _MOST_TERMS)
    products = [x.product() for x in summands if not _is_zero(expander, x.term)]
    return [*filter(None, products)] if all(products) else []


def _is_zero(expander: Expander, term: Term) -> bool:
    if isinstance(term, Element) and expander.source(term).name in ("zeros", "zeros_like", "new_zeros"):
        made = expander.site.reader.define(expander.site.reader.follow(term))
        term = made.operands[0] if isinstance(made, Pointwise) else term
    return is_literal_zero(term)

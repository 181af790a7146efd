"""Replaces the factors of a product by the products that made them."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch

from fxfuse.ir.terms import Element, Pointwise, Term
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.algebra.product import Product, product_of
from fxfuse.passes.algebra.sources import (
    TOTALS,
    Source,
    is_far_larger_than_its_parts,
    rounds_on_purpose,
    source_of_value,
)
from fxfuse.passes.lift.filled import filled_by_slices
from fxfuse.passes.lift.pointwise import CASTS, SCALINGS
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.lift.views import BROADCASTS
from fxfuse.passes.site import Site

PRODUCTS = TOTALS | frozenset(SCALINGS)
_MOST_FACTORS = 256
_MOST_FACTORS_TO_SLICE = 16  # each one's gradient is planned and sliced on its own


class Expander:
    """Looks through values whose dtype is no narrower than the site's, by default if they have one reader."""

    def __init__(self, site: Site) -> None:
        self.site, self.dtype = site, site.value.dtype
        self._most_factors = _MOST_FACTORS if site.options.memory_budget is None else _MOST_FACTORS_TO_SLICE

    def source(self, element: Element) -> Source:
        is_root = element.time == self.site.flow.times[self.site.node].stop
        reader = None if is_root else self.site.flow.ops[element.time]
        return source_of_value(self.site, element.value, element.time, reader)

    def opened(
        self, element: Element, names: Collection[str], may_be_shared: bool = False
    ) -> tuple[Term, tuple[Op, ...]] | None:
        """The term of the op that computes the element, if it has one of these names, and the ops passed."""
        source = self.source(element)
        if source.op is None or source.name not in names or (source.other_reader and not may_be_shared):
            return None
        ops = (*source.moves, source.op)
        if not all(holds(op.result.dtype, self.dtype) for op in ops):
            return None
        moved = self.before_moves(element, source.moves)
        if moved and source.name == "copy":  # the last turn of a loop that fills a tensor
            filled = filled_by_slices(self.site.reader, moved)
            return filled and (filled[0], (*source.moves, *filled[1]))
        term = moved and self.site.reader.define(moved)
        return None if term is None else (term, ops)

    def before_moves(self, element: Element, moves: tuple[Op, ...], is_exact: bool = False) -> Element | None:
        """`is_exact` says that no cast can round the element, as for zeros and ones."""
        for move in moves:
            term = self.site.reader.define(element)
            if (
                move.name in CASTS
                and isinstance(term, Pointwise)
                and (is_exact or not rounds_on_purpose(move))
            ):
                term = term.operands[0]
            if not isinstance(term, Element):
                return None
            element = term
        return element

    def step(self, element: Element, may_be_shared: bool = False) -> Product | None:
        """The product that one op made the element from."""
        found = self.opened(element, PRODUCTS, may_be_shared)
        product = found and product_of(found[0])
        if found and product and product.factors and product.is_usable:
            return replace(product, ops=found[1])
        return None

    def expanded(self, product: Product, through_sums: bool = True, least_count: int = 0) -> Product:
        """Factors of fewer elements than `least_count` stay whole."""
        place = 0
        while place < len(product.factors):
            factor = product.factors[place]
            is_small = least_count and self.site.count(factor.axes) < least_count
            inner = None if is_small or len(product.factors) >= self._most_factors else self.step(factor)
            if (
                inner
                and (through_sums or not inner.loops)
                and Product(scale=inner.scale * product.scale).is_usable
            ):
                product = product.times(inner, place)
            else:
                product = product.times(self.narrowest(factor), place)
                place += 1
        return product

    def repeated(self, product: Product, place: int) -> Product | None:
        """Merges a factor that has other readers too, as far back as the tensors are as large."""
        factor = product.factors[place]
        inner = self.step(factor, may_be_shared=True) if self.is_worth_repeating(product, place) else None
        merged = inner and product.times(
            self.expanded(inner, least_count=self.site.count(factor.axes)), place
        )
        return merged if merged and merged.is_usable else None

    def is_worth_repeating(self, product: Product, place: int) -> bool:
        source, others = self.source(product.factors[place]), replaced(product.factors, place)
        if not (source.other_reader and is_far_larger_than_its_parts(self.site, source)):
            return False
        # To multiply out the square of a sum would bring in cancellation.
        return all(self.source(x).op is not source.op for x in (*others, *product.divisors))

    def narrowest(self, element: Element) -> Product:
        """A factor as it was before it was broadcast."""
        moves = self.source(element).moves
        while moves and moves[-1].name not in BROADCASTS:
            moves = moves[:-1]
        earlier = self.before_moves(element, moves) if moves else None
        if earlier is None or not earlier.is_plain or earlier.dtype != element.dtype:
            return Product((element,))
        is_shared = self.source(element).other_reader is not None
        return Product((earlier,), ops=() if is_shared else moves)

    def work_dtype(self, product: Product) -> torch.dtype:
        """The widest that the original computed in. Under autocast, only its matmuls and sums count."""
        device, dtype = self.site.value.fake.device, self.dtype
        for op in product.ops:
            if op.name in TOTALS or (op.name in SCALINGS and op.mode.autocast_dtype(device) != self.dtype):
                dtype = torch.promote_types(dtype, op.result.dtype)
        return dtype

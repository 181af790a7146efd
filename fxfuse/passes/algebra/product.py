"""A scaled sum over a product of elements: the one form of every contraction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.terms import Element, Number, Pointwise, Term, is_sum
from fxfuse.ir.values import Op
from fxfuse.passes.edit.emitter import Emitter, Groups, Labeled

# Scales that were spread along a chain keep its values in range. Gathered in one place, they may not.
_SCALE_RANGE = 1e12


@dataclass(frozen=True)
class Product:
    """`scale * sum over loops of prod(factors) / prod(divisors)`, times or over each symbolic number."""

    factors: tuple[Element, ...] = ()
    divisors: tuple[Element, ...] = ()
    loops: tuple[Index, ...] = ()
    scale: Any = 1
    symbolic: tuple[tuple[Number, bool], ...] = ()  # and whether it divides
    ops: tuple[Op, ...] = ()  # those that it stands for

    @property
    def summed(self) -> tuple[Axis, ...]:
        return axes_in(self.loops)

    @property
    def reads(self) -> tuple[Element, ...]:
        return *self.factors, *self.divisors

    @property
    def is_scaled(self) -> bool:
        return self.scale != 1 or bool(self.symbolic)

    @property
    def is_one(self) -> bool:
        return not (self.factors or self.divisors or self.is_scaled)

    @property
    def may_be_zero(self) -> bool:
        """So that one must multiply by it, and cannot divide by its inverse."""
        return bool(self.factors) or not all(divides for _, divides in self.symbolic)

    @property
    def is_usable(self) -> bool:
        in_range = 1 / _SCALE_RANGE <= abs(self.scale) <= _SCALE_RANGE
        return in_range and all(element.is_plain for element in self.reads)

    def times(self, other: Product, place: int | None = None) -> Product:
        """With `place`, the other takes the place of that factor."""
        start, stop = (len(self.factors),) * 2 if place is None else (place, place + 1)
        return Product(
            (*self.factors[:start], *other.factors, *self.factors[stop:]),
            self.divisors + other.divisors,
            self.loops + other.loops,
            self.scale * other.scale,
            self.symbolic + other.symbolic,
            self.ops + other.ops,
        )

    def substitute(self, values: Mapping[Axis, Index]) -> Product:
        factors, divisors = (tuple(x.substitute(values) for x in xs) for xs in (self.factors, self.divisors))
        return replace(self, factors=factors, divisors=divisors)

    def inverse(self) -> Product:
        symbolic = tuple((number, not divides) for number, divides in self.symbolic)
        return Product(self.divisors, self.factors, scale=1 / self.scale, symbolic=symbolic)

    def tensor(self, emit: Emitter, groups: Groups, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A product that sums nothing, with one dim for each group. `like` gives the device."""
        dtype, elements = dtype or like.dtype, self.reads
        axes = tuple(dict.fromkeys(axis for element in elements for axis in element.axes))
        parts = [emit.view(element).to(dtype).aligned(axes) for element in elements]
        result = parts.pop(0) if self.factors else like.new_ones([], dtype=dtype)
        for place, part in enumerate(parts, 1 if self.factors else 0):
            result = result * part if place < len(self.factors) else result / part
        return emit.grouped(Labeled(self.scaled(emit, result), axes), groups)

    def scaled(self, emit: Emitter, tensor: Tensor) -> Tensor:
        for number, divides in self.symbolic:
            tensor = tensor / emit.number(number) if divides else tensor * emit.number(number)
        return tensor if self.scale == 1 else tensor * self.scale


def product_of(term: Term) -> Product | None:
    """What one op computes, if it only multiplies, divides and sums."""
    if isinstance(term, Element):
        return Product((term,))
    if isinstance(term, Number):
        return _number(term, divides=False)
    if is_sum(term):
        body = product_of(term.body)
        return body and body.times(Product(loops=term.loops))
    if not isinstance(term, Pointwise) or term.name not in ("mul", "neg", "div", "cast"):
        return None
    result = Product(scale=-1 if term.name == "neg" else 1)
    for place, operand in enumerate(term.operands):
        part = _divisor(operand) if term.name == "div" and place else product_of(operand)
        if part is None:
            return None
        result = result.times(part)
    return result


def _divisor(term: Term) -> Product | None:
    if isinstance(term, Element):
        return Product(divisors=(term,))
    return _number(term, divides=True) if isinstance(term, Number) else None


def _number(number: Number, divides: bool) -> Product | None:
    if isinstance(number.value, torch.SymBool):
        return None
    if not isinstance(number.value, (int, float, complex)):
        return Product(symbolic=((number, divides),))
    return Product(scale=1 / number.value if divides else number.value) if number.value else None

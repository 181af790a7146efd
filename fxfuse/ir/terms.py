"""What one element of a tensor is, in terms of elements of other tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch

from fxfuse.ir.conditions import Condition
from fxfuse.ir.index import Axis, Formula, Index, axes_in, bind, radix_axes
from fxfuse.ir.sizes import Size
from fxfuse.ir.values import Op, Value


@dataclass(frozen=True)
class Element(Formula):
    """`value[index]`, as it is just before the op at `time` runs."""

    value: Value
    index: tuple[Index, ...]
    time: int

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_in(self.index)

    @property
    def is_plain(self) -> bool:
        """Whether slicing, unflattening and diagonals give it as a view with one dim to an axis."""
        return all(radix_axes(entry) is not None for entry in self.index)

    def substitute(self, values: Mapping[Axis, Index]) -> Element:
        return replace(self, index=tuple(entry.substitute(values) for entry in self.index))


@dataclass(frozen=True)
class Number(Formula):
    """A Python number, a symbolic scalar of torch's, or a symbolic size."""

    value: Any


@dataclass(frozen=True)
class Position(Formula):
    """An integer that the indices alone give, as in `arange`."""

    index: Index


@dataclass(frozen=True)
class Pointwise(Formula):
    """`name` is ATen's, or "cast". `mul` takes any number of operands. Operands are not yet cast.

    Arithmetic has its numbers among its operands. Any other function has only its tensors there, and `op`
    gives the rest, such as the slope of `leaky_relu`.
    """

    name: str
    operands: tuple[Term, ...]
    dtype: torch.dtype
    op: Op | None = None


@dataclass(frozen=True)
class Reduce(Formula):
    """The sum of `body` over `loops`, or another reduction by ATen's name, such as "amax" or "logsumexp".

    A matmul is a sum of a `mul` that is never stored. `op` gives other arguments, such as a norm's order.
    """

    loops: tuple[Index, ...]
    body: Term
    dtype: torch.dtype
    is_matmul: bool = False
    name: str = "sum"
    op: Op | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_in(self.loops)


@dataclass(frozen=True)
class AlongAxis(Formula):
    """One entry of what an op makes of a whole row, as softmax, a norm, cumsum and top-k do.

    The operands give the row, and any weights, as `loops` run. `position` says which entry is meant, and is
    empty where there is only one, as for the cross-entropy of a row. `op` gives the other arguments.
    """

    name: str
    loops: tuple[Index, ...]
    operands: tuple[Element, ...]
    position: tuple[Index, ...]
    dtype: torch.dtype
    op: Op

    def own_input(self) -> Element:
        """The element of the row that lies at the same position as this entry."""
        return self.operands[0].substitute(bind(self.loops, self.position))


@dataclass(frozen=True)
class Choice(Formula):
    """The indices in a branch are in bounds only where that branch is taken.

    The condition is an element where a boolean tensor decides.
    """

    condition: Condition | Element
    then: Term
    otherwise: Term


@dataclass(frozen=True)
class Piece:
    start: Size
    size: Size
    at: Callable[[Index], Element]  # takes a position within the piece


@dataclass(frozen=True)
class Joined(Formula):
    """The piece of a `cat` or `stack` that holds `position`."""

    position: Index
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Gathered(Formula):
    """`value[index]`, where some entries are read from integer tensors."""

    value: Value
    index: tuple[Index | Element, ...]
    time: int
    wraps_negative: bool = False


Term = Element | Number | Position | Pointwise | Reduce | AlongAxis | Choice | Joined | Gathered


def is_literal_zero(term: Term) -> bool:
    return isinstance(term, Number) and isinstance(term.value, (int, float)) and term.value == 0


def is_sum(term: Term | None) -> TypeGuard[Reduce]:
    return isinstance(term, Reduce) and term.name == "sum"


def applies(term: Term | None, *names: str) -> TypeGuard[Pointwise]:
    return isinstance(term, Pointwise) and term.name in names


def with_elements(term: Term, change: Callable[[Element], Element]) -> Term:
    """The term with each element that is an operand changed. Those of a `cat` or a gather stay."""
    if isinstance(term, Element):
        return change(term)
    if isinstance(term, Pointwise):
        return replace(term, operands=tuple(with_elements(x, change) for x in term.operands))
    if isinstance(term, AlongAxis):
        return replace(term, operands=tuple(map(change, term.operands)))
    if isinstance(term, Reduce):
        return replace(term, body=with_elements(term.body, change))
    if isinstance(term, Choice):
        condition = change(term.condition) if isinstance(term.condition, Element) else term.condition
        return Choice(condition, with_elements(term.then, change), with_elements(term.otherwise, change))
    return term

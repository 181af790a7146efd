"""What one element of a tensor is, in terms of elements of other tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeGuard

import torch

from fxfuse.ir.conditions import Condition
from fxfuse.ir.index import Axis, Index, axes_in, bind, radix_axes
from fxfuse.ir.sizes import Size
from fxfuse.ir.values import Op, Value


@dataclass(frozen=True)
class Element:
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
class Number:
    """A Python number, a symbolic scalar of torch's, or a symbolic size."""

    value: Any


@dataclass(frozen=True)
class Position:
    """An integer that the indices alone give, as in `arange`."""

    index: Index


@dataclass(frozen=True)
class Pointwise:
    """`name` is ATen's, or "cast". `mul` takes any number of operands. Operands are not yet cast.

    Arithmetic has its numbers among its operands. Any other function has only its tensors there, and `op`
    gives the rest, such as the slope of `leaky_relu`.
    """

    name: str
    operands: tuple[Term, ...]
    dtype: torch.dtype
    op: Op | None = None


@dataclass(frozen=True)
class Reduce:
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
class AlongAxis:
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
class Choice:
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
class Joined:
    """The piece of a `cat` or `stack` that holds `position`."""

    position: Index
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Gathered:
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

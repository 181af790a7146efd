"""What one element of a tensor is, in terms of elements of other tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from fxfuse.ir.conditions import Condition
from fxfuse.ir.index import Axis, Index, axes_in, radix_axes
from fxfuse.ir.sizes import Size
from fxfuse.ir.values import Value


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
    """`name` is ATen's, or "cast". `mul` takes any number of operands. Operands are not yet cast."""

    name: str
    operands: tuple[Term, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Reduce:
    """The sum of `body` over `loops`. A matmul is a total of a `mul` that is never stored."""

    loops: tuple[Index, ...]
    body: Term
    dtype: torch.dtype
    is_matmul: bool = False

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_in(self.loops)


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


Term = Element | Number | Position | Pointwise | Reduce | Choice | Joined | Gathered


def is_literal_zero(term: Term) -> bool:
    return isinstance(term, Number) and isinstance(term.value, (int, float)) and term.value == 0

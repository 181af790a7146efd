"""The slices that the turns take of one tensor, and the axis that they tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fxfuse.internals.symbols import size_of
from fxfuse.ir.cuts import Cut
from fxfuse.ir.program import Count
from fxfuse.ir.sizes import Size, quotient, tidy
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Value
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.writer import Writer, multiplied
from fxfuse.passes.lift.reader import whole
from fxfuse.passes.lift.request import LIFTERS, Request
from fxfuse.passes.lift.views import SPLITS
from fxfuse.passes.prove.facts import Facts

_SLICES = ("slice", "narrow", "select", "unbind", *SPLITS)


class Differ(Exception):
    """Only the first `turns` may be one loop."""

    def __init__(self, turns: int) -> None:
        self.turns = turns


def require_alike(keys: Sequence[Any], but_last: bool = False) -> None:
    """With `but_last`, the first turn that differs may still be a shorter last one."""
    odd = next((turn for turn, key in enumerate(keys) if key != keys[0]), len(keys)) + but_last
    if odd < len(keys):
        raise Differ(odd)


class Slice(NamedTuple):
    dim: int
    start: Size
    length: Size
    drops_dim: bool


def slice_of(value: Value, facts: Facts) -> Slice | None:
    """Where a view lies in the tensor that it was taken of, if it is a range of one dim."""
    op = value.op
    if op is None or op.name not in _SLICES or size_of(op.args.get("step", 1)) != 1 or 0 in value.shape:
        return None
    request = Request(op, value, whole(value, op.time).index, op.time, facts)
    element, dim, drops_dim = LIFTERS[op.name](request), request.dim(), value.ndim < op.first.ndim
    if not isinstance(element, Element):
        return None
    found = Slice(dim, tidy(element.index[dim].constant), 1 if drops_dim else value.shape[dim], drops_dim)
    facts.example(found.start + found.length)  # raises for bounds that depend on data
    return found


def is_whole_view(value: Value) -> bool:
    """As the `:` in `x[i:j, :]`."""
    op = value.op
    return bool(op and op.name in ("slice", "narrow", "alias") and op.first.shape == value.shape)


class Tiling(NamedTuple):
    """Slices that follow one another with no gap. The last may be shorter."""

    first: Slice
    last: Slice

    @staticmethod
    def of(slices: Sequence[Slice | None]) -> Tiling:
        require_alike([True, *map(bool, slices[1:])])
        if (first := slices[0]) is None:
            raise Differ(0)
        known = list(filter(None, slices))
        starts = [tidy(x.start - turn * first.length) for turn, x in enumerate(known)]
        require_alike([(x.dim, x.drops_dim, start) for x, start in zip(known, starts)])
        require_alike([x.length for x in known], but_last=True)
        return Tiling(first, known[-1])

    @property
    def length(self) -> Size:
        return tidy(self.last.start + self.last.length - self.first.start)

    def within(self, emit: Emitter, tensor: Tensor) -> Tensor:
        """The part that the slices cover."""
        dim = self.first.dim
        if size_of(tensor.shape[dim]) == self.length:
            return tensor
        return tensor.narrow(dim, emit.size(self.first.start), emit.size(self.length))


@dataclass(frozen=True)
class TurnAxis:
    """The stream's axis. Turns of 300, 300 and 100 rows are blocks of 3, 3 and 1 along it."""

    turns: int
    step: int
    last_step: int

    @staticmethod
    def of(turns: int, length: Size, last_length: Size) -> TurnAxis:
        if length == last_length:
            return TurnAxis(turns, 1, 1)
        if not (isinstance(length, int) and isinstance(last_length, int) and last_length < length):
            raise Differ(turns - 1)
        unit = math.gcd(length, last_length)
        return TurnAxis(turns, length // unit, last_length // unit)

    @property
    def length(self) -> int:
        return (self.turns - 1) * self.step + self.last_step

    def cut(self, dim: int, length: Size, last_length: Size) -> Cut:
        """Of a dim that holds all turns' entries, each turn's after those of the one before."""
        inner = quotient(length, self.step)
        if inner is None or tidy(inner * self.last_step) != last_length:
            raise Differ(self.turns - 1)
        return Cut(0, dim, inner, self.length)

    def count(self, writer: Writer, size: Size, last_size: Size) -> Count:
        """What is `size` in a full turn, and `last_size` in the last."""
        for power in range(3):
            factor = quotient(size, self.step**power)
            if factor is not None and tidy(factor * self.last_step**power) == last_size:
                return multiplied(writer.count(factor), Count(1, (0,) * power))
        raise Differ(self.turns - 1)

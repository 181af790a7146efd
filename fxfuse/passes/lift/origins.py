"""Follows a value back by its ops alone. This is cheap, unlike lifting."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch

from fxfuse.ir.values import Op, Value
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.lift.views import BROADCASTS, PERMUTES, RESHAPES, SLICES

MOVES = frozenset((*RESHAPES, *PERMUTES, *BROADCASTS, *SLICES))


def producer(value: Value, time: int) -> Op | None:
    """The op that `Reader.define` would look through: a view's own op, or else the last to write."""
    return value.op if value.is_view else value.storage.last_write(time) or value.op


def values_behind(
    values: Iterable[Value],
    time: int,
    passes: Callable[[Value, Op], bool],
    reads: Callable[[Op], Iterable[Value]] = lambda op: op.reads,
) -> Iterator[tuple[Value, Op | None]]:
    """The values and those behind them through the ops that pass, nearest first, with their producers."""
    pending, seen = deque((value, time) for value in values), set()
    while pending:
        value, time = pending.popleft()
        if (version := (value, value.storage.last_write(time))) not in seen:
            seen.add(version)
            yield value, (op := producer(value, time))
            if op and passes(value, op):
                pending += [(read, time if value.is_view else op.time) for read in reads(op)]


def is_move(op: Op) -> bool:
    is_diagonal = op.name == "diag" and op.first.ndim == 2
    return (op.name in MOVES or op.name in CASTS or is_diagonal) and not op.written


def is_boolean(value: Value, time: int) -> bool:
    """Whether it is a boolean tensor, perhaps moved and cast."""
    return any(x.dtype == torch.bool for x, _ in values_behind([value], time, lambda _, op: is_move(op)))

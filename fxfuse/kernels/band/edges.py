"""Reads and adds to rows of a sequence that may lie off its ends."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Edge(NamedTuple):
    """What lies off the ends.

    `"fill"`: nothing, so a score there is `value` and a weight there is ignored.
    `"pad"`: rows of `value`. `"clamp"`: the nearest row. `"wrap"`: the other end.
    """

    kind: str
    value: float

    @property
    def reads_rows(self) -> bool:
        return self.kind in ("clamp", "wrap")


def overhang(start: int, count: int, length: int) -> tuple[int, int]:
    """How many of `count` rows from `start` lie before a sequence of that length, and how many after."""
    return min(max(-start, 0), count), min(max(start + count - length, 0), count)


def _laps(start: int, count: int, length: int) -> tuple[int, int, int]:
    """Splits wrapped rows into those up to the end of the sequence, whole laps of it, and the rest."""
    head = min(length - start % length, count)
    return head, *divmod(count - head, length)


def read_rows(y: Tensor, start: int, count: int, edge: Edge) -> Tensor:
    """`y[..., start : start + count, :]`: a view unless some rows are off the ends."""
    *batch, length, depth = y.shape
    before, after = overhang(start, count, length)
    if not before and not after:
        return y.narrow(-2, start, count)
    if edge.kind == "wrap":
        head, laps, tail = _laps(start, count, length)
        return torch.cat([y.narrow(-2, start % length, head), *[y] * laps, y.narrow(-2, 0, tail)], -2)
    if edge.kind == "clamp":
        first, last = y[..., :1, :], y[..., -1:, :]
    else:
        first = last = y.new_full((), edge.value if edge.kind == "pad" else 0)
    rows = y.new_empty(*batch, count, depth)
    inside = y.narrow(-2, min(max(start, 0), length), count - before - after)
    pieces = rows.split_with_sizes((before, inside.shape[-2], after), -2)
    for piece, source in zip(pieces, (first, inside, last)):
        piece.copy_(source)
    return rows


def add_rows(total: Tensor, start: int, rows: Tensor, edge: Edge) -> None:
    """The transpose of `read_rows`: adds each row to the one that it would be read from."""
    length, count = total.shape[-2], rows.shape[-2]
    if edge.kind == "wrap":
        head, laps, tail = _laps(start, count, length)
        total.narrow(-2, start % length, head).add_(rows.narrow(-2, 0, head))
        total.narrow(-2, 0, tail).add_(rows.narrow(-2, count - tail, tail))
        if laps:
            total.add_(rows.narrow(-2, head, laps * length).unflatten(-2, (laps, length)).sum(-3))
        return
    before, after = overhang(start, count, length)
    first, inside, last = rows.split_with_sizes((before, count - before - after, after), -2)
    total.narrow(-2, min(max(start, 0), length), inside.shape[-2]).add_(inside)
    if edge.kind == "clamp" and before:
        total[..., 0, :].add_(first.sum(-2))
    if edge.kind == "clamp" and after:
        total[..., -1, :].add_(last.sum(-2))

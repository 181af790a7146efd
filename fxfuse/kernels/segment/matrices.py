"""Views strided operands as `[*batch, rows, columns]`, the one form that the Triton kernels walk."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

ALIGNED_COLUMNS = 16  # Triton widens accesses only where it sees strides of 1 or of a multiple of 16


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each operand

    def continues_into(self, inner: Dim, operands: int | None = None) -> bool:
        """Whether one stride walks both axes, in each of the first `operands` operands."""
        return all(a == b * inner.size for a, b in zip(self.strides[:operands], inner.strides))


class Matrices(NamedTuple):
    packed: list[Tensor]
    per_segment: list[Tensor]
    rows_per_position: int  # what the offsets must be multiplied by


def as_matrices(packed: list[Tensor], per_segment: list[Tensor]) -> Matrices:
    """Takes tensors whose segment axis comes first. The first one's strides order the other axes."""
    shape, count = packed[0].shape, len(per_segment[0])
    strides = [x.stride() for x in packed] + [x.expand(count, *shape[1:]).stride() for x in per_segment]
    rows, *others = (Dim(size, each) for size, each in zip(shape, zip(*strides)))
    *batch, columns = _merged(others) or [Dim(1, (0,) * len(strides))]

    rows_per_position = 1
    if rows.continues_into(columns, len(packed)) and not any(columns.strides[len(packed) :]):
        # A segment is one stretch of memory under one weight: cut it into rows that fill whole tiles.
        width = 1 if columns.size % ALIGNED_COLUMNS else ALIGNED_COLUMNS
        rows_per_position = columns.size // width
        narrow = tuple(stride * width for stride in columns.strides[: len(packed)])
        rows = Dim(rows.size * rows_per_position, narrow + rows.strides[len(packed) :])
        columns = Dim(width, columns.strides)

    def view(x: Tensor, operand: int, row_count: int) -> Tensor:
        sizes = [*(axis.size for axis in batch), row_count, columns.size]
        return x.as_strided(sizes, [axis.strides[operand] for axis in (*batch, rows, columns)])

    return Matrices(
        [view(x, operand, rows.size) for operand, x in enumerate(packed)],
        [view(x, operand, count) for operand, x in enumerate(per_segment, len(packed))],
        rows_per_position,
    )


def _merged(axes: list[Dim]) -> list[Dim]:
    merged: list[Dim] = []
    for axis in sorted((axis for axis in axes if axis.size > 1), key=lambda axis: axis.strides, reverse=True):
        if merged and merged[-1].continues_into(axis):
            axis = Dim(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged

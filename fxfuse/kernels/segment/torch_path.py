"""The PyTorch path: a long segment is scaled by its weight, a run of short ones by gathered weights.

Every tensor here has the segment axis first.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxfuse.kernels.segment.design import LONG_SEGMENT_WEIGHTS
from fxfuse.kernels.segment.offsets import copy_to_numpy
from fxfuse.planner.blocks import spans, step_bytes

WIDE_ROW = 128  # with this many elements to a weight, gathering costs less than a call for each segment
_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class ShortSegments(NamedTuple):
    """Consecutive segments, and how many rows of a piece each holds."""

    segments: slice
    lengths: np.ndarray


# Rows of the packed tensor, and the one segment that holds them all, a run, or the segment of each.
Piece = tuple[slice, slice | ShortSegments | Tensor]


def scale(packed: Tensor, weights: Tensor, offsets: Tensor, divide: bool, out: Tensor) -> None:
    operation = torch.div if divide else torch.mul
    # Operands of another dtype than the result's are cast into scratch of their own size.
    is_cast = not packed.dtype == weights.dtype == out.dtype
    if offsets.is_cpu and not is_cast:
        if _has_wide_rows(packed, weights):
            operation(
                packed,
                _take(weights, ShortSegments(slice(0, len(weights)), np.diff(offsets.numpy()))),
                out=out,
            )
            return
        if _are_mostly_long(packed, weights):
            lengths = offsets.diff().tolist()
            sources = packed.split_with_sizes(lengths)
            targets = sources if out is packed else out.split_with_sizes(lengths)
            for source, weight, target in zip(sources, weights.unbind(), targets):
                operation(source, weight, out=target)
            return
    scratch_per_row = _per_row(packed if is_cast else weights)
    for rows, segments in _pieces(offsets, len(packed), _per_row(weights), scratch_per_row):
        source = packed[rows]
        operation(source, _take(weights, segments), out=source if out is packed else out[rows])


def scale_and_sum(
    grad: Tensor,
    packed: Tensor,
    weights: Tensor,
    offsets: Tensor,
    divide: bool,
    out: Tensor | None,
    sums: Tensor,
) -> None:
    """Scales `grad` into `out`, and writes the segment sums of `grad * packed` to `sums`."""
    sums.zero_()
    for rows, segments in _pieces(offsets, len(packed), _per_row(sums), _per_row(packed)):
        if out is not None:  # here, while this piece of `grad` is in cache
            (torch.div if divide else torch.mul)(grad[rows], _take(weights, segments), out=out[rows])
        products = grad[rows].to(sums.dtype) * packed[rows]
        if isinstance(segments, slice):
            sums[segments].add_(products.sum_to_size(1, *sums.shape[1:]))
            continue
        by_row = products.sum_to_size(len(products), *sums.shape[1:])
        if sums.is_cpu:  # each of the two adds in a fixed order only on its own device
            sums.squeeze(_unit_axes(sums)).index_add_(0, _ids(segments), by_row.squeeze(_unit_axes(sums)))
        else:
            sums.index_put_((_ids(segments),), by_row, accumulate=True)


def _block_elements(like: Tensor) -> int:
    """A step holds a weight and a product for each, in fp32."""
    return step_bytes(not like.is_cpu) // 8


def _has_wide_rows(packed: Tensor, weights: Tensor) -> bool:
    fits = len(packed) * _per_row(weights) <= _block_elements(weights)
    return fits and _per_row(packed) >= WIDE_ROW * _per_row(weights)


def _are_mostly_long(packed: Tensor, weights: Tensor) -> bool:
    """One split makes all the views at once, so a call for each segment pays at a quarter of the length."""
    return 4 * len(packed) * _per_row(weights) >= LONG_SEGMENT_WEIGHTS * len(weights)


def _per_row(x: Tensor) -> int:
    return x.shape[1:].numel()


def _unit_axes(x: Tensor) -> list[int]:
    """Indexing on CPU is several times faster without them."""
    return [axis for axis in range(1, x.ndim) if x.shape[axis] == 1]


def _ids(segments: ShortSegments | Tensor) -> Tensor:
    if isinstance(segments, Tensor):
        return segments
    return torch.from_numpy(
        np.arange(segments.segments.start, segments.segments.stop).repeat(segments.lengths)
    )


def _take(weights: Tensor, segments: slice | ShortSegments | Tensor) -> Tensor:
    if isinstance(segments, slice):
        return weights[segments]
    if isinstance(segments, ShortSegments) and _per_row(weights) == 1 and weights.itemsize in _SAME_SIZE:
        bits = weights[segments.segments].view(_SAME_SIZE[weights.itemsize])  # NumPy has no bf16
        return torch.from_numpy(copy_to_numpy(bits).repeat(segments.lengths, 0)).view(weights.dtype)
    return weights.squeeze(_unit_axes(weights)).index_select(0, _ids(segments)).view(-1, *weights.shape[1:])


def _pieces(offsets: Tensor, size: int, weights_per_row: int, scratch_per_row: int) -> Iterator[Piece]:
    block_rows = max(_block_elements(offsets) // scratch_per_row, 1)
    if offsets.is_cpu:
        long_rows = max(LONG_SEGMENT_WEIGHTS // weights_per_row, 8)
        return _pieces_by_length(offsets.numpy(), block_rows, long_rows)
    return even_pieces(offsets, size, block_rows)


def even_pieces(offsets: Tensor, size: int, block_rows: int) -> Iterator[Piece]:
    """For offsets that the host must not read."""
    for span in spans(size, block_rows):
        rows = torch.arange(span.start, span.stop, device=offsets.device)
        yield span, torch.searchsorted(offsets[1:-1], rows, right=True)


def _pieces_by_length(offsets: np.ndarray, block_rows: int, long_rows: int) -> Iterator[Piece]:
    lengths, size = offsets[1:] - offsets[:-1], int(offsets[-1])
    (long,) = (lengths >= long_rows).nonzero()
    if size <= block_rows and not len(long):
        yield slice(0, size), ShortSegments(slice(0, len(lengths)), lengths)
        return
    cuts = np.unique(
        np.concatenate([np.arange(0, size, block_rows), offsets[long], offsets[long + 1], [size]])
    )
    firsts = np.searchsorted(offsets, cuts[:-1], side="right") - 1
    ends = np.searchsorted(offsets, cuts[1:], side="left")
    for start, stop, first, end in zip(cuts.tolist(), cuts[1:].tolist(), firsts.tolist(), ends.tolist()):
        if end - first == 1:
            yield slice(start, stop), slice(first, end)
        else:
            yield (
                slice(start, stop),
                ShortSegments(slice(first, end), np.diff(offsets[first : end + 1].clip(start, stop))),
            )

"""The Triton path: chooses tiles and launches the kernels. Every tensor here has the segment axis first."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.launch import launch
from fxfuse.kernels.segment import triton_kernels
from fxfuse.kernels.segment.matrices import as_matrices
from fxfuse.planner.blocks import count_of, power_of_two

TILE_ELEMENTS = 4096
STEPS_PER_TILE = 8


class TileShape(NamedTuple):
    rows: int
    columns: int


def offsets_and_validity(
    bounds: Tensor, are_lengths: bool, count: int, size: int, block: int
) -> tuple[Tensor, Tensor]:
    offsets = bounds.new_empty(count + 1, dtype=torch.int64)
    valid = bounds.new_empty((), dtype=torch.int32)
    arguments = (bounds, bounds.stride(0), count, size, offsets, valid)
    constants = {"ARE_LENGTHS": are_lengths, "BLOCK": block, "num_warps": 16}
    launch(triton_kernels.check_partition, 1, bounds.device, *arguments, **constants)
    return offsets, valid


def scale(packed: Tensor, weights: Tensor, offsets: Tensor, divide: bool, out: Tensor) -> None:
    (out, packed), (weights,), offset_scale = as_matrices([out, packed], [weights])
    _launch(packed, _tile_of(out), offsets, offset_scale, weights=weights, out=out, divide=divide)


def scale_and_sum(
    grad: Tensor,
    packed: Tensor,
    weights: Tensor,
    offsets: Tensor,
    divide: bool,
    out: Tensor | None,
    total: Tensor,
) -> None:
    """In one pass, scales `grad` into `out` and writes the segment sums of `grad * packed` to `total`."""
    operands = [packed, grad] if out is None else [packed, grad, out]
    (packed, grad, *outs), (weights, total), offset_scale = as_matrices(operands, [weights, total])
    *batch, row_count, column_count = packed.shape
    tile = _tile_of(packed)
    sum_columns = total.stride(-1) == 0
    width = count_of(column_count, tile.columns) if sum_columns else column_count
    sums = total.new_zeros(*batch, len(offsets) - 1, width)
    carries = total.new_zeros(*batch, count_of(row_count, tile.rows), width)
    scaling: dict[str, Any] = {"weights": weights, "out": outs[0], "divide": divide} if outs else {}
    summing: dict[str, Any] = {"factor": packed, "sums": sums, "carries": carries, "sum_columns": sum_columns}
    _launch(grad, tile, offsets, offset_scale, **scaling, **summing)

    # The carries are a shorter packed tensor of the same segments, with a row for each tile.
    row_scale = 1
    while carries.shape[-2] > 1:
        terms, row_scale, tile = carries, row_scale * tile.rows, _tile_of(carries)
        carries = total.new_zeros(*batch, count_of(terms.shape[-2], tile.rows), width)
        _launch(terms, tile, offsets, offset_scale, row_scale, sums=sums, carries=carries)

    distinct = total[tuple(slice(None if stride else 1) for stride in total.stride())]
    distinct.copy_(sums.sum_to_size(distinct.shape))


def _tile_of(matrices: Tensor) -> TileShape:
    *_, row_count, column_count = matrices.shape
    runs_along_rows = matrices.stride(-2) < matrices.stride(-1) and row_count > 256
    columns = min(power_of_two(column_count), 4 if runs_along_rows else 64)
    return TileShape(TILE_ELEMENTS // columns, columns)


def _launch(
    source: Tensor,
    tile: TileShape,
    offsets: Tensor,
    offset_scale: int,
    row_scale: int = 1,
    *,
    weights: Tensor | None = None,
    out: Tensor | None = None,
    divide: bool = False,
    factor: Tensor | None = None,
    sums: Tensor | None = None,
    carries: Tensor | None = None,
    sum_columns: bool = False,
) -> None:
    *batch, row_count, column_count = source.shape
    launch(
        triton_kernels.scale_and_sum,
        math.prod(batch) * count_of(row_count, tile.rows) * count_of(column_count, tile.columns),
        source.device,
        *(None if x is None else (x, x.stride()) for x in (source, weights, out, factor, sums, carries)),
        offsets,
        len(offsets) - 1,
        offset_scale,
        row_scale,
        tuple(batch),
        row_count,
        column_count,
        DIVIDE=divide,
        SUM_COLUMNS=sum_columns,
        ROWS=tile.rows,
        STEP_ROWS=tile.rows // STEPS_PER_TILE,
        COLUMNS=tile.columns,
        num_warps=4,
    )

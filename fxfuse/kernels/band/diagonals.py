"""The PyTorch path for scattered offsets: a multiply and a sum for each diagonal."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fxfuse.kernels.band.design import step_elements
from fxfuse.kernels.band.edges import Edge, add_rows, overhang, read_rows
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.planner.blocks import Box, boxes


def _steps(rows: Tensor) -> Iterator[Box]:
    return boxes(rows.shape[:-1], step_elements(rows) // (2 * max(rows.shape[-1], 1)))


def _shifts(
    box: Box, offsets: tuple[int, ...], keys: int, edge: Edge
) -> Iterator[tuple[int, slice, int, int]]:
    """For each column: the rows of the box that have a key, the first of those keys, and their number."""
    start, count = box[-1].start, box[-1].stop - box[-1].start
    for column, offset in enumerate(offsets):
        before, after = overhang(start + offset, count, keys) if edge.kind == "fill" else (0, 0)
        if before + after < count:
            yield column, slice(before, count - after), start + offset + before, count - before - after


def scores(x: Tensor, y: Tensor, out: Tensor, offsets: tuple[int, ...], edge: Edge) -> None:
    for box in _steps(x):
        queries, keys = x[box].to(wide_dtype(x.dtype)), y[box[:-1]]
        products = queries.new_empty(queries.shape)
        columns = queries.new_full((len(offsets), *queries.shape[:-1]), edge.value)
        for column, rows, start, count in _shifts(box, offsets, y.shape[-2], edge):
            torch.mul(queries[..., rows, :], read_rows(keys, start, count, edge), out=products[..., rows, :])
            torch.sum(products[..., rows, :], -1, out=columns[column, ..., rows])
        out[box] = columns.movedim(0, -1)


def apply(p: Tensor, v: Tensor, out: Tensor, offsets: tuple[int, ...], edge: Edge, accumulate: bool) -> None:
    for box in _steps(out):
        weights, values, total = p[box].to(wide_dtype(p.dtype)), v[box[:-1]], out[box].to(wide_dtype(p.dtype))
        if not accumulate:
            total.zero_()
        for column, rows, start, count in _shifts(box, offsets, v.shape[-2], edge):
            weight = weights[..., rows, column, None]
            total[..., rows, :].addcmul_(weight, read_rows(values, start, count, edge))
        out[box] = total


def spread(p: Tensor, x: Tensor, total: Tensor, offsets: tuple[int, ...], edge: Edge) -> None:
    for box in _steps(x):
        weights, queries, sums = p[box], x[box].to(total.dtype), total[box[:-1]]
        products = queries.new_empty(queries.shape)
        for column, offset in enumerate(offsets):
            torch.mul(weights[..., column, None], queries, out=products)
            add_rows(sums, box[-1].start + offset, products, edge)

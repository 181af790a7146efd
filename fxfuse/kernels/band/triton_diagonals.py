"""Triton kernels for scattered offsets: a multiply and a sum for each diagonal.

The offsets are arguments of the launch, so nothing is copied to the device and CUDA graphs can hold it.
"""

# Triton would read `int` on a kernel's argument as "32 bits".
# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fxfuse.kernels.band.edges import Edge
from fxfuse.kernels.band.parts import LISTED_OFFSETS
from fxfuse.kernels.band.triton_rows import heads_of, load_rows, operand
from fxfuse.kernels.launch import launch
from fxfuse.planner.blocks import count_of, power_of_two

SIZES = ["heads", "blocks", "queries", "keys", "width", "first"]
TILE_ELEMENTS = 1024


@triton.jit
def _place(heads, blocks, ROWS: tl.constexpr):
    """The batch entry, head and rows of a program."""
    batch = tl.program_id(0) // blocks
    rows = (tl.program_id(0) % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return (batch // heads).to(tl.int64), (batch % heads).to(tl.int64), rows


def _encode(offsets: tuple[int, ...]) -> tuple[int, ...]:
    """A fixed number of integers, none 1 or a multiple of 16, for which Triton would compile anew."""
    return tuple(4 * (offset - offsets[0]) + 2 for offset in offsets) + (2,) * (LISTED_OFFSETS - len(offsets))


@triton.jit
def _distance(encoded, w):
    """How far offset `w` lies from the first."""
    found = tl.full((), 0, tl.int64)
    for index in tl.static_range(len(encoded)):
        found = tl.where(w == index, encoded[index], found)
    return found >> 2


@triton.jit(do_not_specialize=SIZES)
def _scores_kernel(
    x, x_entry, x_head, x_row, x_column,
    y, y_entry, y_head, y_row, y_column,
    out, out_entry, out_head, out_row,
    heads, blocks, queries, keys, width, first, fill,
    encoded, EDGE: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    entry, head, rows = _place(heads, blocks, ROWS)
    x += entry * x_entry + head * x_head
    y += entry * y_entry + head * y_head
    out += entry * out_entry + head * out_head + rows * out_row
    for w in range(width):
        key_rows = rows + first + _distance(encoded, w)
        products = tl.zeros((ROWS, COLUMNS), tl.float32)
        for column in range(0, DEPTH, COLUMNS):
            d = (column + tl.arange(0, COLUMNS)).to(tl.int64)
            block = load_rows(x + d * x_column, x_row, rows, queries, d < DEPTH, 0.0, "fill")
            shifted = load_rows(y + d * y_column, y_row, key_rows, keys, d < DEPTH, fill, EDGE)
            products += block.to(tl.float32) * shifted.to(tl.float32)
        diagonal = tl.sum(products, 1)
        if EDGE == "fill":
            diagonal = tl.where((key_rows >= 0) & (key_rows < keys), diagonal, fill)
        tl.store(out + w, diagonal.to(out.dtype.element_ty), mask=rows < queries)


@triton.jit(do_not_specialize=SIZES)
def _apply_kernel(
    p, p_entry, p_head, p_row, p_column,
    v, v_entry, v_head, v_row, v_column,
    out, out_entry, out_head, out_row,
    heads, blocks, queries, keys, width, first, fill,
    encoded, EDGE: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, TRANSPOSED: tl.constexpr, ACCUMULATE: tl.constexpr,
):  # fmt: skip
    entry, head, rows = _place(heads, blocks, ROWS)
    p += entry * p_entry + head * p_head
    v += entry * v_entry + head * v_head
    out += entry * out_entry + head * out_head + rows[:, None] * out_row
    for column in range(0, DEPTH, COLUMNS):
        d = (column + tl.arange(0, COLUMNS)).to(tl.int64)
        wanted = (rows < queries)[:, None] & (d < DEPTH)[None, :]
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for w in range(width):
            key_rows = rows + first + _distance(encoded, w)
            present = rows < queries
            if EDGE == "fill":
                present = present & (key_rows >= 0) & (key_rows < keys)
            weight_rows = key_rows if TRANSPOSED else rows
            weights = tl.load(p + weight_rows * p_row + tl.cast(w, tl.int64) * p_column, present, other=0.0)
            shifted = load_rows(v + d * v_column, v_row, key_rows, keys, d < DEPTH, fill, EDGE)
            total += weights.to(tl.float32)[:, None] * shifted.to(tl.float32)
        if ACCUMULATE:
            total += tl.load(out + d[None, :], mask=wanted)
        tl.store(out + d[None, :], total.to(out.dtype.element_ty), mask=wanted)


def _run(
    kernel: Any, a: Tensor, keyed: Tensor, out: Tensor, offsets: tuple[int, ...], edge: Edge, **flags: bool
) -> None:
    *batch, keys, depth = keyed.shape
    columns = min(power_of_two(depth), 128)
    rows = min(TILE_ELEMENTS // columns, 256)
    blocks = count_of(out.shape[-2], rows)
    launch(
        kernel,
        math.prod(batch) * blocks,
        out.device,
        *(*operand(a), *operand(keyed), *operand(out)[:4]),
        *(heads_of(out), blocks, out.shape[-2], keys, len(offsets), offsets[0], edge.value),
        _encode(offsets),
        EDGE=edge.kind,
        DEPTH=depth,
        ROWS=rows,
        COLUMNS=columns,
        **flags,
    )


def scores(x: Tensor, y: Tensor, out: Tensor, offsets: tuple[int, ...], edge: Edge) -> None:
    _run(_scores_kernel, x, y, out, offsets, edge)


def apply(p: Tensor, v: Tensor, out: Tensor, offsets: tuple[int, ...], edge: Edge, accumulate: bool) -> None:
    _run(_apply_kernel, p, v, out, offsets, edge, TRANSPOSED=False, ACCUMULATE=accumulate)


def spread(p: Tensor, x: Tensor, out: Tensor, start: int, offsets: tuple[int, ...], accumulate: bool) -> None:
    """Apply with each weight read from its query's row. Row 0 of `out` is key `start`."""
    negated = tuple(start - offset for offset in offsets)
    _run(_apply_kernel, p, x, out, negated, Edge("fill", 0.0), TRANSPOSED=True, ACCUMULATE=accumulate)

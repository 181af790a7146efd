"""Triton kernels for evenly spaced offsets: `tl.dot` on dense tiles, which are stored or loaded skewed.

A program takes a block of rows that are one step apart. Row t of the block and key c of its window meet
in column c - t of the band, so a tile is a plain matrix whose rows are one column closer than the band's.
Tiles that lie wholly in the band need no mask, and move whole vectors where that distance is aligned.
Descending offsets ascend once every sequence is turned upside down, which is only a matter of strides.
"""

# Triton would read `int` on a kernel's argument as "32 bits".
# ruff: noqa: ANN001, ANN202
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxfuse.kernels.band.design import TRITON_BLOCK
from fxfuse.kernels.band.edges import Edge
from fxfuse.kernels.band.triton_rows import heads_of, load_rows, operand
from fxfuse.kernels.launch import launch, tf32_allowed
from fxfuse.planner.blocks import count_of, power_of_two

SIZES = ["heads", "blocks", "queries", "keys", "first", "width"]
HELD_DEPTH = tl.constexpr(128)  # so many columns of the queries are loaded once for all tiles


@triton.jit
def _place(program, heads, blocks, residues, step, ROWS: tl.constexpr):
    """The batch entry, head and first row of a program. Neighbours in memory run together."""
    residue, block, batch = program % residues, program // residues % blocks, program // residues // blocks
    top = residue + block.to(tl.int64) * ROWS * step
    return (batch // heads).to(tl.int64), (batch % heads).to(tl.int64), top


@triton.jit
def _count_below(limit, start, step, most):
    """How many of `most` rows, a step apart from `start`, lie below `limit`."""
    return tl.minimum((tl.maximum(limit - start, 0) + step - 1) // step, most).to(tl.int32)


@triton.jit
def _add_product(total, a, b, PRECISION: tl.constexpr):
    if a.shape[1] == 1:
        total += a.to(tl.float32) * b.to(tl.float32)
    elif b.shape[1] == 1:
        total += tl.sum(a.to(tl.float32) * tl.trans(b).to(tl.float32), 1, keep_dims=True)
    elif a.dtype == tl.float32:
        # One long chain of fp32 sums rounds worse than `torch.sum`, and Triton folds a `+` into the dot.
        total = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, total)
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def _load_queries(rows, present, column_stride, d, DEPTH: tl.constexpr, PRECISION: tl.constexpr):
    """`[column, row]`, given pointers to the rows."""
    pointers = rows[None, :] + d[:, None] * column_stride
    if PRECISION == "ieee" and rows.dtype.element_ty == tl.float32:
        # Without tensor cores shared memory is not swizzled, and a right operand that lay there row by row
        # would be read from a single bank. Hiding that the rows are contiguous has it laid out by columns.
        pointers = tl.max_contiguous(pointers, [1, 1])
    return tl.load(pointers, mask=present[None, :] & (d < DEPTH)[:, None], other=0.0)


@triton.jit(do_not_specialize=SIZES)
def _scores_kernel(
    x, x_entry, x_head, x_row, x_column,
    y, y_entry, y_head, y_row, y_column,
    out, out_entry, out_head, out_row, out_skew,
    heads, blocks, residues, queries, keys,
    first, step, width, fill,
    EDGE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    entry, head, top = _place(tl.program_id(0), heads, blocks, residues, step, ROWS)
    t, c, d = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, COLUMNS).to(tl.int64)
    x += entry * x_entry + head * x_head + (top + t.to(tl.int64) * step) * x_row
    y += entry * y_entry + head * y_head
    out += entry * out_entry + head * out_head + top * out_row
    height = _count_below(queries, top, step, ROWS)
    held = ()  # type: tuple[Any, ...]
    for held_column in tl.static_range(0, min(DEPTH, HELD_DEPTH), COLUMNS):
        held += (_load_queries(x, t < height, x_column, held_column + d, DEPTH, PRECISION),)

    for start in range(0, height + width - 1, KEYS):
        key_rows = top + first + (start + c).to(tl.int64) * step
        total = tl.zeros((KEYS, ROWS), tl.float32)
        for index in tl.static_range(len(held)):
            e = index * COLUMNS + d
            window = load_rows(y + e * y_column, y_row, key_rows, keys, e < DEPTH, fill, EDGE)
            total = _add_product(total, window, held[index], PRECISION)
        for column in range(HELD_DEPTH, DEPTH, COLUMNS):
            e = column + d
            block = _load_queries(x, t < height, x_column, e, DEPTH, PRECISION)
            window = load_rows(y + e * y_column, y_row, key_rows, keys, e < DEPTH, fill, EDGE)
            total = _add_product(total, window, block, PRECISION)
        if EDGE == "fill":
            total = tl.where(((key_rows >= 0) & (key_rows < keys))[:, None], total, fill)
        tile = tl.trans(total.to(out.dtype.element_ty))
        skewed = out + t.to(tl.int64)[:, None] * out_skew
        if (start >= ROWS - 1) & (start + KEYS <= width) & (height == ROWS):
            tl.store(skewed + (start + c)[None, :], tile)
        else:
            # This mask splits vectors. Told that there are none, neighbouring threads write neighbours.
            w = start + c[None, :] - t[:, None]
            in_band = (w >= 0) & (w < width) & (t < height)[:, None]
            tl.store(tl.multiple_of(skewed + (start + c)[None, :], [1, 1]), tile, mask=in_band)


@triton.jit(do_not_specialize=SIZES)
def _apply_kernel(
    p, p_entry, p_head, p_row, p_origin, p_per_row, p_per_key,
    v, v_entry, v_head, v_row, v_column,
    out, out_entry, out_head, out_row,
    heads, blocks, residues, queries, keys,
    first, step, width, fill,
    EDGE: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr, ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    slices: tl.constexpr = (DEPTH + COLUMNS - 1) // COLUMNS
    entry, head, top = _place(tl.program_id(0) // slices, heads, blocks, residues, step, ROWS)
    t, c = tl.arange(0, ROWS), tl.arange(0, KEYS)
    d = (tl.program_id(0) % slices * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)
    p += entry * p_entry + head * p_head + top * p_row + p_origin
    v += entry * v_entry + head * v_head + d * v_column
    height = _count_below(queries, top, step, ROWS)

    low, high = 0, height + width - 1  # the keys of the window that count
    if EDGE == "fill":
        low, high = _count_below(0, top + first, step, high), _count_below(keys, top + first, step, high)
    end = tl.cdiv(high, KEYS)
    whole_start = tl.minimum(tl.cdiv(tl.maximum(low, ROWS - 1), KEYS), end)
    whole_end = tl.maximum(tl.where(height == ROWS, tl.minimum(high, width) // KEYS, 0), whole_start)
    bounds = (low // KEYS, whole_start, whole_end, end)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for phase in tl.static_range(3):  # the tiles before, within and after the whole ones
        for tile in range(bounds[phase], bounds[phase + 1]):
            key = tile * KEYS + c
            pointers = p + t.to(tl.int64)[:, None] * p_per_row + key.to(tl.int64)[None, :] * p_per_key
            if phase == 1:
                weights = tl.load(pointers)
            else:
                w = key[None, :] - t[:, None]
                present = (t < height)[:, None] & ((key >= low) & (key < high))[None, :]
                weights = tl.load(pointers, mask=present & (w >= 0) & (w < width), other=0.0)
            window = load_rows(v, v_row, top + first + key.to(tl.int64) * step, keys, d < DEPTH, fill, EDGE)
            total = _add_product(total, weights, window, PRECISION)

    out += entry * out_entry + head * out_head + (top + t.to(tl.int64) * step)[:, None] * out_row + d[None, :]
    wanted = (t < height)[:, None] & (d < DEPTH)[None, :]
    if ACCUMULATE:
        total += tl.load(out, mask=wanted)
    tl.store(out, total.to(out.dtype.element_ty), mask=wanted)


@functools.cache
def _configuration(is_scores: bool, dtype: torch.dtype, depth: int, tf32: bool) -> dict[str, Any]:
    """One set serves every card, since none needs more than 99 KiB of shared memory."""
    # Rows that are not aligned load by the element, and queries that are not held load again and again.
    cramped = depth % 16 or (is_scores and depth > HELD_DEPTH.value)
    if dtype != torch.float32:
        keys, columns, warps = 64, 32 if cramped else 128, 4
    elif is_scores:
        keys, columns, warps = 64 if tf32 and not cramped else 32, 16 if cramped else 32, 4
    else:
        keys, columns, warps = 32, 32 if cramped else 64, 4 if tf32 else 8
    return {
        "DEPTH": depth,
        "PRECISION": "tf32" if tf32 else "ieee",
        "ROWS": TRITON_BLOCK,
        "KEYS": keys,
        "COLUMNS": min(max(power_of_two(depth), 16), columns) if depth > 1 else 1,
        "num_warps": warps,
        "num_stages": 2,
    }


def _run(
    kernel: Any,
    operands: tuple[Any, ...],
    keyed: Tensor,
    queries: int,
    offsets: range,
    edge: Edge,
    **flags: bool,
) -> None:
    """Launches a program for each block of `queries` rows. `offsets` ascend."""
    *batch, keys, depth = keyed.shape
    is_scores = kernel is _scores_kernel
    tf32 = keyed.dtype == torch.float32 and depth >= 16 and tf32_allowed()
    options = _configuration(is_scores, keyed.dtype, depth, tf32)
    blocks, residues = count_of(queries, options["ROWS"] * offsets.step), min(offsets.step, queries)
    programs = (
        math.prod(batch) * blocks * residues * (1 if is_scores else count_of(depth, options["COLUMNS"]))
    )
    sizes = (heads_of(keyed), blocks, residues, queries, keys, offsets.start, offsets.step, len(offsets))
    launch(kernel, programs, keyed.device, *operands, *sizes, edge.value, EDGE=edge.kind, **flags, **options)


def _ascending(offsets: range, queries: int, keys: int) -> range:
    """The offsets between the two sequences, upside down if they descend."""
    if offsets.step > 0:
        return offsets
    return range(keys - queries - offsets.start, keys - queries - offsets.stop, -offsets.step)


def scores(x: Tensor, y: Tensor, out: Tensor, offsets: range, edge: Edge) -> None:
    backwards, queries = offsets.step < 0, x.shape[-2]
    offsets = _ascending(offsets, queries, y.shape[-2])
    band = operand(out, backwards)
    operands = (*operand(x, backwards), *operand(y, backwards), *band[:4], offsets.step * band.row - 1)
    _run(_scores_kernel, operands, y, queries, offsets, edge)


def apply(p: Tensor, v: Tensor, out: Tensor, offsets: range, edge: Edge, accumulate: bool) -> None:
    backwards, queries = offsets.step < 0, p.shape[-2]
    offsets = _ascending(offsets, queries, v.shape[-2])
    band = operand(p, backwards)
    tile = (0, offsets.step * band.row - band.column, band.column)
    operands = (*band[:4], *tile, *operand(v, backwards), *operand(out, backwards)[:4])
    _run(_apply_kernel, operands, v, queries, offsets, edge, ACCUMULATE=accumulate)


def spread(p: Tensor, x: Tensor, out: Tensor, start: int, offsets: range, accumulate: bool) -> None:
    """Apply with the tiles transposed and the offsets negated. Row 0 of `out` is key `start`."""
    backwards, keys = offsets.step < 0, out.shape[-2]
    offsets = _ascending(range(offsets.start - start, offsets.stop - start, offsets.step), p.shape[-2], keys)
    negated = range(-offsets[-1], 1 - offsets[0], offsets.step)
    band = operand(p, backwards)
    origin = negated.start * band.row + (len(offsets) - 1) * band.column
    tile = (origin, band.column, offsets.step * band.row - band.column)
    operands = (*band[:4], *tile, *operand(x, backwards), *operand(out, backwards)[:4])
    _run(_apply_kernel, operands, x, keys, negated, Edge("fill", 0.0), ACCUMULATE=accumulate)

"""The products of `products.py` as Triton kernels.

The rows of a product are the pairs (i, p), with p padded to a `period`, so a tile may span several i.
Along p an operand may be longer than another, and the shorter one reads as zeros there.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxfuse.kernels.launch import gpu_of, launch, tf32_allowed
from fxfuse.kernels.outer_linear.design import ALIGNMENT, PARTIAL_SUMS_SHARE, round_up, tile_side
from fxfuse.planner.blocks import count_of

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _nearest_tf32(x):
    """Tensor cores truncate, which doubles the error and biases it."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)


@triton.jit
def dot(x, y, total, PRECISION: tl.constexpr):
    if INTERPRETED:  # the interpreter has no bf16 arithmetic
        x, y = x.to(tl.float32), y.to(tl.float32)
    elif PRECISION == "tf32":
        x, y = _nearest_tf32(x), _nearest_tf32(y)
    return tl.dot(x, y, total, input_precision=PRECISION)


@triton.jit
def store_result(
    result, out, rows_valid, columns, columns_valid, divisor, divisor_offsets, bias, bias_stride
):
    """Divides each row, adds to each column, and stores at the pointers `out`."""
    if divisor is not None:
        result /= tl.load(divisor + divisor_offsets, rows_valid, other=1).to(tl.float32)[:, None]
    if bias is not None:
        result += tl.load(bias + columns.to(tl.int64) * bias_stride, columns_valid).to(tl.float32)[None, :]
    tl.store(out, result.to(out.dtype.element_ty), rows_valid[:, None] & columns_valid[None, :])


@triton.jit
def _tile(base, strides, n, i, p, last):
    """Pointers to `base[n, i, p, last]`, for rows (i, p) and columns `last`."""
    rows = n.to(tl.int64) * strides[0] + i.to(tl.int64) * strides[1] + p.to(tl.int64) * strides[2]
    return base + rows[:, None] + (last.to(tl.int64) * strides[3])[None, :]


@triton.jit
def _below(index, size, ALIGNED: tl.constexpr):
    return index < size // ALIGNED * ALIGNED


@triton.jit(
    do_not_specialize=["count", "x_p", "out_p", "q_size", "k_size", "stride_n", "stride_i", "stride_p"]
)
def _project(
    x, x_strides, y, y_strides, out, out_strides,
    divisor, stride_n, stride_i, stride_p, bias, bias_stride,
    count, period, x_p, out_p, q_size, k_size,
    ALIGNED_X_P: tl.constexpr, ALIGNED_OUT_P: tl.constexpr, ALIGNED_Q: tl.constexpr, ALIGNED_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0)
    column_tiles, row_tiles = tl.cdiv(q_size, COLUMNS), tl.cdiv(count * period, ROWS)
    q = program % column_tiles * COLUMNS + tl.arange(0, COLUMNS)
    first_row = program // column_tiles % row_tiles * ROWS
    n = program // column_tiles // row_tiles
    rows, k = first_row + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    i, p = rows // period, rows % period
    x_valid, q_valid = (i < count) & _below(p, x_p, ALIGNED_X_P), _below(q, q_size, ALIGNED_Q)

    x_tile, y_tile = _tile(x, x_strides, n, i, p, k), _tile(y, y_strides, n, first_row // period, q, k)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, k_size, DEPTH):
        k_valid = _below(start + k, k_size, ALIGNED_K)[None, :]
        x_values = tl.load(x_tile, x_valid[:, None] & k_valid, other=0)
        y_values = tl.load(y_tile, q_valid[:, None] & k_valid, other=0)
        total = dot(x_values, tl.trans(y_values), total, PRECISION)
        x_tile += tl.cast(x_strides[3], tl.int64) * DEPTH
        y_tile += tl.cast(y_strides[3], tl.int64) * DEPTH

    out_valid = (i < count) & _below(p, out_p, ALIGNED_OUT_P)
    pairs = n.to(tl.int64) * stride_n + i.to(tl.int64) * stride_i + p.to(tl.int64) * stride_p
    out_tile = _tile(out, out_strides, n, i, p, q)
    store_result(total, out_tile, out_valid, q, q_valid, divisor, pairs, bias, bias_stride)


@triton.jit(do_not_specialize=["groups", "count", "x_p", "y_p", "q_size", "k_size", "steps"])
def _accumulate(
    x, x_strides, y, y_strides, totals, total_strides,
    groups, count, period, x_p, y_p, q_size, k_size, steps,
    ALIGNED_X_P: tl.constexpr, ALIGNED_Y_P: tl.constexpr, ALIGNED_Q: tl.constexpr, ALIGNED_K: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each split adds its `steps` tiles of pairs to its own `totals[split, n, q, k]`."""
    program = tl.program_id(0)
    q_tiles, k_tiles = tl.cdiv(q_size, ROWS), tl.cdiv(k_size, COLUMNS)
    q = program % q_tiles * ROWS + tl.arange(0, ROWS)
    k = program // q_tiles % k_tiles * COLUMNS + tl.arange(0, COLUMNS)
    n, split = program // (q_tiles * k_tiles) % groups, program // (q_tiles * k_tiles) // groups
    q_valid, k_valid = _below(q, q_size, ALIGNED_Q), _below(k, k_size, ALIGNED_K)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(split * steps, (split + 1) * steps):
        pairs = step * DEPTH + tl.arange(0, DEPTH)
        i, p = pairs // period, pairs % period
        x_valid, y_valid = (
            (i < count) & _below(p, x_p, ALIGNED_X_P),
            (i < count) & _below(p, y_p, ALIGNED_Y_P),
        )
        x_values = tl.load(_tile(x, x_strides, n, i, p, q), x_valid[:, None] & q_valid[None, :], other=0)
        y_values = tl.load(_tile(y, y_strides, n, i, p, k), y_valid[:, None] & k_valid[None, :], other=0)
        total = dot(tl.trans(x_values), y_values, total, PRECISION)

    tile, valid = _tile(totals, total_strides, split, n, q, k), q_valid[:, None] & k_valid[None, :]
    tl.store(tile, tl.load(tile, valid) + total, valid)


def _aligned(size: int, *strides: int) -> int:
    """What the compiler is told that `size` is a multiple of. Only an axis that is read in vectors
    needs the hint, so that other lengths share one kernel."""
    return ALIGNMENT if size % ALIGNMENT == 0 and 1 in strides else 1


def _strides(x: Tensor) -> tuple[int, ...]:
    """Zero along an axis of size 1, which broadcasts it."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride()))


class TritonProducts:
    """For an op whose inputs have this dtype, which its intermediates may be wider than."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._device, self._gpu = device, gpu_of(device)
        # TF32 has the precision of fp16 and the range of fp32.
        self._tf32 = tf32_allowed() or (dtype == torch.float16 and not torch.version.hip)

    def _config(self, dtype: torch.dtype, columns: int) -> dict[str, Any]:
        if dtype != torch.float32:
            # Two programs fit in a multiprocessor's shared memory: one computes while the other stores.
            side, depth, precision = 128, 64 if self._gpu.is_hopper else 32, None
        else:
            side, depth, precision = (128, 16, "tf32") if self._tf32 else (64, 16, "ieee")
        sides = {"ROWS": side, "COLUMNS": min(tile_side(columns), side), "DEPTH": depth}
        return {**sides, "PRECISION": precision, "num_warps": side // 16, "num_stages": 3}

    def project(
        self, x: Tensor, y: Tensor, out: Tensor, divisor: Tensor | None = None, bias: Tensor | None = None
    ) -> None:
        groups, count, out_p, q = out.shape
        x_p, k = x.shape[2:]
        config = self._config(x.dtype, q)
        # Where each i has its own `y`, a tile must not span two.
        period = round_up(out_p, config["ROWS"] if y.shape[1] > 1 else ALIGNMENT)
        programs = groups * count_of(count * period, config["ROWS"]) * count_of(q, config["COLUMNS"])
        launch(
            _project, programs, self._device,
            x, _strides(x), y, _strides(y), out, _strides(out),
            divisor, *((0, 0, 0) if divisor is None else divisor.stride()),
            bias, 0 if bias is None else bias.stride(0),
            count, period, x_p, out_p, q, k,
            ALIGNED_X_P=_aligned(x_p, x.stride(2)),
            ALIGNED_OUT_P=_aligned(out_p, out.stride(2)),
            ALIGNED_Q=_aligned(q, y.stride(2), out.stride(3)),
            ALIGNED_K=_aligned(k, x.stride(3), y.stride(3)),
            **config,
        )  # fmt: skip

    def accumulate(self, x: Tensor, y: Tensor, total: Tensor) -> None:
        """Splits the sum to fill the card. The parts are added in a fixed order, with no atomics."""
        groups, count, x_p, q = x.shape
        y_p, k = y.shape[2:]
        config = self._config(x.dtype, k)
        period = round_up(y_p, ALIGNMENT)
        tiles = groups * count_of(q, config["ROWS"]) * count_of(k, config["COLUMNS"])
        affordable = y.nbytes // PARTIAL_SUMS_SHARE // total.nbytes
        splits = max(min(2 * self._gpu.multiprocessors // tiles, affordable), 1)
        totals = total[None] if splits == 1 else total.new_zeros(splits, *total.shape)
        launch(
            _accumulate, splits * tiles, self._device,
            x, _strides(x), y, _strides(y), totals, _strides(totals),
            groups, count, period, x_p, y_p, q, k, count_of(count * period, splits * config["DEPTH"]),
            ALIGNED_X_P=_aligned(x_p, x.stride(2)),
            ALIGNED_Y_P=_aligned(y_p, y.stride(2)),
            ALIGNED_Q=_aligned(q, x.stride(3)),
            ALIGNED_K=_aligned(k, y.stride(3)),
            **config,
        )  # fmt: skip
        if splits > 1:
            total += totals.sum(0)

"""Calls `batched_matmul.cpp`, which is compiled on first use."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.internals.compiler import compiled_cpp
from fxfuse.planner import rates
from fxfuse.planner.machine import prefers_onednn

BATCH_DIMS = 3
_LEAST_FLOPS, _LEAST_SIDE, _LEAST_BAND = 2**22, 8, 16
_LEAST_SHARE_OF_BLAS = 0.75
_PROBLEM = struct.Struct(f"{4 * (BATCH_DIMS + 2) + 6}q")


class Band(NamedTuple):
    """A matrix of `columns` columns that has only `diagonals[..., i, w]`, in column `i + first + w`."""

    diagonals: Tensor
    first: int
    columns: int
    is_transposed: bool = False

    @property
    def mT(self) -> Band:
        return self._replace(is_transposed=not self.is_transposed)

    @property
    def shape(self) -> tuple[int, ...]:
        *batch, rows, _ = self.diagonals.shape
        return *batch, *self._oriented(rows, self.columns)

    @property
    def reach(self) -> tuple[int, int]:
        """The least and the greatest of column - row."""
        last = self.first + self.diagonals.shape[-1] - 1
        return (-last, -self.first) if self.is_transposed else (self.first, last)

    def stride(self) -> tuple[int, ...]:
        *batch, row, column = self.diagonals.stride()
        return *batch, *self._oriented(row - column, column)

    def data_ptr(self) -> int:
        return self.diagonals.data_ptr() - self.first * self.diagonals.stride(-1) * self.diagonals.itemsize

    def fill_cut_rows(self, value: float) -> None:
        """Fills each row that has an element outside the matrix. A product then overwrites the others."""
        last = self.first + self.diagonals.shape[-1] - 1
        self.diagonals[..., : max(-self.first, 0), :] = value
        self.diagonals[..., max(self.columns - last, 0) :, :] = value

    def _oriented(self, row: int, column: int) -> tuple[int, int]:
        return (column, row) if self.is_transposed else (row, column)


@functools.cache
def _kernel() -> Callable[..., None] | None:
    """None without a C++ compiler that takes it."""
    try:
        kernel = compiled_cpp(Path(__file__).with_suffix(".cpp").read_text()).batched_matmul
    except (RuntimeError, OSError, AttributeError):
        return None
    kernel.argtypes, kernel.restype = [*[ctypes.c_void_p] * 3, ctypes.c_char_p, ctypes.c_float], None
    return kernel


def _is_large(batch: int, rows: int, depth: int, columns: int) -> bool:
    return 2 * batch * rows * depth * columns >= _LEAST_FLOPS and min(2 * rows, columns) >= _LEAST_SIDE


def suits_sizes(batch: int, rows: int, depth: int, columns: int) -> bool:
    """On a CPU in fp32. Where oneDNN beats BLAS, so does this."""
    return _is_large(batch, rows, depth, columns) and prefers_onednn()


def takes(*operands: Tensor) -> bool:
    """Whatever their sizes. They have one batch shape."""
    batch = operands[0].shape[:-2]
    return len(batch) - batch.count(1) <= BATCH_DIMS and all(
        x.is_cpu and x.dtype == torch.float32 and not x.is_neg() and x.shape[:-2] == batch for x in operands
    )


def suits(x: Tensor, y: Tensor) -> bool:
    *batch, rows, depth = x.shape
    return takes(x, y) and suits_sizes(math.prod(batch), rows, depth, y.shape[-1]) and _kernel() is not None


def suits_band(x: Tensor, y: Tensor, width: int) -> bool:
    """For `width` diagonals between the rows of `x` and of `y`. A narrower band is mostly edges."""
    *batch, rows, depth = x.shape
    is_large = width >= _LEAST_BAND and y.numel() > 0 and takes(x, y)
    return is_large and _is_large(math.prod(batch), rows, width, depth) and _keeps_up_with_blas()


def _keeps_up_with_blas() -> bool:
    """That is enough for a band, which BLAS must pad to tiles and copy."""
    if torch.are_deterministic_algorithms_enabled() or not torch.backends.mkldnn.enabled or not _kernel():
        return False
    speedup = rates.speedup_of("C++ matmul", lambda x, y: multiply(x, y, torch.empty_like(x)))
    return speedup >= _LEAST_SHARE_OF_BLAS


def multiply(
    x: Tensor | Band, y: Tensor, out: Tensor | Band, scale: float = 1, accumulates: bool = False
) -> None:
    """For operands that it `takes`, of any strides. The rows of `out` are contiguous, and do not overlap.

    At most one is a band. The sum has at least one term, unless `x` is the band.
    """
    kernel, shape = _kernel(), out.shape
    assert kernel and shape == (*x.shape[:-1], y.shape[-1]) and x.shape[-1] == y.shape[-2]
    assert takes(*(each.diagonals if isinstance(each, Band) else each for each in (x, y, out)))
    assert out.stride()[-1] == 1
    if 0 in shape:
        return
    dims = [*(dim for dim, size in enumerate(shape[:-2]) if size != 1), -2, -1]
    numbers: list[int] = []
    for each in (shape, x.stride(), y.stride(), out.stride()):
        numbers += [1] * (BATCH_DIMS + 2 - len(dims)) + [each[dim] for dim in dims]
    band = (1, *x.reach) if isinstance(x, Band) else (2, *out.reach) if isinstance(out, Band) else (0, 0, 0)
    problem = _PROBLEM.pack(*numbers, x.shape[-1], accumulates, torch.get_num_threads(), *band)
    kernel(x.data_ptr(), y.data_ptr(), out.data_ptr(), problem, scale)

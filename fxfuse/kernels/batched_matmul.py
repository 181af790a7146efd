"""Calls `batched_matmul.cpp`, which is compiled on first use."""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from fxfuse.internals.compiler import compiled_cpp
from fxfuse.planner.machine import prefers_onednn

BATCH_DIMS = 3
_LEAST_FLOPS, _LEAST_SIDE = 2**22, 8
_PROBLEM = struct.Struct(f"{4 * (BATCH_DIMS + 2) + 3}q")


@functools.cache
def _kernel() -> Callable[..., None] | None:
    """None without a C++ compiler that takes it."""
    try:
        kernel = compiled_cpp(Path(__file__).with_suffix(".cpp").read_text()).batched_matmul
    except (RuntimeError, OSError, AttributeError):
        return None
    kernel.argtypes, kernel.restype = [*[ctypes.c_void_p] * 3, ctypes.c_char_p, ctypes.c_float], None
    return kernel


def suits_sizes(batch: int, rows: int, depth: int, columns: int) -> bool:
    """On a CPU in fp32. Where oneDNN beats BLAS, so does this."""
    is_large = 2 * batch * rows * depth * columns >= _LEAST_FLOPS
    return is_large and min(2 * rows, columns) >= _LEAST_SIDE and prefers_onednn()


def suits(x: Tensor, y: Tensor) -> bool:
    is_plain = x.is_cpu and x.dtype == y.dtype == torch.float32 and not (x.is_neg() or y.is_neg())
    *batch, rows, depth = x.shape
    if not (is_plain and len(batch) - batch.count(1) <= BATCH_DIMS and x.shape[:-2] == y.shape[:-2]):
        return False
    return suits_sizes(math.prod(batch), rows, depth, y.shape[-1]) and _kernel() is not None


def multiply(x: Tensor, y: Tensor, out: Tensor, scale: float = 1, accumulates: bool = False) -> Tensor:
    """For operands that it `suits`, of any strides. The rows of `out` are contiguous, and do not overlap."""
    kernel, shape = _kernel(), out.shape
    assert kernel and shape == (*x.shape[:-1], y.shape[-1]) and x.shape[-1] == y.shape[-2]
    assert out.dtype == torch.float32 and out.is_cpu and out.stride(-1) == 1
    dims = [*(dim for dim, size in enumerate(shape[:-2]) if size != 1), -2, -1]
    numbers: list[int] = []
    for each in (shape, x.stride(), y.stride(), out.stride()):
        numbers += [1] * (BATCH_DIMS + 2 - len(dims)) + [each[dim] for dim in dims]
    problem = _PROBLEM.pack(*numbers, x.shape[-1], accumulates, torch.get_num_threads())
    kernel(x.data_ptr(), y.data_ptr(), out.data_ptr(), problem, scale)
    return out

"""Chooses, from sizes alone, the order of the two products and the size of a block."""

from __future__ import annotations

import functools
import sys
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch

from fxfuse.errors import MemoryBudgetError
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.planner.machine import CPU_BLOCK_BYTES, GPU_BLOCK_BYTES

# What moving one byte costs, in the FLOPs that take as long.
CPU_FLOPS_PER_BYTE = 4
GPU_FLOPS_PER_BYTE = 20
TENSOR_CORE_FLOPS_PER_BYTE = 240
# Against a plain half-precision GEMM.
ONE_KERNEL_SLOWDOWN = 1.6
TF32_SLOWDOWN = 3

ALIGNMENT = 16  # Triton loads whole vectors only along sizes that this divides
PARTIAL_SUMS_SHARE = 8  # a split sum may hold this fraction of the bytes that it reads


class Order(Enum):
    WEIGHT_FIRST = "weight first"
    OUTER_FIRST = "GEMM, then project"
    ONE_KERNEL = "one kernel"


class Sizes(NamedTuple):
    """Of `a [batch, i, m, c]`, `b [batch, j, m, e]` and `weight [z, c * e]`, or of one block of them."""

    batch: int
    i: int
    j: int
    m: int
    c: int
    e: int
    z: int


class Tile(NamedTuple):
    """What one program of the one-kernel design holds."""

    i: int
    m: int
    e: int
    z: int


LARGEST_TILE = Tile(i=128, m=128, e=32, z=128)


def round_up(size: int, multiple: int) -> int:
    return -(size // -multiple) * multiple


def tile_side(size: int) -> int:
    """The least side of a `tl.dot` that covers `size`."""
    return max(1 << (size - 1).bit_length(), 16)


def one_kernel_tile(m: int, e: int, z: int) -> Tile:
    return Tile(LARGEST_TILE.i, tile_side(m), tile_side(e), min(tile_side(z), LARGEST_TILE.z))


@dataclass(frozen=True)
class Design:
    order: Order
    sizes: Sizes
    block: Sizes
    dtype: torch.dtype
    triton: bool
    on_gpu: bool
    # Halves are multiplied as fp32.
    widened: bool
    backward: bool
    # `a` and `b` change places, here in `sizes` and `block` too.
    mirrored: bool = False
    # Of each block of the result's gradient: one to divide or pack it, another for the divisor's gradient.
    grad_copies: int = 2
    onednn: bool = False

    @property
    def name(self) -> str:
        return f"{self.order.value} ({'Triton' if self.triton else 'PyTorch'})"

    @property
    def weight_first(self) -> bool:
        return self.order is Order.WEIGHT_FIRST

    @property
    def flops(self) -> int:
        """Of the forward pass."""
        middle, before, after = self._products()
        return 2 * middle * (before + after)

    @property
    def share_recomputed(self) -> float:
        """The part of the forward pass that the backward repeats."""
        _, before, after = self._products()
        return before / (before + after)

    @property
    def work_dtype(self) -> torch.dtype:
        """The dtype of what passes between the two products."""
        may_overflow = self.weight_first and self.dtype == torch.float16
        return wide_dtype(self.dtype) if self.widened or may_overflow else self.dtype

    def padded(self, size: int) -> int:
        return round_up(size, ALIGNMENT) if self.triton else size

    @property
    def middle_elements(self) -> int:
        """Of one block's first product."""
        batch, i, j, m, c, e, z = self.block
        return batch * i * e * (m * self.padded(z) if self.weight_first else c * self.padded(j))

    @property
    def scratch_bytes(self) -> int:
        """The most that the pass holds beyond its operands and results, whatever their strides."""
        batch, i, j, m, c, e, z = self.block
        work, wide = self.work_dtype.itemsize, wide_dtype(self.dtype).itemsize
        if self.order is Order.ONE_KERNEL:
            return work * (batch * i * c * self.padded(m) + z * c * e)
        a, b, weight = batch * i * m * c, batch * self.padded(j) * m * e, self.padded(z) * c * e
        middle, result = self.middle_elements, batch * i * j * z
        held = work * (a + b + weight + middle) + wide * batch * i * j
        if not self.triton:  # torch.matmul copies what it cannot view, and in halves any broadcast matrix
            held += work * (middle + result)
            if work < wide or (self.weight_first and batch > 1):
                held += work * i * (b if self.weight_first else batch * weight)
        first, second = (weight, b) if self.weight_first else (b, weight)
        held += work * first * self.onednn  # packed
        if not self.backward:
            return held
        copies = max(self.grad_copies, self.work_dtype != self.dtype)
        held += (work + wide) * a + wide * first + (0, work, work + wide)[copies] * result
        if self.dtype.itemsize < wide:  # wide totals, and what is added to them
            held += (work + wide) * (a + second + weight + (0 if self.triton else first))
        return held + (2 * work * middle // PARTIAL_SUMS_SHARE if self.triton else 0)

    def _products(self) -> tuple[int, int, int]:
        """The elements between the two products, the terms of each, and the results that each feeds."""
        batch, i, j, m, c, e, z = self.sizes
        return (batch * i * m * e * z, c, j) if self.weight_first else (batch * i * j * c * e, m, z)

    def cost(self) -> float:
        """The time of the forward pass, in FLOPs of a plain GEMM."""
        batch, i, j, m, c, e, z = self.sizes
        if self.order is Order.ONE_KERNEL:
            tile = one_kernel_tile(m, e, z)
            outer = batch * round_up(i, tile.i) * j * c * tile.e * round_up(z, tile.z) // tile.z
            return ONE_KERNEL_SLOWDOWN * 2 * outer * (tile.m + tile.z)
        middle, before, after = self._products()
        p = z if self.weight_first else j
        middle = middle // max(p, 1) * self.padded(p)
        traffic = middle * self.work_dtype.itemsize
        if not self.on_gpu:
            return self.flops + 2 * CPU_FLOPS_PER_BYTE * traffic
        per_byte = TENSOR_CORE_FLOPS_PER_BYTE if self.dtype.itemsize == 2 else GPU_FLOPS_PER_BYTE
        slowdown = 1 if self.work_dtype == self.dtype else TF32_SLOWDOWN
        return sum(max(slowdown * 2 * middle * terms, per_byte * traffic) for terms in (before, after))


def _cpu_widens(dtype: torch.dtype, limit: int) -> bool:
    native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    # bf16 goes to oneDNN, whose workspace is not known beforehand, so it needs room to spare.
    return not (dtype == torch.bfloat16 and native and limit >= 2 * CPU_BLOCK_BYTES)


@functools.lru_cache(maxsize=1024)
def choose_design(
    batch: int,
    i: int,
    j: int,
    m: int,
    c: int,
    e: int,
    z: int,
    dtype: torch.dtype,
    on_gpu: bool,
    kernels: str,
    memory_budget: int | None = None,
    *,
    backward: bool = False,
    grad_copies: int = 2,
    is_hopper: bool = True,
    onednn: bool = False,
) -> Design:
    """The design of one pass for `a [batch, i, m, c]`, `b [batch, j, m, e]` and `weight [z, c * e]`.

    Either pass refuses a budget that the other cannot meet, so that no backward pass fails late.
    """
    sizes = Sizes(batch, i, j, m, c, e, z)
    # In fp32 the products are bound by arithmetic, where cuBLAS is ahead.
    triton = kernels == "triton" or (kernels == "auto" and on_gpu and dtype.itemsize == 2)
    on_gpu = on_gpu or triton  # the interpreter runs what a GPU would
    limit = sys.maxsize if memory_budget is None else memory_budget
    widened = not on_gpu and _cpu_widens(dtype, limit)
    plain = Design(Order.OUTER_FIRST, sizes, sizes, dtype, triton, on_gpu, widened, backward=True)
    folded = replace(plain, order=Order.WEIGHT_FIRST)
    designs = [plain, folded, replace(folded, sizes=Sizes(batch, j, i, m, e, c, z), mirrored=True)]
    least = min(_scratch(design, 1, 1, 1) for design in designs)
    fits_tile = m <= LARGEST_TILE.m and e <= LARGEST_TILE.e
    if triton and not backward and is_hopper and dtype.itemsize == 2 and fits_tile:
        designs.append(replace(plain, order=Order.ONE_KERNEL))

    # oneDNN's workspace is not known beforehand, so it cannot keep to a budget.
    onednn = onednn and not on_gpu and memory_budget is None and dtype != torch.float64
    designs = [
        replace(design, backward=backward, grad_copies=grad_copies, onednn=onednn) for design in designs
    ]
    if limit < least:
        raise MemoryBudgetError(
            f"outer_linear: memory_budget is {limit} bytes, "
            f"but the least that can be met at these sizes is {least} bytes"
        )
    best = min((design for design in designs if _scratch(design, 1, 1, 1) <= limit), key=Design.cost)
    usual = GPU_BLOCK_BYTES if on_gpu else CPU_BLOCK_BYTES
    # A weight that fills the usual scratch by itself must not leave blocks of a single pair.
    return _with_largest_block(best, min(max(usual, 2 * _scratch(best, 1, 1, 1)), limit))


def _with_block(design: Design, batch: int, i: int, j: int) -> Design:
    return replace(design, block=design.sizes._replace(batch=batch, i=i, j=j))


def _scratch(design: Design, batch: int, i: int, j: int) -> int:
    return _with_block(design, batch, i, j).scratch_bytes


def _with_largest_block(design: Design, budget: int) -> Design:
    def most(size: int, scratch: Callable[[int], int]) -> int:
        fitting = max(bisect_right(range(1, size + 1), budget, key=scratch), 1)
        steps = -(size // -fitting)
        return -(size // -steps) if size else 1  # blocks of equal size

    whole = design.sizes
    # Columns come first, since they are packed once, but they leave room for rows enough to fill a GEMM.
    j = most(whole.j, lambda j: _scratch(design, 1, min(whole.i, j, max(j // 16, 8)), j))
    i = most(whole.i, lambda i: _scratch(design, 1, i, j))
    batch = most(whole.batch, lambda n: _scratch(design, n, i, j)) if (i, j) == (whole.i, whole.j) else 1
    return _with_block(design, batch, i, j)

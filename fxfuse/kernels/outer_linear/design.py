"""Chooses, from sizes alone, the order of the two products and the size of a block."""

from __future__ import annotations

import functools
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

MIB = 2**20
# A CPU's block should stay in cache. A GPU's is large: one that fits L2 takes less time than its launches.
CPU_SCRATCH_BYTES = 16 * MIB
GPU_SCRATCH_BYTES = 224 * MIB
# What moving one element of an intermediate costs, in the FLOPs that take as long.
CPU_FLOPS_PER_ELEMENT = 16
GPU_FLOPS_PER_ELEMENT = 500
COLUMN_ALIGNMENT = 16  # Triton loads whole vectors only along sizes that this divides


class Block(NamedTuple):
    """How many batch entries, rows of `a` and rows of `b` one step takes."""

    batch: int
    rows: int
    columns: int


@dataclass(frozen=True)
class Design:
    name: str
    flops: int
    scratch_bytes: int
    weight_first: bool
    triton: bool
    block: Block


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
    backward: bool = False,
) -> Design:
    """The design for `a [batch, i, m, c]`, `b [batch, j, m, e]` and `weight [z, c * e]`."""
    outer_flops = 2 * batch * i * j * c * e * (m + z)
    folded_flops = 2 * batch * j * m * c * z * (e + i)
    per_element = 2 * batch * (GPU_FLOPS_PER_ELEMENT if on_gpu else CPU_FLOPS_PER_ELEMENT)
    weight_first = folded_flops + per_element * j * m * c * z < outer_flops + per_element * i * j * c * e
    triton = kernels == "triton" or (kernels == "auto" and on_gpu and dtype.itemsize == 2)
    wide = max(dtype.itemsize, 4)

    def scratch(block: Block) -> int:
        n, rows, columns = block
        middle = columns * m * c * z if weight_first else rows * columns * c * e
        return n * wide * (middle + rows * m * c + columns * m * e)

    block = _largest_block(Block(batch, i, j), scratch, GPU_SCRATCH_BYTES if on_gpu else CPU_SCRATCH_BYTES)
    name = f"{'weight first' if weight_first else 'GEMM, then project'} ({'Triton' if triton else 'PyTorch'})"
    flops = folded_flops if weight_first else outer_flops
    return Design(name, flops, scratch(block), weight_first, triton, block)


def _largest_block(whole: Block, scratch: Callable[[Block], int], budget: int) -> Block:
    def most(size: int, block_of: Callable[[int], Block]) -> int:
        fitting = bisect_right(range(1, size + 1), budget, key=lambda count: scratch(block_of(count)))
        steps = -(size // -max(fitting, 1))
        return -(size // -steps) if size else 1  # blocks of equal size

    columns = most(whole.columns, lambda count: Block(1, min(whole.rows, max(count // 16, 1)), count))
    rows = most(whole.rows, lambda count: Block(1, count, columns))
    batch = most(whole.batch, lambda count: Block(count, rows, columns))
    return Block(batch, rows, columns)

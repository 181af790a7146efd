"""The sizes of tiles and steps, and what a band product costs, all from sizes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfuse.kernels.band.arguments import offset_runs
from fxfuse.kernels.band.parts import Band, split_band
from fxfuse.kernels.dispatch import TRITON_DTYPES

MIB = 2**20
CPU_STEP_BYTES = 6 * MIB  # what one step works on should stay in cache
GPU_STEP_BYTES = 32 * MIB  # and on a GPU should outlast its launches
TRITON_BLOCK = 64


class Rates(NamedTuple):
    """Seconds for a call of the op and for each part of the band; then FLOPs and bytes per second."""

    call: float
    part: float
    matmul: float
    half_matmul: float
    fused: float
    memory: float


CPU = Rates(call=40e-6, part=100e-6, matmul=140e9, half_matmul=140e9, fused=45e9, memory=30e9)
GPU = Rates(call=20e-6, part=15e-6, matmul=30e12, half_matmul=400e12, fused=6e12, memory=2.5e12)


@dataclass(frozen=True)
class Design:
    """`fused_seconds` is the time of the same product as one multiply-and-sum loop of Inductor's."""

    name: str
    flops: int
    scratch_bytes: int
    seconds: float
    fused_seconds: float


def step_bytes(on_gpu: bool) -> int:
    return GPU_STEP_BYTES if on_gpu else CPU_STEP_BYTES


def block_rows(width: int) -> int:
    """The height of a tile on the PyTorch path: a taller one multiplies faster, but wastes more."""
    return 32 if width < 384 else 64


def describe(
    batch: int,
    queries: int,
    keys: int,
    depth: int,
    offsets: Sequence[int],
    dtype: torch.dtype,
    on_gpu: bool,
    kernels: str = "auto",
    *,
    apply: bool = False,
) -> Design:
    """How scores, or apply, run on `batch` sequences of `queries` rows against `[batch, keys, depth]`."""
    triton = kernels == "triton" or (kernels == "auto" and on_gpu and dtype in TRITON_DTYPES)
    parts = split_band(Band(tuple(offset_runs(None, None, offsets)), (1,)), queries, keys)
    tiled = [len(part.offsets) for part in parts if isinstance(part.offsets, range)]
    if triton:
        computed = sum(TRITON_BLOCK * math.ceil((width - 1) / TRITON_BLOCK + 1) for width in tiled)
    else:
        computed = sum(width + min(block_rows(width), queries) - 1 for width in tiled)
    listed = len(offsets) - sum(tiled)
    methods = ["skewed tiles"] * bool(tiled) + ["diagonals"] * bool(listed or not tiled)
    name = f"{' and '.join(methods)} ({'Triton' if triton else 'PyTorch'})"
    rows = batch * queries
    operand_bytes = 4 * (rows * max(computed, 1) + batch * (queries + keys) * depth)
    scratch = 0 if triton else min(operand_bytes, 2 * step_bytes(on_gpu))
    rates, per_column = GPU if on_gpu else CPU, 2 * rows * depth
    moving = dtype.itemsize * (rows * len(offsets) + batch * (queries + keys) * depth) / rates.memory
    tiles = per_column * computed / (rates.half_matmul if dtype.itemsize == 2 else rates.matmul)
    diagonals = per_column * listed / rates.fused * (1 if triton else 8)
    seconds = rates.call + rates.part * len(parts) + moving + tiles + diagonals
    fused = moving + per_column * len(offsets) / rates.fused
    return Design(name, per_column * (computed + listed), scratch, seconds, fused)

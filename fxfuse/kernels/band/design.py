"""The sizes of tiles and steps, and what a band product costs, all from sizes alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse.kernels.band.arguments import offset_runs
from fxfuse.kernels.band.cost import Work, cpu_seconds, gpu_seconds
from fxfuse.kernels.band.parts import Offsets, split_band
from fxfuse.kernels.dispatch import plans_triton
from fxfuse.planner.blocks import (
    step_bytes,
)
from fxfuse.planner.cost import Cost, holding
from fxfuse.planner.design import Design
from fxfuse.planner.machine import Machine

TRITON_BLOCK = 64


@dataclass(frozen=True)
class BandDesign(Design):
    fused: Cost  # of the same product as one multiply-and-sum loop of Inductor's


def block_rows(width: int) -> int:
    """The height of a tile on the PyTorch path: a taller one multiplies faster, but wastes more."""
    return 16 if width < 96 else 32 if width < 768 else 64


def design_for(
    batch: int,
    queries: int,
    keys: int,
    depth: int,
    offsets: Sequence[int],
    dtype: torch.dtype,
    machine: Machine,
    kernels: str = "auto",
    *,
    apply: bool = False,
    gradients: int = 0,
) -> BandDesign:
    """How scores, or apply, run on `batch` sequences of `queries` rows against `[batch, keys, depth]`."""
    triton = plans_triton(dtype, machine.runs_triton, kernels)
    parts = split_band(Offsets(tuple(offset_runs(None, None, offsets)), (1,)), queries, keys)
    runs = [part.offsets for part in parts if isinstance(part.offsets, range)]
    tiled = sum(_tile_columns(len(run), math.ceil(queries / abs(run.step)), triton) for run in runs)
    listed = len(offsets) - sum(map(len, runs))
    methods = ["skewed tiles"] * bool(runs) + ["diagonals"] * bool(listed or not runs)
    name = f"{' and '.join(methods)} ({'Triton' if triton else 'PyTorch'})"
    reach = max((abs(run[-1] - run[0]) for run in runs), default=0)
    work = Work(
        apply=apply,
        rows=batch * queries,
        key_rows=batch * (queries + reach),
        depth=depth,
        itemsize=dtype.itemsize,
        width=len(offsets),
        tiled=tiled,
        listed=listed,
        parts=len(parts),
        dilated=any(abs(run.step) > 1 for run in runs),
    )
    scratch = _sum_bytes(work) + (0 if triton else _blocked_bytes(work, reach, machine.on_gpu))
    seconds, fused = gpu_seconds(work, machine, triton) if machine.on_gpu else cpu_seconds(work, machine)
    cost = Cost(seconds, work.flops(tiled + listed)) + holding(scratch)
    return BandDesign(name, cost.with_gradients(gradients), Cost(fused).with_gradients(gradients))


def _tile_columns(width: int, rows: int, triton: bool) -> int:
    if triton:
        return TRITON_BLOCK * math.ceil((width - 1) / TRITON_BLOCK + 1)
    return width + min(block_rows(width), rows) - 1


def _sum_bytes(work: Work) -> int:
    """Parts of apply add up in fp32."""
    return 4 * work.rows * work.depth if work.apply and work.parts > 1 and work.itemsize < 4 else 0


def _blocked_bytes(work: Work, reach: int, on_gpu: bool) -> int:
    """A step holds tiles, keys and products, and its keys span a few times the reach however long that is."""
    itemsize, tiles = max(work.itemsize, 4), work.rows * work.tiled
    whole = tiles + tiles * work.depth // 32 + work.rows * work.listed + work.row_elements
    return 3 * min(itemsize * whole, max(step_bytes(on_gpu), 2 * itemsize * reach * work.depth))

"""The sizes of tiles and steps, and what a band product costs, all from sizes alone.

The CPU's constants are fitted to AVX-512 cores in fp32, and count in the machine's rates.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfuse.kernels.band.arguments import offset_runs
from fxfuse.kernels.band.parts import Offsets, split_band
from fxfuse.kernels.dispatch import plans_triton
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.planner.blocks import step_bytes
from fxfuse.planner.cost import Cost, holding
from fxfuse.planner.design import Design
from fxfuse.planner.machine import Machine

TRITON_BLOCK = 64


@dataclass(frozen=True)
class BandDesign(Design):
    fused: Cost  # of the same product as one multiply-and-sum loop of Inductor's


class Work(NamedTuple):
    """Of a band `width` columns wide, `listed` are computed singly and the rest in `tiled` columns."""

    apply: bool
    rows: int
    key_rows: int
    depth: int
    itemsize: int
    width: int
    tiled: int
    listed: int
    parts: int
    dilated: bool

    @property
    def row_elements(self) -> int:
        return (self.rows + self.key_rows) * self.depth

    def flops(self, columns: int) -> int:
        return 2 * self.rows * columns * self.depth


def step_room(on_gpu: bool) -> int:
    """In bytes. On a CPU the usual step is about a tenth slower."""
    return step_bytes(on_gpu) if on_gpu else step_bytes(on_gpu) * 3 // 2


def step_elements(like: torch.Tensor) -> int:
    return step_room(not like.is_cpu) // wide_dtype(like.dtype).itemsize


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
    seconds, fused = _gpu_seconds(work, machine, triton) if machine.on_gpu else _cpu_seconds(work, machine)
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
    return 3 * min(itemsize * whole, max(step_room(on_gpu), 2 * itemsize * reach * work.depth))


def _cpu_seconds(work: Work, machine: Machine) -> tuple[float, float]:
    """The op's time and the fused loop's. Work on single elements counts in the FLOPs of a loop."""
    if work.depth == 1:
        multiplied, looped = 0, work.rows * work.tiled * (22 if work.apply else 6.6)
    else:  # apply's matmul is as slow for any depth up to a vector's
        multiplied = work._replace(depth=max(work.depth, 24 if work.apply else 1)).flops(work.tiled)
        looped = work.rows * work.tiled * 5.5
    looped += work.row_elements * 22 * bool(work.tiled)
    tiles = multiplied / machine.with_faster_matmul().matmul_rate(torch.float32) + looped / machine.loop_flops
    ours = tiles * (1.3 if work.dilated else 1) + 3.7 * work.flops(work.listed) / machine.loop_flops
    # Inductor unrolls a short sum. A longer one ends in a sum across a vector, for each score.
    per_weight = max(work.depth * 1.65, 6.6) if work.apply or work.depth < 8 else 44 + work.depth * 0.88
    calls = machine.launch_seconds * (6 + 50 * work.parts + 4 * work.listed)
    per_weight *= 1.5 if work.dilated else 1  # the keys of one row lie far apart
    return calls + ours, work.rows * work.width * per_weight / machine.loop_flops


def _gpu_seconds(work: Work, machine: Machine, triton: bool) -> tuple[float, float]:
    """The op's time and the fused loop's, which reads a key from the cache for each product."""
    memory = work.itemsize * (work.rows * work.width + work.row_elements) / machine.bandwidth
    loop_rate, launch = machine.loop_flops / 3, machine.launch_seconds
    fused = max(memory, work.flops(work.width) / loop_rate)
    dtype = torch.float16 if triton and work.itemsize == 2 else torch.float32
    tiles = work.flops(work.tiled) / (machine.matmul_rate(dtype) / 2)
    diagonals = work.flops(work.listed) / loop_rate
    if triton:
        return launch * (2.5 + 2 * work.parts) + max(memory, tiles + diagonals), fused
    return launch * (30 * work.parts + 4 * work.listed) + 4 * (memory + diagonals) + tiles, fused

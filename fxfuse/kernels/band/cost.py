"""Estimates the seconds that a band product takes, as the op and as one fused loop of Inductor's.

The CPU's constants are fitted to AVX-512 cores in fp32, and count in the machine's rates.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fxfuse.planner.machine import Machine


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


def cpu_seconds(work: Work, machine: Machine) -> tuple[float, float]:
    """The op's time and the fused loop's. Work on single elements counts in the FLOPs of a loop."""
    if work.depth == 1:
        multiplied, looped = 0, work.rows * work.tiled * (22 if work.apply else 6.6)
    else:  # apply's matmul is as slow for any depth up to a vector's
        multiplied = work._replace(depth=max(work.depth, 24 if work.apply else 1)).flops(work.tiled)
        looped = work.rows * work.tiled * 5.5
    looped += work.row_elements * 22 * bool(work.tiled)
    tiles = multiplied / machine.matmul_rate(torch.float32) + looped / machine.loop_flops
    ours = tiles * (1.3 if work.dilated else 1) + 3.7 * work.flops(work.listed) / machine.loop_flops
    # Inductor unrolls a short sum. A longer one ends in a sum across a vector, for each score.
    per_weight = max(work.depth * 1.65, 6.6) if work.apply or work.depth < 8 else 44 + work.depth * 0.88
    calls = machine.launch_seconds * (6 + 50 * work.parts + 4 * work.listed)
    per_weight *= 1.5 if work.dilated else 1  # the keys of one row lie far apart
    return calls + ours, work.rows * work.width * per_weight / machine.loop_flops


def gpu_seconds(work: Work, machine: Machine, triton: bool) -> tuple[float, float]:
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

"""Estimates the seconds that a band product takes, as the op and as one fused loop of Inductor's.

The CPU's rates are fitted to one AVX-512 core in fp32. The GPU's follow from an H100's data sheet.
"""

from __future__ import annotations

from typing import NamedTuple

import torch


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


def cpu_seconds(work: Work) -> tuple[float, float]:
    """The op's time and the fused loop's."""
    if work.depth == 1:
        tiles = work.rows * work.tiled * (1e-9 if work.apply else 0.3e-9)
    else:  # apply's matmul is as slow for any depth up to a vector's
        flops = work._replace(depth=max(work.depth, 24 if work.apply else 1)).flops(work.tiled)
        tiles = flops / 70e9 + work.rows * work.tiled * 0.25e-9
    copies = work.row_elements * 1e-9 if work.tiled else 0
    ours = (tiles + copies) * (1.3 if work.dilated else 1) + work.flops(work.listed) / 6e9
    if work.apply or work.depth < 8:  # Inductor unrolls a short sum
        per_weight = max(work.depth * 0.075e-9, 0.3e-9)
    else:  # each score ends in a sum across a vector
        per_weight = 2e-9 + work.depth * 0.04e-9
    threads = torch.get_num_threads()
    calls = 50e-6 + 400e-6 * work.parts + 30e-6 * work.listed
    per_weight *= 1.5 if work.dilated else 1  # the keys of one row lie far apart
    return calls + ours / threads, work.rows * work.width * per_weight / threads


def gpu_seconds(work: Work, triton: bool) -> tuple[float, float]:
    """The op's time and the fused loop's, which reads a key from the cache for each product."""
    memory = work.itemsize * (work.rows * work.width + work.row_elements) / 2.5e12
    fused = max(memory, work.flops(work.width) / 3e12)
    tiles = work.flops(work.tiled) / (300e12 if triton and work.itemsize == 2 else 30e12)
    diagonals = work.flops(work.listed) / 3e12
    if triton:
        return 20e-6 + 15e-6 * work.parts + max(memory, tiles + diagonals), fused
    return 250e-6 * work.parts + 30e-6 * work.listed + 4 * (memory + diagonals) + tiles, fused

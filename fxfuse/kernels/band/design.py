"""Splits a band into parts, and chooses from sizes alone how each is computed."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fxfuse.kernels.band.arguments import offset_runs

MIB = 2**20
CPU_STEP_BYTES = 6 * MIB  # what one step works on should stay in cache
GPU_STEP_BYTES = 32 * MIB  # and on a GPU should outlast its launches
TILED_RUN = 8  # the fewest evenly spaced offsets that are worth dense tiles
LISTED_OFFSETS = 16  # the most that one Triton launch takes as arguments
TRITON_BLOCK = 64


class Band(NamedTuple):
    """The offsets as `offset_runs` gives them, and one dilation for all heads or one for each."""

    runs: tuple[int, ...]
    dilations: tuple[int, ...]


class Part(NamedTuple):
    """Some columns of the band, for some heads. A range is computed in tiles, a tuple by diagonals."""

    heads: slice | None
    columns: slice
    offsets: range | tuple[int, ...]


@dataclass(frozen=True)
class Design:
    name: str
    flops: int
    scratch_bytes: int


def width_of(runs: Sequence[int]) -> int:
    return sum(runs[2::3])


def step_bytes(on_gpu: bool) -> int:
    return GPU_STEP_BYTES if on_gpu else CPU_STEP_BYTES


def block_rows(width: int) -> int:
    """The height of a tile on the PyTorch path: a taller one multiplies faster, but wastes more."""
    return 32 if width < 384 else 64


def split_band(band: Band, queries: int, keys: int, tiles: bool = True) -> tuple[Part, ...]:
    # The offsets of a part lie within a few lengths, which bounds the rows made up off the ends.
    return _split_band(band, tiles, reach=4 << max(queries, keys, 512).bit_length())


@functools.lru_cache(maxsize=1024)
def _split_band(band: Band, tiles: bool, reach: int) -> tuple[Part, ...]:
    parts, head = [], 0
    for dilation, group in itertools.groupby(band.dilations):
        count, column = len(list(group)), 0
        heads = slice(head, head + count) if count < len(band.dilations) else None
        for offsets in _group_offsets(band.runs, dilation, tiles, reach):
            parts.append(Part(heads, slice(column, column + len(offsets)), offsets))
            column += len(offsets)
        head += count
    return tuple(parts)


def _progressions(runs: Sequence[int], dilation: int, reach: int) -> Iterator[range]:
    for first, step, count in zip(runs[::3], runs[1::3], runs[2::3]):
        run = range(first * dilation, (first + step * count) * dilation, step * dilation)
        most = reach // abs(run.step) + 1
        yield from (run[start : start + most] for start in range(0, count, most))


def _group_offsets(
    runs: Sequence[int], dilation: int, tiles: bool, reach: int
) -> Iterator[range | tuple[int, ...]]:
    listed: tuple[int, ...] = ()
    for run in _progressions(runs, dilation, reach):
        if tiles and len(run) >= TILED_RUN:
            yield from (listed, run) if listed else (run,)
            listed = ()
            continue
        for offset in run:
            if listed and (len(listed) == LISTED_OFFSETS or abs(offset - listed[0]) > reach):
                yield listed
                listed = ()
            listed += (offset,)
    if listed:
        yield listed


def describe(
    batch: int,
    queries: int,
    keys: int,
    depth: int,
    offsets: Sequence[int],
    dtype: torch.dtype,
    on_gpu: bool,
    kernels: str = "auto",
) -> Design:
    """How scores or apply run on `[batch, queries, depth]` and `[batch, keys, depth]`."""
    triton = kernels == "triton" or (kernels == "auto" and on_gpu and dtype != torch.float64)
    band = Band(tuple(offset_runs(None, None, offsets)), (1,))
    parts = split_band(band, queries, keys)
    tiled = [len(part.offsets) for part in parts if isinstance(part.offsets, range)]
    if triton:
        computed = [TRITON_BLOCK * math.ceil((width - 1) / TRITON_BLOCK + 1) for width in tiled]
    else:
        computed = [width + min(block_rows(width), queries) - 1 for width in tiled]
    listed = len(offsets) - sum(tiled)
    methods = ["skewed tiles"] * bool(tiled) + ["diagonals"] * bool(listed or not tiled)
    name = f"{' and '.join(methods)} ({'Triton' if triton else 'PyTorch'})"
    operand_bytes = 4 * batch * (queries * max(computed, default=1) + (queries + keys) * depth)
    scratch = 0 if triton else min(operand_bytes, 2 * step_bytes(on_gpu))
    return Design(name, 2 * batch * queries * depth * (sum(computed) + listed), scratch)

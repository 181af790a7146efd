"""Cuts work into blocks. Every op takes its slices, and the size that suits the device, from here."""

from __future__ import annotations

import itertools
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

import torch

from fxfuse.units import MIB

Box = tuple[slice, ...]
# The scratch of a block of matmuls. A GPU's is large: one that fits L2 takes less time than its launches.
CPU_BLOCK_BYTES, GPU_BLOCK_BYTES = 40 * MIB, 240 * MIB
_ALIGNMENT, _LEAST_ALIGNED_STEP = 8, 32  # in elements


def block_bytes(on_gpu: bool) -> int:
    """The most scratch that an op holds, unless a budget lowers it."""
    return GPU_BLOCK_BYTES if on_gpu else CPU_BLOCK_BYTES


def step_bytes(on_gpu: bool) -> int:
    """For a tensor that several passes go over: it stays in cache, or on a GPU outlasts their launches."""
    return 32 * MIB if on_gpu else 2 * MIB * min(max(torch.get_num_threads(), 2), 4)


def count_of(size: int, step: int) -> int:
    return (size + step - 1) // step


def power_of_two(size: int) -> int:
    """The least that covers `size`."""
    return 1 << max(size - 1, 0).bit_length()


def even_step(size: int, most: int) -> int:
    """As few blocks as a step of `most` gives, but of about equal size. It is at least one."""
    return count_of(size, count_of(size, max(most, 1))) if size else 1


def aligned_step(size: int, step: int, up: bool = False) -> int:
    """A GPU multiplies several times slower unless each row of a block starts at a multiple of 16 bytes."""
    if step >= size or step < _LEAST_ALIGNED_STEP:
        return step
    return min(count_of(step, _ALIGNMENT) * _ALIGNMENT, size) if up else step - step % _ALIGNMENT


def longest_step(size: int, budget: int, scratch: Callable[[int], int]) -> int:
    """The even step whose scratch, which grows with it, fits the budget."""
    return even_step(size, bisect_right(range(1, size + 1), budget, key=scratch))


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def tiles(shape: Sequence[int], block: Sequence[int]) -> Iterator[Box]:
    return itertools.product(*map(spans, shape, block))


def boxes(shape: Sequence[int], capacity: int) -> Iterator[Box]:
    """Covers `shape` with even tiles of at most `capacity` cells. The outer dims are cut first."""
    block = []
    for size in reversed(shape):
        block.append(even_step(size, capacity))
        capacity //= max(size, 1)
    return tiles(shape, block[::-1])

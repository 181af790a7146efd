"""Splits a band into parts: long runs of evenly spaced offsets, and short lists of the others."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

TILED_RUN = 8  # the fewest evenly spaced offsets that are worth dense tiles
LISTED_OFFSETS = 16  # the most that one Triton launch takes as arguments


class Offsets(NamedTuple):
    """The offsets as `offset_runs` gives them, and one dilation for all heads or one for each."""

    runs: tuple[int, ...]
    dilations: tuple[int, ...]


class Part(NamedTuple):
    """Some columns of the band, for some heads. A range is computed in tiles, a tuple by diagonals."""

    heads: slice | None
    columns: slice
    offsets: range | tuple[int, ...]


def width_of(runs: Sequence[int]) -> int:
    return sum(runs[2::3])


def split_band(band: Offsets, queries: int, keys: int, tiles: bool = True) -> tuple[Part, ...]:
    # The offsets of a part lie within a few lengths, which bounds the rows made up off the ends.
    return _split_band(band, tiles, reach=4 << max(queries, keys, 512).bit_length())


@functools.lru_cache(maxsize=1024)
def _split_band(band: Offsets, tiles: bool, reach: int) -> tuple[Part, ...]:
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

"""The blocks of an attention: some queries of some batch entries, with the keys that they can reach."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from fxfuse.ir.program import Program
from fxfuse.kernels.graph_matmul import may_leave_blas
from fxfuse.kernels.stream.attention.design import HELD_PER_SCORE, blocking_for
from fxfuse.kernels.stream.attention.pairs import Pairs
from fxfuse.kernels.stream.attention.steps import shared_dims
from fxfuse.kernels.stream.attention.tiles import merged_rows, needed_tiles
from fxfuse.kernels.stream.places import Box, length_of
from fxfuse.planner.blocks import boxes, count_of, even_step, spans
from fxfuse.planner.machine import prefers_onednn

_LEAST_TILES = 4  # along the keys, for the search to pay
_WORTH_GATHERING = 0.75  # of the span from the first key in reach to the last


def blocks_in_reach(program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> list[Box]:
    """The widest comes first, since the body is tuned for the first sizes that it meets."""
    pairs = Pairs(program, [x.detach() for x in inputs], sizes)
    blocks = list(_blocks(pairs, _needed(pairs)))
    widest = max(range(len(blocks)), key=lambda n: length_of(blocks[n][pairs.attention.keys]))
    return blocks[widest:] + blocks[:widest]


def _blocks(pairs: Pairs, needed: Tensor) -> Iterator[Box]:
    attention, queries, schedule = pairs.attention, pairs.queries, pairs.program.schedule
    batch_shape, most = pairs.sizes[: attention.queries], max(schedule.most_bytes // HELD_PER_SCORE, 1)
    v, reach = pairs[pairs.program.steps[-1].args["v"]], needed.float().mean().item() * pairs.keys
    group = math.prod(batch_shape[len(batch_shape) - shared_dims(v) :])
    by_onednn = (
        schedule.compiles and v.dtype == torch.float32 and may_leave_blas(v.device) and prefers_onednn()
    )
    rows, heads = blocking_for(queries, pairs.keys, reach, group, not v.is_cpu, by_onednn)
    count = 1 if schedule.is_forced else count_of(rows, attention.tile)
    table = merged_rows(needed, count).numpy()
    for batch in boxes(batch_shape, max(min(heads, most // (min(rows, queries) * int(reach + 1))), 1)):
        own = table[tuple(span if size > 1 else slice(None) for span, size in zip(batch, table.shape))]
        entries = math.prod(map(length_of, batch))
        by_any_entry = np.logical_or.reduce(own.reshape(-1, *own.shape[-2:]))
        for span, tiles in zip(spans(queries, count * attention.tile), by_any_entry):
            keys = _keys_of(tiles, pairs)
            step = even_step(length_of(span), most // (entries * length_of(keys)))
            for start in range(span.start, span.stop, step):
                part = slice(start, min(start + step, span.stop))
                yield *batch, part, keys, *_distances(part, keys, pairs)


def _distances(queries: slice, keys: slice | Tensor, pairs: Pairs) -> list[slice]:
    if not (pairs.attention.has_distances and isinstance(keys, slice)):
        return []
    return [slice(keys.start + pairs.queries - queries.stop, keys.stop + pairs.queries - 1 - queries.start)]


def _needed(pairs: Pairs) -> Tensor:
    """On the host. A CUDA graph cannot wait for the answer, and other devices may lack fp64."""
    attention, device = pairs.attention, pairs.device
    counts = [count_of(size, attention.tile) for size in (pairs.queries, pairs.keys)]
    can_ask = device.type == "cpu" or (device.type == "cuda" and not torch.cuda.is_current_stream_capturing())
    if attention.may_skip and can_ask and counts[1] >= _LEAST_TILES:
        return needed_tiles(pairs).cpu()
    return torch.ones(*[1] * attention.queries, *counts, dtype=torch.bool, device="cpu")


def _keys_of(tiles: np.ndarray, pairs: Pairs) -> slice | Tensor:
    """Queries that see no key get the first tile, which gives them zeros."""
    tile, chosen = pairs.attention.tile, np.flatnonzero(tiles) if tiles.any() else np.zeros(1, int)
    first, stop = int(chosen[0]), int(chosen[-1]) + 1
    if pairs.attention.has_distances or len(chosen) > _WORTH_GATHERING * (stop - first):
        return slice(first * tile, min(stop * tile, pairs.keys))
    keys = (chosen[:, None] * tile + np.arange(tile)).ravel()
    return torch.from_numpy(keys[keys < pairs.keys]).to(pairs.device)

"""What runs an attention, in what blocks and at what cost, from sizes alone."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from fxfuse.kernels.attention.design import AttentionSizes, flash_cost
from fxfuse.planner.blocks import block_bytes, power_of_two, step_bytes
from fxfuse.planner.cost import Cost
from fxfuse.planner.machine import Machine

BLOCKS, SDPA, FLEX = "blocks of queries", "SDPA", "FlexAttention"
FLEX_TILE = 128
HELD_PER_SCORE = 4 * 4  # bytes: the weights, their gradient and two more
_LEAST_ONEDNN_REACH = 640
_LEAST_TILE, _MOST_TILES, _FORCED_TILES = 32, 256, 5
_FLEX_SLOWDOWN = 1.3  # beside a flash kernel
_FLEX_STAGES, _ROOMY_SHARED_BYTES, _SPARE_SHARED_BYTES = 3, 200 * 1024, 8 * 1024
_BLOCKS_SLOWDOWN = {True: 1.1, False: 2.0}  # the same, by whether Inductor compiles the blocks
_WITH_SECOND_FORWARD = 1.3
_SEARCH_SECONDS, _BLOCK_SECONDS = 2e-3, 150e-6  # in Python, to find the tiles and to run each block


class Blocking(NamedTuple):
    rows: int  # of queries
    heads: int  # from all of the batch


def blocking_for(
    queries: int, keys: int, reach: float, group: int, on_gpu: bool, by_onednn: bool
) -> Blocking:
    """`reach` is how many keys a query meets, and `group` how many heads share them.

    A taller block multiplies faster, but more of it lies out of reach. oneDNN takes one matrix at a time.
    """
    if by_onednn and reach >= _LEAST_ONEDNN_REACH and queries * group >= 256:
        return Blocking(512 if reach > 0.9 * keys and group == 1 else 256, group)
    rows = 64 if reach < 256 else 128 if reach < 1536 else 256
    scores = min(rows, queries) * min(reach + rows, keys)  # of one head, in fp32
    return Blocking(rows, max(int(step_bytes(on_gpu) // (4 * scores)), 1))


def tile_for(queries: int, keys: int, is_forced: bool) -> int:
    """The side of the tiles that are skipped or not. It grows with the length, so that they stay few."""
    tile = max(_LEAST_TILE, 2 ** math.ceil(math.log2(max(queries, keys) / _MOST_TILES)))
    return min(tile, max(min(queries, keys) // _FORCED_TILES, 2)) if is_forced else tile


def flex_stages(pair_bytes: int, depth: int, itemsize: int, shared_bytes: int) -> dict[str, int]:
    """FlexAttention's options for the passes in which it must fetch fewer tiles ahead than it would.

    Inductor sizes its tiles for q, k and v alone, but `score_mod` reads `pair_bytes` more for each score.
    """
    is_roomy = depth <= 64 and shared_bytes >= _ROOMY_SHARED_BYTES
    forward_step = 32 if itemsize > 2 else FLEX_TILE if is_roomy else 64
    options = {}
    for name, held, step in (("fwd", 1, forward_step), ("bwd", 2, 64)) if pair_bytes else ():
        row = power_of_two(depth) * itemsize
        room = shared_bytes - _SPARE_SHARED_BYTES - held * FLEX_TILE * row
        stages = room // (step * (2 * row + FLEX_TILE * pair_bytes))
        if stages < _FLEX_STAGES:
            options[f"{name}_num_stages"] = max(stages, 1)
    return options


def rewritten_cost(
    sizes: AttentionSizes,
    share: float,
    kernel: str,
    machine: Machine,
    budget: int | None,
    repeats_forward: bool,
) -> Cost:
    """`share` of the keys are visible. With `repeats_forward`, the backward runs all of the forward again."""
    rows, heads = blocking_for(sizes.queries, sizes.keys, share * sizes.keys, 1, machine.on_gpu, False)
    reach = min(round(share * sizes.keys) + (rows if kernel == BLOCKS else FLEX_TILE), sizes.keys)
    cost = flash_cost(machine, sizes._replace(keys=reach))
    if kernel != BLOCKS:
        return replace(cost, seconds=cost.seconds * (_FLEX_SLOWDOWN if kernel == FLEX else 1))
    scores = min(heads, sizes.heads) * min(rows, sizes.queries) * reach
    blocks, passes = sizes.heads * sizes.queries * reach / scores, 1 + 2 * sizes.trains
    scratch = min(scores * HELD_PER_SCORE, budget or block_bytes(machine.on_gpu))
    seconds = cost.seconds * _BLOCKS_SLOWDOWN[machine.fuses]
    seconds *= _WITH_SECOND_FORWARD if repeats_forward and sizes.trains else 1
    calls = (1 + sizes.trains) * (_SEARCH_SECONDS + blocks * _BLOCK_SECONDS)
    if machine.on_gpu and not repeats_forward:  # the scores of a block go through its memory
        seconds += passes * blocks * scores * HELD_PER_SCORE / machine.bandwidth
    return Cost(max(seconds, calls) if machine.on_gpu else seconds + calls, cost.flops, scratch, scratch)

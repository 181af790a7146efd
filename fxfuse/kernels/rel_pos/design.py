"""Chooses, from sizes alone, how `rel_pos_bias` and `rel_pos_attention` run."""

from __future__ import annotations

import torch

from fxfuse.kernels.attention.design import BLOCKED, TRITON_FLASH, AttentionSizes, head_obstacle, op_cost
from fxfuse.kernels.dispatch import plans_triton
from fxfuse.planner.cost import Cost, loop_cost
from fxfuse.planner.design import Design
from fxfuse.planner.machine import Machine

WIDEST_GRID = 4096  # a tile of the bias kernels holds whole rows of the grid
SMALL_GRID = 256  # with up to this many keys, much of a tall tile would be idle
_CALLS = 5  # the overhead of `rel_pos_bias`, in launches


def grid_obstacle(width: int) -> str | None:
    return f"a grid of {width} columns is wider than {WIDEST_GRID}" if width > WIDEST_GRID else None


def bias_design(
    scores: int,
    width: int,
    dtype: torch.dtype,
    machine: Machine,
    kernels: str,
    *,
    in_place: bool,
    trains: bool,
) -> Design:
    """For so many scores, on a grid of `width` columns."""
    triton = plans_triton(dtype, machine.runs_triton, kernels, grid_obstacle(width))
    size = scores * dtype.itemsize
    fresh = 0 if in_place else size
    cost = loop_cost(machine.with_huge_pages(), 2 * size - fresh, fresh, 2 * scores)
    cost += Cost(_CALLS * machine.launch_seconds)
    if trains:  # PyTorch sums the rows and the columns apart
        cost += loop_cost(machine, (1 if triton else 2) * size, 0)
    return Design(("one pass (Triton)" if triton else "blocks of rows") + ", in place" * in_place, cost)


def attention_design(sizes: AttentionSizes, machine: Machine, kernels: str) -> Design:
    obstacle = head_obstacle(sizes.depth, sizes.value_depth)
    triton = plans_triton(sizes.dtype, machine.runs_triton, kernels, obstacle)
    return Design(TRITON_FLASH if triton else BLOCKED, op_cost(machine, sizes))

"""Chooses, from sizes alone, how `rel_pos_bias` and `rel_pos_attention` run."""

from __future__ import annotations

import torch

from fxfuse.kernels.attention.design import BLOCKED, TRITON_FLASH, head_obstacle
from fxfuse.kernels.dispatch import plans_triton

WIDEST_GRID = 4096  # a tile of the bias kernels holds whole rows of the grid
SMALL_GRID = 256  # with up to this many keys, much of a tall tile would be idle


def grid_obstacle(width: int) -> str | None:
    return f"a grid of {width} columns is wider than {WIDEST_GRID}" if width > WIDEST_GRID else None


def bias_implementation(width: int, dtype: torch.dtype, runs_triton: bool, kernels: str) -> str:
    """The name of what `rel_pos_bias` runs on a grid of `width` columns."""
    return (
        "one pass (Triton)"
        if plans_triton(dtype, runs_triton, kernels, grid_obstacle(width))
        else "blocks of rows"
    )


def attention_implementation(
    depth: int, value_depth: int, dtype: torch.dtype, runs_triton: bool, kernels: str
) -> str:
    """The name of what `rel_pos_attention` runs."""
    return (
        TRITON_FLASH
        if plans_triton(dtype, runs_triton, kernels, head_obstacle(depth, value_depth))
        else BLOCKED
    )

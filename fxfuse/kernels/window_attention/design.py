"""Chooses, from sizes alone, how `window_attention` runs."""

from __future__ import annotations

import math

import numpy as np
import torch

from fxfuse.kernels.attention.design import (
    BLOCKED,
    TORCH_FLASH,
    TRITON_FLASH,
    AttentionSizes,
    head_obstacle,
    op_cost,
)
from fxfuse.kernels.dispatch import plans_triton
from fxfuse.kernels.dtypes import TRITON_DTYPES
from fxfuse.kernels.window_attention.window import Window
from fxfuse.planner.design import Design
from fxfuse.planner.machine import Machine

NARROW_WINDOW, WIDE_WINDOW = 256, 1024
FEW_QUERIES = 64
_BLOCK = 64  # a block of queries reaches about this many more keys than one query does
CAUSAL_SDPA = "causal SDPA (PyTorch)"


def design_for(
    sizes: AttentionSizes,
    left: int,
    right: int,
    machine: Machine,
    kernels: str,
    *,
    dilation: int = 1,
    shift: int = 0,
    padded: bool = False,
) -> Design:
    """Its name is that of the forward pass."""
    window = Window.of(sizes.queries, sizes.keys, left, right, dilation, shift, padding=None)
    centres = np.linspace(0, sizes.queries - 1, min(sizes.queries, 64)) + shift
    first, stop = (np.clip(centres + end, 0, sizes.keys) for end in (-left * dilation, right * dilation + 1))
    reached = min(math.ceil((stop - first).mean() / dilation) + _BLOCK, sizes.keys)
    name = _implementation(window, sizes, machine, kernels, padded)
    return Design(name, op_cost(machine, sizes._replace(keys=reached)))


def _implementation(
    window: Window, sizes: AttentionSizes, machine: Machine, kernels: str, padded: bool
) -> str:
    heads = sizes.depth, sizes.value_depth, sizes.dtype
    if not padded and prefers_causal_sdpa(window, *heads, machine.on_gpu, kernels):
        return CAUSAL_SDPA
    if not padded and machine.family in ("sm_80", "sm_90") and prefers_torch_flash(window, *heads, kernels):
        return TORCH_FLASH
    obstacle = head_obstacle(sizes.depth, sizes.value_depth)
    return TRITON_FLASH if plans_triton(sizes.dtype, machine.runs_triton, kernels, obstacle) else BLOCKED


def prefers_causal_sdpa(
    window: Window, depth: int, value_depth: int, dtype: torch.dtype, on_gpu: bool, kernels: str
) -> bool:
    """Torch has tuned kernels for it, but builds all scores for heads that those do not take."""
    fits_gpu = dtype in TRITON_DTYPES and depth % 8 == 0 and not head_obstacle(depth, value_depth)
    return window.is_causal and kernels != "triton" and depth == value_depth and (fits_gpu or not on_gpu)


def prefers_torch_flash(
    window: Window, depth: int, value_depth: int, dtype: torch.dtype, kernels: str
) -> bool:
    """Torch's kernel splits the keys among programs when queries are few, and is tuned for large heads.

    But its blocks of 128 keys lie largely outside a narrow window.
    """
    heads_fit = depth == value_depth and depth % 8 == 0 and not head_obstacle(depth, value_depth)
    plain = window.dilation == 1 and not window.may_be_blind and window.queries <= window.keys
    window_fits = plain and min(window.reach_from_the_end) >= 0
    serves = dtype in (torch.float16, torch.bfloat16) and heads_fit and window_fits
    suits = window.width >= WIDE_WINDOW or window.queries <= FEW_QUERIES or depth > 128
    return serves and (kernels == "torch" or (kernels == "auto" and suits))

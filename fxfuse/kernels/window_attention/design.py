"""Chooses, from sizes alone, how `window_attention` runs."""

from __future__ import annotations

import torch

from fxfuse.kernels.attention.design import BLOCKED, TORCH_FLASH, TRITON_FLASH, head_obstacle
from fxfuse.kernels.dispatch import plans_triton
from fxfuse.kernels.dtypes import TRITON_DTYPES
from fxfuse.kernels.window_attention.window import Window
from fxfuse.planner.machine import Machine

NARROW_WINDOW, WIDE_WINDOW = 256, 1024
FEW_QUERIES = 64
CAUSAL_SDPA = "causal SDPA (PyTorch)"


def implementation(
    queries: int,
    keys: int,
    depth: int,
    value_depth: int,
    left: int,
    right: int,
    dtype: torch.dtype,
    machine: Machine,
    kernels: str,
    *,
    dilation: int = 1,
    shift: int = 0,
    padded: bool = False,
) -> str:
    """The name of what the forward pass runs."""
    window = Window.of(queries, keys, left, right, dilation, shift, padding=None)
    if not padded and prefers_causal_sdpa(window, depth, value_depth, dtype, machine.on_gpu, kernels):
        return CAUSAL_SDPA
    has_flash = machine.family in ("sm_80", "sm_90")
    if has_flash and not padded and prefers_torch_flash(window, depth, value_depth, dtype, kernels):
        return TORCH_FLASH
    obstacle = head_obstacle(depth, value_depth)
    return TRITON_FLASH if plans_triton(dtype, machine.runs_triton, kernels, obstacle) else BLOCKED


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

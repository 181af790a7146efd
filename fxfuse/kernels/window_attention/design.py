"""Chooses, from sizes alone, how `window_attention` runs."""

from __future__ import annotations

import torch

from fxfuse.kernels.attention.design import BLOCKED, TORCH_FLASH, TRITON_FLASH, head_obstacle
from fxfuse.kernels.dispatch import plans_triton
from fxfuse.kernels.window_attention.window import Window

WIDE_WINDOW = 1024
FEW_QUERIES = 64


def implementation(
    queries: int,
    keys: int,
    depth: int,
    value_depth: int,
    left: int,
    right: int,
    dtype: torch.dtype,
    on_gpu: bool,
    kernels: str,
    *,
    dilation: int = 1,
    shift: int = 0,
    padded: bool = False,
) -> str:
    """The name of what the forward pass runs."""
    window = Window.of(queries, keys, left, right, dilation, shift, padding=None)
    if on_gpu and not padded and prefers_torch_flash(window, depth, value_depth, dtype, kernels):
        return TORCH_FLASH
    return (
        TRITON_FLASH if plans_triton(dtype, on_gpu, kernels, head_obstacle(depth, value_depth)) else BLOCKED
    )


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

"""The definitions, which gather a window of rows for every position."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def _windows(y: Tensor, length: int, offsets: Sequence[int], edge: str) -> tuple[Tensor, Tensor]:
    """`y[..., i + offsets[w], :]` as `[..., length, W, D]`, and which `[length, W]` are to be filled."""
    keys = torch.arange(length, device=y.device)[:, None] + torch.tensor(offsets, device=y.device)
    inside = keys % y.shape[-2] if edge == "wrap" else keys.clamp(0, y.shape[-2] - 1)
    return y[..., inside, :], (inside != keys) & (edge == "fill")


def band_scores_reference(
    x: Tensor, y: Tensor, offsets: Sequence[int], edge: str = "fill", fill: float = 0.0
) -> Tensor:
    windows, off_end = _windows(y, x.shape[-2], offsets, edge)
    return (x[..., None, :] * windows).sum(-1).masked_fill(off_end, fill)


def band_apply_reference(
    p: Tensor, v: Tensor, offsets: Sequence[int], edge: str = "fill", fill: float = 0.0
) -> Tensor:
    windows, off_end = _windows(v, p.shape[-2], offsets, edge)
    return (p[..., None] * windows.masked_fill(off_end[..., None], fill)).sum(-2)

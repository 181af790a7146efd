"""The CPU path where the C++ matmul runs: only the scores within the window are computed and stored.

Each pass says whether its numbers stayed in range. If not, the caller computes them again by blocks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.attention.dense import LARGEST_EXACT_LOGIT, LOG2_E, normalise_if_safe, step_elements
from fxfuse.kernels.band.edges import Edge, read_rows
from fxfuse.kernels.batched_matmul import Band, multiply, suits_band
from fxfuse.kernels.window_attention.window import Window
from fxfuse.planner.blocks import boxes


class Step(NamedTuple):
    """Some queries, at most one head of them for each key head, and the keys in their reach."""

    queries: tuple[slice, ...]
    keys: tuple[slice, ...]
    first: int  # the first query's first key, counted from the first of these
    window: Window

    def band(self, q: Tensor, scratch: Tensor) -> Band:
        diagonals = scratch.resize_(*q[self.queries].shape[:3], self.window.width)
        return Band(diagonals, self.first, self.keys[2].stop - self.keys[2].start)

    def padding(self, band: Band) -> Tensor | None:
        """Zero or -inf for each score, as a view. None if all of these keys are visible."""
        if self.window.padding is None:
            return None
        visible = self.window.padding[(*self.queries[:2], self.keys[2])]
        if visible.all():
            return None
        added = band.diagonals.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        *_, rows, width = band.diagonals.shape
        padded = read_rows(added, self.first, rows + width - 1, Edge("pad", -torch.inf))
        return padded.squeeze(3).unfold(2, width, 1)


def serves(q: Tensor, k: Tensor, v: Tensor, window: Window) -> bool:
    reaches_keys = window.dilation == 1 and not window._replace(padding=None).may_be_blind
    if not (reaches_keys and all(x.stride(3) == 1 for x in (q, k, v))):
        return False
    return all(suits_band(q[:, : k.shape[1]], x, window.width) for x in (k, v))


def _steps(q: Tensor, k: Tensor, window: Window, room: int) -> Iterator[Step]:
    group = q.shape[1] // k.shape[1]
    for entries, heads, rows in boxes((*k.shape[:2], q.shape[2]), room // max(window.width, q.shape[3])):
        start, stop = max(rows.start + window.first, 0), min(rows.stop + window.last, window.keys)
        for member in range(group):
            own = entries, slice(heads.start * group + member, heads.stop * group, group), rows
            yield Step(own, (entries, heads, slice(start, stop)), rows.start + window.first - start, window)


def forward(
    q: Tensor, k: Tensor, v: Tensor, window: Window, scale: float, out: Tensor, log_sum: Tensor
) -> bool:
    scratch = q.new_empty(0)
    for step in _steps(q, k, window, step_elements(q) // 2):
        band, total = step.band(q, scratch), out[step.queries]
        logits, padding = band.diagonals, step.padding(band)
        if padding is None:
            band.fill_cut_rows(-torch.inf)
        else:
            is_blind = logits.copy_(padding).amax(3, keepdim=True).isneginf()
        multiply(q[step.queries], k[step.keys].mT, band, scale * LOG2_E, accumulates=padding is not None)
        mass = logits.exp2_().sum(3, keepdim=True)
        multiply(band, v[step.keys], total)
        if padding is not None:
            mass.masked_fill_(is_blind, 1)
        if not normalise_if_safe(total, mass, total, log_sum[step.queries]):
            return False
        if padding is not None:
            log_sum[step.queries].masked_fill_(is_blind, torch.inf)
    return True


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    window: Window,
    scale: float,
    gradients: Sequence[Tensor],
) -> bool:
    if not log_sum.nan_to_num(posinf=0).abs_().max() < LARGEST_EXACT_LOGIT:
        return False
    grad_q, grad_k, grad_v = gradients[0], gradients[1].zero_(), gradients[2].zero_()
    scratches = q.new_empty(0), q.new_empty(0)
    for step in _steps(q, k, window, step_elements(q) // 2):
        own, theirs = step.queries, step.keys
        weights, grad_logits = (step.band(q, scratch) for scratch in scratches)
        weights.diagonals.copy_(log_sum[own] * -LOG2_E)
        if (padding := step.padding(weights)) is not None:
            weights.diagonals.add_(padding)
        multiply(q[own], k[theirs].mT, weights, scale * LOG2_E, accumulates=True)
        weights.diagonals.exp2_()
        multiply(weights.mT, grad[own], grad_v[theirs], accumulates=True)
        multiply(grad[own], v[theirs].mT, grad_logits)
        grad_logits.diagonals.sub_(torch.linalg.vecdot(grad[own], out[own])[..., None]).mul_(
            weights.diagonals
        )
        multiply(grad_logits, k[theirs], grad_q[own], scale)
        multiply(grad_logits.mT, q[own], grad_k[theirs], scale, accumulates=True)
    return not math.isnan(grad_q[..., 0].sum())

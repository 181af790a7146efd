"""The PyTorch path: each block of queries attends to the span of keys that it can reach."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fxfuse.kernels.attention.arguments import wide_dtype
from fxfuse.kernels.attention.dense import attend, attend_backward
from fxfuse.kernels.window_attention.window import Window

ROWS = 64


def _blocks(window: Window, q: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    step = window.dilation
    for residue in range(min(step, window.queries)):
        for start in range(residue, window.queries, ROWS * step):
            stop = min(start + ROWS * step, window.queries)
            low = max(start + window.first, (start + window.first) % step)
            high = min(stop + window.last, window.keys)
            if low < high:
                distance = torch.arange(low, high, step) - torch.arange(start, stop, step)[:, None]
                visible = ((distance >= window.first) & (distance <= window.last)).to(q.device)
                if window.padding is not None:
                    visible = visible & window.padding[..., low:high:step]
                bias = torch.where(visible, 0, -torch.inf).to(wide_dtype(q))
                yield slice(start, stop, step), slice(low, high, step), bias


def forward(
    q: Tensor, k: Tensor, v: Tensor, window: Window, scale: float, out: Tensor, log_sum: Tensor
) -> None:
    q, k, v = (x.to(wide_dtype(x)) for x in (q, k, v))
    out.zero_()
    log_sum.fill_(torch.inf)
    for i, j, bias in _blocks(window, q):
        out[:, :, i], found = attend(q[:, :, i], k[:, :, j], v[:, :, j], bias, scale)
        log_sum[:, :, i] = found.masked_fill(bias.isneginf().all(-1, keepdim=True), torch.inf)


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
) -> None:
    grad, q, k, v, out = (x.to(wide_dtype(x)) for x in (grad, q, k, v, out))
    sums = [torch.zeros_like(x) for x in (q, k, v)]
    for i, j, bias in _blocks(window, q):
        found = attend_backward(
            grad[:, :, i], q[:, :, i], k[:, :, j], v[:, :, j], out[:, :, i], log_sum[:, :, i], bias, scale
        )
        for total, span, part in zip(sums, (i, j, j), found):
            total[:, :, span] += part
    for gradient, total in zip(gradients, sums):
        gradient.copy_(total)

"""The model that docs/architecture.md follows through every stage."""

import torch
from torch import Tensor


def attend(q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    position = torch.arange(len(q))
    hidden = (position[:, None] - position).abs() > 128
    scores = q @ keys.T / 8
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return weights @ values


def build() -> tuple[object, tuple[Tensor, ...]]:
    return attend, tuple(torch.randn(4096, 64) for _ in range(3))

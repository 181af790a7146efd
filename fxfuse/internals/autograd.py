"""The state of autograd."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch.autograd import forward_ad


def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


def without_autocast() -> AbstractContextManager[None]:
    """Turns autocast off on every device, at a tenth of the cost of `torch.autocast`."""
    return torch._C._DisableAutocast()

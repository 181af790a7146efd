"""The state of autograd."""

from __future__ import annotations

from contextlib import AbstractContextManager

import torch
from torch.autograd import forward_ad

from fxfuse.internals.fakes import storage_key


def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


def is_saved_by_its_maker(tensor: torch.Tensor) -> bool:
    """Whether the backward pass needs it, as it needs the result of `tanh` or of flash attention."""
    with torch._C.DisableTorchFunction():  # a tracer would add a node for each read
        base = tensor if tensor._base is None else tensor._base
    if hasattr(base.grad_fn, "_raw_saved_result") or hasattr(base.grad_fn, "_raw_saved_output"):
        return True
    saved = getattr(base.grad_fn, "saved_tensors", ())
    return any(x is not None and storage_key(x) == storage_key(base) for x in saved)


def without_autocast() -> AbstractContextManager[None]:
    """Turns autocast off on every device, at a tenth of the cost of `torch.autocast`."""
    return torch._C._DisableAutocast()

"""Checks that run on the device."""

from __future__ import annotations

import torch


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fails the stream, before any later kernel on it runs, with no read-back to the host."""
    torch._assert_async(condition, message)

"""Checks that run on the device, or inside a graph."""

from __future__ import annotations

import torch

assert_on_host = torch._assert  # unlike the statement, it survives tracing and scripting


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fails the stream, before any later kernel on it runs, with no read-back to the host."""
    torch._assert_async(condition, message)

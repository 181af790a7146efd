"""Launches Triton kernels, and describes the card that a configuration must fit."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Gpu:
    capability: int
    shared_bytes: int
    multiprocessors: int


H100 = Gpu(capability=90, shared_bytes=227 * 1024, multiprocessors=132)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter
        return H100
    card = torch.cuda.get_device_properties(device)
    shared = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)  # none on ROCm
    return Gpu(10 * card.major + card.minor, shared, card.multi_processor_count)


def tf32_allowed() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def launch(kernel: Any, programs: int, device: torch.device, /, *args: Any, **kwargs: Any) -> None:
    """Runs on the tensors' device, and on a grid of one axis since the others stop at 65,535."""
    if programs:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel[(programs,)](*args, **kwargs)

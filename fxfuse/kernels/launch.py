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

    @property
    def is_hopper(self) -> bool:
        return self.capability == 90 and not torch.version.hip  # an MI200 reports 9.0 too


H100 = Gpu(capability=90, shared_bytes=227 * 1024, multiprocessors=132)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # the interpreter
        return H100
    card = torch.cuda.get_device_properties(device)
    shared = getattr(card, "shared_memory_per_block_optin", card.shared_memory_per_block)  # none on ROCm
    return Gpu(10 * card.major + card.minor, shared, card.multi_processor_count)


def tf32_allowed() -> bool:
    """Most of AMD's cards have no TF32, and Triton refuses to compile it for them."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32" and not torch.version.hip


def launch(kernel: Any, programs: int, device: torch.device, /, *args: Any, **kwargs: Any) -> None:
    """Runs on the tensors' device, and on a grid of one axis since the others stop at 65,535."""
    if torch.version.hip and "num_stages" in kwargs:  # each stage takes of 64 KiB of shared memory
        kwargs["num_stages"] = min(kwargs["num_stages"], 2)
    if programs:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            kernel[(programs,)](*args, **kwargs)

"""Chooses between an op's Triton kernels and its PyTorch path."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable

import torch

from fxfuse.kernels.checks import parse_choice
from fxfuse.kernels.dtypes import TRITON_DTYPES
from fxfuse.kernels.trials import Trial, is_cleared
from fxfuse.planner.machine import family_of, fixed_machine

KERNEL_CHOICES = ("auto", "triton", "torch")


def kernel_choice(kernels: str) -> str:
    return parse_choice("kernels", kernels, KERNEL_CHOICES)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the tensors are on {device}; Triton needs a GPU or TRITON_INTERPRET=1"
    if not fixed_machine(family_of(device)).runs_triton:
        return f"{torch.cuda.get_device_name(device)} is older than sm_80"
    return None


def triton_obstacle(device: torch.device) -> str | None:
    """Why no Triton kernel can run there."""
    if not triton_is_installed():
        return "Triton is not installed"
    return None if interpreting() else _device_obstacle(device)


def is_card(device: torch.device) -> bool:
    return device.type == "cuda"


def use_triton(
    kernels: str, like: torch.Tensor, trial: Callable[[], Trial | None], obstacle: str | None = None
) -> bool:
    """Whether to run Triton on tensors like this one. `obstacle` is the op's own reason why it cannot.

    On a card, the kernels that the call would launch must first pass their trial.
    """
    if kernels == "torch" or (kernels == "auto" and not is_card(like.device)):
        return False
    if like.dtype not in TRITON_DTYPES:
        obstacle = f"there is no kernel for {like.dtype}"
    if obstacle := obstacle or triton_obstacle(like.device):
        if kernels == "triton":
            raise RuntimeError(f'kernels="triton" cannot run: {obstacle}')
        return False
    needed = trial() if is_card(like.device) else None
    return needed is None or is_cleared(needed, like.device, kernels)


def plans_triton(dtype: torch.dtype, runs_triton: bool, kernels: str, obstacle: str | None = None) -> bool:
    """What `use_triton` says of a supported card, known before there is a tensor."""
    return kernels == "triton" or (
        kernels == "auto" and runs_triton and dtype in TRITON_DTYPES and not obstacle
    )

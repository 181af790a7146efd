"""Chooses between an op's Triton kernels and its PyTorch path."""

from __future__ import annotations

import functools
import importlib.util
import os

import torch

from fxfuse.kernels.checks import parse_choice
from fxfuse.kernels.dtypes import TRITON_DTYPES

KERNEL_CHOICES = ("auto", "triton", "torch")


def kernel_choice(kernels: str) -> str:
    return parse_choice("kernels", kernels, KERNEL_CHOICES)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _triton_is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def _device_obstacle(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"the tensors are on {device}; Triton needs a GPU or TRITON_INTERPRET=1"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than sm_80"
    return None


def use_triton(kernels: str, like: torch.Tensor, obstacle: str | None = None) -> bool:
    """Whether to run Triton on tensors like this one. `obstacle` is the op's own reason why it cannot."""
    if kernels == "torch" or (kernels == "auto" and not like.is_cuda):
        return False
    if not _triton_is_installed():
        obstacle = "Triton is not installed"
    elif like.dtype not in TRITON_DTYPES:
        obstacle = f"there is no kernel for {like.dtype}"
    elif not interpreting():
        obstacle = _device_obstacle(like.device) or obstacle
    if obstacle and kernels == "triton":
        raise RuntimeError(f'kernels="triton" cannot run: {obstacle}')
    return obstacle is None


def plans_triton(dtype: torch.dtype, on_gpu: bool, kernels: str, obstacle: str | None = None) -> bool:
    """What `use_triton` says of a supported card, known before there is a tensor."""
    return kernels == "triton" or (kernels == "auto" and on_gpu and dtype in TRITON_DTYPES and not obstacle)

"""What the tests of several ops use."""

import os

import pytest
import torch

from fxfuse.device.meters import memory_changes

INTERPRETS = os.environ.get("TRITON_INTERPRET") == "1"
each_path = pytest.mark.parametrize("kernels", ["torch", "triton"])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def with_gradients(function, tensors, grad):
    """The result, then each tensor's gradient. `grad` is the result's, or makes that from the result."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves)
    grad = grad(out) if callable(grad) else grad
    return [out.detach(), *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def largest_allocation(run):
    return max(memory_changes(run), default=0)

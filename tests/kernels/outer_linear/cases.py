import re

import pytest
import torch

from fxfuse.errors import MemoryBudgetError
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.kernels.outer_linear.reference import outer_linear_reference

HALVES = [torch.float16, torch.bfloat16]
TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-12}
# batch, I, J, M, C, E, Z. Each has the same order on every device and in every dtype.
DEEP = (2, 5, 7, 130, 3, 5, 20)
SHALLOW = (2, 5, 37, 1, 24, 9, 3)
SHALLOW_AND_TALL = (2, 37, 5, 1, 9, 24, 3)
SHAPES = {"deep": DEEP, "shallow": SHALLOW, "tall": SHALLOW_AND_TALL}
each_shape = pytest.mark.parametrize("sizes", SHAPES.values(), ids=SHAPES)


def make(sizes, dtype, device):
    batch, i, j, m, c, e, z = sizes
    a, b, bias = torch.randn(batch, i, m, c), torch.randn(batch, j, m, e), torch.randn(z)
    weight, divisor = torch.randn(z, c * e) / max(c * e, 1) ** 0.5, torch.rand(batch, i, j) + 1
    return [x.to(device, dtype).requires_grad_() for x in (a, b, weight, bias, divisor)]


def widened(inputs):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]


def both_passes(function, inputs, grad=None, **options):
    out = function(*inputs, **options)
    if grad is None:
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    leaves = [x for x in inputs if x.requires_grad]
    return out, *torch.autograd.grad(out, leaves, grad.to(out))


def assert_close_to(got, exact):
    tolerance, scale = TOLERANCE[got.dtype], exact.abs().max().item() if exact.numel() else 0
    torch.testing.assert_close(got.double(), exact, rtol=tolerance, atol=tolerance * scale)


def assert_matches_reference(inputs, grad=None, **options):
    found = both_passes(outer_linear, inputs, grad, **options)
    assert found[0].is_contiguous() and found[0].dtype == inputs[0].dtype
    for got, want in zip(found, both_passes(outer_linear_reference, widened(inputs), grad), strict=True):
        assert_close_to(got, want)


def least_budget(inputs, **options):
    with pytest.raises(MemoryBudgetError) as error:
        outer_linear(*inputs, memory_budget=0, **options)
    return int(re.search(r"least .* is (\d+) bytes", str(error.value))[1])

import pytest
import torch

from fxfuse.device.meters import peak_bytes
from fxfuse.errors import MemoryBudgetError
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.units import MIB
from tests.kernels.helpers import each_path
from tests.kernels.outer_linear.cases import (
    DEEP,
    assert_matches_reference,
    both_passes,
    least_budget,
    make,
)


@pytest.fixture(autouse=True)
def workspace(device):
    """cuBLAS allocates one for each thread that multiplies, and the backward has a thread of its own."""
    if device == "cuda":
        both_passes(outer_linear, make(DEEP, torch.float32, device))


@pytest.mark.parametrize(
    "sizes", [(1, 24, 20, 70, 16, 16, 8), (1, 96, 80, 2, 16, 16, 32), (24, 9, 8, 2, 16, 16, 8)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("budget", "operands"), [(2**18, 5), (2**19, 3)])
def test_neither_pass_exceeds_the_budget(sizes, dtype, budget, operands, device):
    inputs = make(sizes, dtype, device)[:operands]
    out = outer_linear(*inputs, memory_budget=budget)
    grad = torch.randn_like(out)
    assert peak_bytes(lambda: outer_linear(*inputs, memory_budget=budget), out.device) <= out.nbytes + budget
    leaves = inputs[:3] + inputs[4:]
    peak = peak_bytes(lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True), out.device)
    assert peak <= sum(x.nbytes for x in leaves) + budget


@pytest.mark.parametrize("m", [2, 16])
def test_training_memory_has_no_term_for_the_outer_product(m, device):
    n, c = (1024, 32) if device == "cuda" else (256, 32)
    inputs = make((1, n, n, m, c, c, 16 if m == 2 else 64), torch.float32, device)[:4]
    out = outer_linear(*inputs)
    held = out.nbytes + sum(x.nbytes for x in inputs)
    peak = peak_bytes(lambda: torch.autograd.grad(outer_linear(*inputs).sum(), inputs), out.device)
    assert peak - held <= (256 if device == "cuda" else 48) * MIB < n * n * c * c * 4 / 4


@each_path
def test_the_error_names_the_least_budget(kernels, device):
    inputs = make((1, 2, 2, 3, 4, 4, 5), torch.float32, device)
    least = least_budget(inputs, kernels=kernels)
    assert_matches_reference(inputs, kernels=kernels, memory_budget=least)
    with pytest.raises(MemoryBudgetError, match=f"is {least - 1} bytes"):
        outer_linear(*inputs, kernels=kernels, memory_budget=least - 1)


def test_batch_axes_that_do_not_merge_are_not_copied(device):
    a, b = torch.randn(2, 6, 1, 8, 64, 16, device=device), torch.randn(2, 1, 3, 8, 64, 16, device=device)
    weight, budget = torch.randn(4, 256, device=device), 2**18
    out = outer_linear(a, b, weight)
    assert 3 * a.nbytes > budget
    assert (
        peak_bytes(lambda: outer_linear(a, b, weight, memory_budget=budget), out.device)
        <= out.nbytes + budget
    )

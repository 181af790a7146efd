import pytest
import torch

from fxfuse.kernels.outer_linear.design import Sizes, choose_schedule
from fxfuse.planner.machine import fixed_machine
from fxfuse.units import MIB

CPU, GPU = fixed_machine("cpu"), fixed_machine("sm_90")


@pytest.mark.parametrize(
    ("n", "m", "dtype", "on_gpu", "name"),
    [
        (192, 128, torch.float32, False, "GEMM, then project (PyTorch)"),
        (384, 4, torch.float32, False, "weight first (PyTorch)"),
        (384, 128, torch.bfloat16, True, "one kernel (Triton)"),
        (768, 512, torch.bfloat16, True, "GEMM, then project (Triton)"),
        (1024, 4, torch.bfloat16, True, "weight first (Triton)"),
        (768, 512, torch.float32, True, "GEMM, then project (PyTorch)"),
    ],
)
def test_the_design_follows_the_shape(n, m, dtype, on_gpu, name):
    assert choose_schedule(Sizes(1, n, n, m, 32, 32, 128), dtype, GPU if on_gpu else CPU, "auto").name == name
    for backward in (False, True):
        longer = choose_schedule(
            Sizes(4, 10 * n, 10 * n, m, 32, 32, 128), dtype, GPU if on_gpu else CPU, "auto", backward=backward
        )
        assert longer.scratch_bytes <= (256 if on_gpu else 48) * MIB


@pytest.mark.parametrize("backward", [False, True])
def test_a_huge_weight_leaves_room_for_many_pairs(backward):
    schedule = choose_schedule(
        Sizes(1, 64, 64, 512, 256, 256, 256), torch.float32, CPU, "auto", backward=backward
    )
    assert schedule.block.i * schedule.block.j >= 64


def test_a_gradient_that_is_read_in_place_needs_no_blocks():
    sizes = (1, 1024, 1024, 4, 32, 32, 128)
    assert (
        choose_schedule(Sizes(*sizes), torch.bfloat16, GPU, "auto", backward=True, grad_copies=0).block
        == sizes
    )


@pytest.mark.parametrize("axis", range(7))
def test_an_empty_problem_has_a_design(axis):
    sizes = [0 if index == axis else 4 for index in range(7)]
    schedule = choose_schedule(Sizes(*sizes), torch.float16, GPU, "auto")
    assert schedule.flops <= 2 * 4**6 and min(schedule.block[:3]) >= 1

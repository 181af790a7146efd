from itertools import product

import pytest
import torch

from fxfuse.kernels.outer_linear import op
from fxfuse.kernels.outer_linear.design import Order, choose_schedule
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.kernels.outer_linear.reference import outer_linear_reference
from tests.accuracy import assert_as_accurate_as_eager
from tests.kernels.helpers import each_path, needs_gpu
from tests.kernels.outer_linear.cases import (
    DEEP,
    HALVES,
    SHALLOW,
    SHALLOW_AND_TALL,
    assert_close_to,
    assert_matches_reference,
    both_passes,
    each_shape,
    least_budget,
    make,
    widened,
)

# With Triton, fp16 has the larger tiles, which the interpreter runs faster.
each_design = pytest.mark.parametrize(
    ("sizes", "kernels", "dtype"),
    [
        *((sizes, "torch", torch.float32) for sizes in (DEEP, SHALLOW, SHALLOW_AND_TALL)),
        (DEEP, "triton", torch.float16),
        (SHALLOW_AND_TALL, "triton", torch.bfloat16),
    ],
)


@pytest.fixture
def schedules(monkeypatch):
    """The designs that ran."""
    chosen = []

    def record(*args, **kwargs):
        chosen.append(choose_schedule(*args, **kwargs))
        return chosen[-1]

    monkeypatch.setattr(op, "choose_schedule", record)
    return chosen


@each_shape
@pytest.mark.parametrize(
    ("kernels", "dtype"), [*product(["torch", "triton"], [*HALVES, torch.float32]), ("torch", torch.float64)]
)
def test_each_design_matches_the_reference(sizes, kernels, dtype, device, schedules, poisoned_memory):
    assert_matches_reference(make(sizes, dtype, device), kernels=kernels)
    backward = schedules[1]
    assert (backward.weight_first, backward.mirrored) == (sizes != DEEP, sizes == SHALLOW_AND_TALL)
    assert [schedule.triton for schedule in schedules] == [kernels == "triton"] * 2


@pytest.mark.parametrize("sizes", [(1, 1, 150, 140, 9, 16, 136), (1, 2, 150, 1, 64, 18, 136)])
def test_sizes_beyond_one_tile(sizes, device, poisoned_memory):
    assert_matches_reference(make(sizes, torch.bfloat16, device), kernels="triton")


@pytest.mark.parametrize("sizes", [(1, 250, 3, 125, 3, 31, 63), (2, 128, 2, 128, 2, 16, 64)])
@pytest.mark.parametrize(("dtype", "operands"), [(torch.float16, 5), (torch.bfloat16, 3)])
def test_one_kernel(sizes, dtype, operands, device, schedules, poisoned_memory):
    if not op.gpu_of(torch.device(device)).is_hopper:
        pytest.skip("the schedule is chosen on sm_90 only")
    inputs = [x.detach() for x in make(sizes, dtype, device)[:operands]]
    assert_close_to(outer_linear(*inputs, kernels="triton"), outer_linear_reference(*widened(inputs)))
    assert schedules[0].order is Order.ONE_KERNEL


@each_design
def test_blocks_along_every_axis(sizes, kernels, dtype, device, schedules, poisoned_memory):
    sizes = (1, *sizes[1:]) if kernels == "triton" else sizes
    inputs = make(sizes, dtype, device)
    least = least_budget(inputs, kernels=kernels)
    for budget in [least * 11 // 10] if kernels == "triton" else [least, 2 * least, 3 * least]:
        assert_matches_reference(inputs, kernels=kernels, memory_budget=budget)
        assert schedules[-1].block != schedules[-1].sizes and schedules[-1].scratch_bytes <= budget


@each_design
def test_any_strides(sizes, kernels, dtype, device):
    a, b, weight, bias, divisor = (x.detach() for x in make(sizes, dtype, device))
    stored_by_depth = a.transpose(1, 2).contiguous().transpose(1, 2)
    every_other = [torch.stack([x, x], -1)[..., 1] for x in (b, bias)]
    inputs = [stored_by_depth, every_other[0], weight.T.contiguous().T, every_other[1], divisor[:, :1]]
    batch, i, j, *_, z = sizes
    for grad in (torch.ones(()).expand(batch, i, j, z), torch.randn(z, j, i, batch).permute(3, 2, 1, 0)):
        assert_matches_reference([x.requires_grad_() for x in inputs], grad.to(device), kernels=kernels)


@each_path
@pytest.mark.parametrize("axis", range(7))
@pytest.mark.parametrize("size", [0, 1])
def test_axes_of_size_zero_and_one(axis, size, kernels, device):
    sizes = [2, 3, 4, 5, 3, 2, 3]
    sizes[axis] = size
    assert_matches_reference(make(sizes, torch.float32, device), kernels=kernels)


@pytest.mark.parametrize(
    ("a_batch", "b_batch", "divisor_shape"),
    [((), (), ()), ((2, 3), (2, 3), (3, 4, 1)), ((2, 1), (3,), (5,)), ((), (2,), (2, 1, 1))],
)
def test_batch_axes_and_divisor_broadcast(a_batch, b_batch, divisor_shape, device):
    shapes = [(*a_batch, 4, 6, 3), (*b_batch, 5, 6, 2), (7, 6), (7,), divisor_shape]
    assert_matches_reference([(torch.rand(s, device=device) + 1).requires_grad_() for s in shapes])


@each_shape
@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(sizes, wanted, device):
    inputs = make(sizes, torch.bfloat16, device)
    inputs = [x.requires_grad_(index == wanted) for index, x in enumerate(inputs)]
    assert_matches_reference(inputs, kernels="torch", memory_budget=2 * least_budget(inputs, kernels="torch"))


def eager(a, b, weight, bias, divisor):
    outer = torch.einsum("nimc,njme->nijce", a, b).flatten(-2)
    return torch.nn.functional.linear(outer / divisor[..., None], weight, bias)


@pytest.mark.parametrize("sizes", [(1, 32, 33, 40, 8, 8, 16), (1, 32, 33, 2, 32, 16, 8)])
@pytest.mark.parametrize(
    ("kernels", "dtype"),
    [
        ("torch", torch.float32),
        ("torch", torch.bfloat16),
        ("triton", torch.float32),
        ("triton", torch.float16),
    ],
)
def test_as_accurate_as_eager(sizes, kernels, dtype, device):
    inputs = make(sizes, dtype, device)
    results = [
        both_passes(outer_linear, inputs, kernels=kernels),
        both_passes(eager, inputs),
        both_passes(eager, widened(inputs)),
    ]
    for index in (0, 1, 2, 3, 5):  # the bias's gradient is torch's own sum
        assert_as_accurate_as_eager(*(result[index] for result in results))


@each_path
@pytest.mark.parametrize(
    ("sizes", "values"),
    [(SHALLOW, (200, 1e-3, 100, 1)), (SHALLOW, (1e-3, 200, 100, 1)), (DEEP, (10, 10, 1, 100))],
)
def test_fp16_does_not_overflow_where_eager_does_not(sizes, values, kernels, device):
    a, b, weight, bias, divisor = make(sizes, torch.float16, device)
    a, b, weight, divisor = (torch.full_like(x, value) for x, value in zip((a, b, weight, divisor), values))
    want = eager(a, b, weight, bias, divisor)
    assert want.isfinite().all()
    torch.testing.assert_close(
        outer_linear(a, b, weight, bias, divisor, kernels=kernels), want, rtol=3e-3, atol=0
    )


@each_design
def test_blocks_of_a_gradient_that_is_read_in_place(sizes, kernels, dtype, device, schedules):
    inputs = make((2, sizes[1] + 8, *sizes[2:]), dtype, device)[:4]
    budget = least_budget(inputs, kernels=kernels) * 5 // 4
    assert_matches_reference(inputs, kernels=kernels, memory_budget=budget)
    assert schedules[1].grad_copies == 0 and schedules[1].block != schedules[1].sizes


@each_design
def test_batch_axes_that_do_not_merge(sizes, kernels, dtype, device):
    a, b, weight, bias, divisor = make((6, *sizes[1:]), dtype, device)
    a, b, divisor = (x.unflatten(0, (2, 3)).transpose(0, 1) for x in (a, b, divisor))
    assert_matches_reference([a, b, weight, bias, divisor], kernels=kernels)


@each_shape
def test_gradients_repeat_bit_for_bit(sizes, device):
    inputs = make(sizes, torch.float16, device)
    first, second = (both_passes(outer_linear, inputs, kernels="triton") for _ in range(2))
    assert all(map(torch.equal, first, second))


@needs_gpu
@pytest.mark.parametrize("m", [4, 128, 256])
def test_a_result_past_two_to_the_31_elements(m):
    a, b, weight = make((1, 4224, 4096, m, 32, 32, 128), torch.bfloat16, "cuda")[:3]
    out = outer_linear(a, b, weight)
    assert out.numel() > 2**31
    grad = torch.zeros_like(out)
    grad[:, -2:].normal_()
    grad_a, *others = torch.autograd.grad(out, (a, b, weight), grad)
    exact = both_passes(outer_linear_reference, widened([a[:, -2:], b, weight]), grad[:, -2:])
    for got, want in zip((out[:, -2:], grad_a[:, -2:], *others), exact, strict=True):
        assert_close_to(got, want)

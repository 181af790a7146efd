import itertools
import re

import pytest
import torch
from torch.autograd import forward_ad

from fxfuse.errors import MemoryBudgetError
from fxfuse.kernels.outer_linear import op
from fxfuse.kernels.outer_linear.design import MIB, Order, choose_design
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.kernels.outer_linear.reference import outer_linear_reference
from tests.accuracy import assert_as_accurate_as_eager

HALVES = [torch.float16, torch.bfloat16]
TOLERANCE = {torch.float16: 3e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-12}
# batch, I, J, M, C, E, Z. Each has the same order on every device and in every dtype.
DEEP = (2, 5, 7, 130, 3, 5, 20)
SHALLOW = (2, 5, 37, 1, 24, 9, 3)
SHALLOW_AND_TALL = (2, 37, 5, 1, 9, 24, 3)
SHAPES = {"deep": DEEP, "shallow": SHALLOW, "tall": SHALLOW_AND_TALL}
each_shape = pytest.mark.parametrize("sizes", SHAPES.values(), ids=SHAPES)
each_path = pytest.mark.parametrize("kernels", ["torch", "triton"])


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


def assert_matches_reference(inputs, grad=None, **options):
    found = both_passes(outer_linear, inputs, grad, **options)
    assert found[0].is_contiguous() and found[0].dtype == inputs[0].dtype
    tolerance = TOLERANCE[inputs[0].dtype]
    for got, want in zip(found, both_passes(outer_linear_reference, widened(inputs), grad), strict=True):
        scale = want.abs().max().item() if want.numel() else 0
        torch.testing.assert_close(got.double(), want, rtol=tolerance, atol=tolerance * scale)


def least_budget(inputs, **options):
    with pytest.raises(MemoryBudgetError) as error:
        outer_linear(*inputs, memory_budget=0, **options)
    return int(re.search(r"least .* is (\d+) bytes", str(error.value))[1])


def peak_bytes(run, device):
    if device == "cuda":
        run()  # cuBLAS allocates its workspace once
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as p:
        run()
    events = [event for event in p.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.fixture
def designs(monkeypatch):
    """The designs that ran."""
    chosen = []

    def record(*args, **kwargs):
        chosen.append(choose_design(*args, **kwargs))
        return chosen[-1]

    monkeypatch.setattr(op, "choose_design", record)
    return chosen


@each_shape
@each_path
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_each_design_matches_the_reference(sizes, kernels, dtype, device, designs, poisoned_memory):
    assert_matches_reference(make(sizes, dtype, device), kernels=kernels)
    backward = designs[1]
    assert (backward.weight_first, backward.mirrored) == (sizes != DEEP, sizes == SHALLOW_AND_TALL)
    assert [design.triton for design in designs] == [kernels == "triton"] * 2


@each_path
@pytest.mark.parametrize("sizes", [(1, 3, 150, 140, 9, 16, 136), (1, 3, 150, 2, 64, 34, 136)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_sizes_beyond_one_tile(sizes, dtype, kernels, device, poisoned_memory):
    assert_matches_reference(make(sizes, dtype, device), kernels=kernels)


@pytest.mark.parametrize("sizes", [(1, 250, 3, 125, 3, 31, 63), (2, 128, 2, 128, 2, 16, 64)])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("operands", [3, 5])
def test_one_kernel(sizes, dtype, operands, device, designs, poisoned_memory):
    assert_matches_reference(make(sizes, dtype, device)[:operands], kernels="triton")
    assert designs[0].order is Order.ONE_KERNEL or op.gpu_of(torch.device(device)).capability != 90


@each_shape
@pytest.mark.parametrize(
    ("kernels", "dtype"), [("torch", torch.float64), ("torch", torch.bfloat16), ("triton", torch.float16)]
)
def test_blocks_along_every_axis(sizes, kernels, dtype, device, designs, poisoned_memory):
    sizes = (1, *sizes[1:]) if kernels == "triton" else sizes
    inputs = make(sizes, dtype, device)
    least = least_budget(inputs, kernels=kernels)
    for budget in [least * 11 // 10] if kernels == "triton" else [least, 2 * least, 3 * least]:
        assert_matches_reference(inputs, kernels=kernels, memory_budget=budget)
        assert designs[-1].block != designs[-1].sizes and designs[-1].scratch_bytes <= budget


@each_shape
@each_path
def test_any_strides(sizes, kernels, device):
    a, b, weight, bias, divisor = (x.detach() for x in make(sizes, torch.float32, device))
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


@pytest.mark.parametrize("sizes", [(1, 32, 33, 130, 8, 8, 16), (1, 32, 33, 2, 32, 16, 8)])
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


@pytest.mark.parametrize(
    "sizes", [(1, 48, 40, 70, 16, 16, 8), (1, 96, 80, 2, 16, 16, 32), (24, 9, 8, 2, 16, 16, 8)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("budget", [2**17, 2**19])
def test_neither_pass_exceeds_the_budget(sizes, dtype, budget, device):
    inputs = make(sizes, dtype, device)
    out = outer_linear(*inputs, memory_budget=budget)
    grad = torch.randn_like(out)
    assert peak_bytes(lambda: outer_linear(*inputs, memory_budget=budget), device) <= out.nbytes + budget
    leaves = [inputs[index] for index in (0, 1, 2, 4)]
    peak = peak_bytes(lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True), device)
    assert peak <= sum(x.nbytes for x in leaves) + budget


@pytest.mark.parametrize("m", [2, 16])
def test_training_memory_has_no_term_for_the_outer_product(m, device):
    n, c = (1024, 32) if device == "cuda" else (256, 32)
    inputs = make((1, n, n, m, c, c, 16 if m == 2 else 64), torch.float32, device)[:4]
    out = outer_linear(*inputs)
    held = out.nbytes + sum(x.nbytes for x in inputs)
    peak = peak_bytes(lambda: torch.autograd.grad(outer_linear(*inputs).sum(), inputs), device)
    assert peak - held <= (256 if device == "cuda" else 48) * MIB < n * n * c * c * 4 / 4


@each_path
def test_the_error_names_the_least_budget(kernels, device):
    inputs = make((1, 2, 2, 3, 4, 4, 5), torch.float32, device)
    least = least_budget(inputs, kernels=kernels)
    assert_matches_reference(inputs, kernels=kernels, memory_budget=least)
    with pytest.raises(MemoryBudgetError, match=f"is {least - 1} bytes"):
        outer_linear(*inputs, kernels=kernels, memory_budget=least - 1)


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
    assert choose_design(1, n, n, m, 32, 32, 128, dtype, on_gpu, "auto").name == name
    for backward in (False, True):
        longer = choose_design(4, 10 * n, 10 * n, m, 32, 32, 128, dtype, on_gpu, "auto", backward=backward)
        assert longer.scratch_bytes <= (256 if on_gpu else 48) * MIB


@each_path
def test_opcheck(kernels, device):
    inputs = make((1, 3, 4, 5, 3, 2, 3), torch.float32, device)
    torch.library.opcheck(torch.ops.fxfuse.outer_linear, (*inputs, kernels, None))


def test_one_compiled_graph_serves_every_length(device):
    compiled = torch.compile(outer_linear, backend="aot_eager", dynamic=True, fullgraph=True)
    for count, sizes in enumerate([(2, 8, 9, 10, 3, 4, 5), (6, 11, 7, 2 * 7, 3, 4, 5)]):
        inputs = make(sizes, torch.float32, device)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            got = both_passes(compiled, inputs, memory_budget=MIB)
        torch.testing.assert_close(got, both_passes(outer_linear, inputs, memory_budget=MIB))


def test_autocast_does_not_narrow_the_op(device):
    inputs = make(DEEP, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        got = both_passes(outer_linear, inputs)
    torch.testing.assert_close(got, both_passes(outer_linear, inputs), rtol=0, atol=0)


def test_double_backward(device):
    a, _, *rest = make((1, 2, 2, 3, 2, 2, 2), torch.float64, device)
    assert torch.autograd.gradgradcheck(lambda a, *rest: outer_linear(a, a, *rest), (a, *rest))


def test_vmap(device):
    a, b, weight, *_ = (x.detach() for x in make(DEEP, torch.float32, device))
    mapped = torch.vmap(outer_linear, (0, 0, None))(a, b, weight)
    torch.testing.assert_close(mapped, outer_linear(a, b, weight), rtol=1e-4, atol=1e-4)


def test_forward_mode_is_refused(device):
    a, b, weight, *_ = (x.detach() for x in make(DEEP, torch.float32, device))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        outer_linear(forward_ad.make_dual(a, a), b, weight)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": [1.0]}, TypeError, "a must be a tensor"),
        ({"a": torch.ones(3, 4, 2, dtype=torch.int64)}, TypeError, "not torch.int64"),
        ({"weight": torch.ones(5, 4).half()}, TypeError, "weight is torch.float16"),
        ({"b": torch.ones(3, 4, 2, device="meta")}, ValueError, "b is on meta"),
        ({"b": torch.ones(3, 5, 2)}, ValueError, "the same M"),
        ({"a": torch.ones(2, 3, 4, 2), "b": torch.ones(3, 3, 4, 2)}, ValueError, "do not broadcast"),
        ({"weight": torch.ones(4, 5)}, ValueError, "weight must be"),
        ({"bias": torch.ones(4)}, ValueError, "bias must be"),
        ({"divisor": torch.ones(3, 3, 1)}, ValueError, "does not broadcast"),
        ({"kernels": "cuda"}, ValueError, "kernels must be"),
        ({"memory_budget": "1MiB"}, TypeError, "whole number of bytes"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"a": torch.ones(3, 4, 2), "b": torch.ones(3, 4, 2), "weight": torch.ones(5, 4)}
    with pytest.raises(error, match=message):
        outer_linear(**arguments | change)


def test_triton_refuses_fp64(device):
    with pytest.raises(RuntimeError, match="no kernel for torch.float64"):
        outer_linear(*make(DEEP, torch.float64, device), kernels="triton")

"""What autograd allows after eager code, it allows after new code."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from tests.passes.bands import windows
from tests.passes.harness import Rewritten, assert_close

N = 24


def near():
    return (torch.arange(N)[:, None] - torch.arange(N)).abs() < 3


def outer_linear(a, b, weight):
    return F.linear(torch.einsum("imc,jme->ijce", a, b).flatten(-2), weight)


def real():
    return torch.arange(N) < 20


# The first input trains. Eager saves a function of the second, and not the tensor itself.
REFILLED = {
    "padding": (lambda q, keep: F.scaled_dot_product_attention(q, q, q, near() & keep), [1, 2, N, 4], real()),
    "padding by lengths": (
        lambda q, length: (
            (q @ q.mT).masked_fill(~(near() & (torch.arange(N) < length)), -1e31).softmax(-1) @ q
        ),
        [N, 4],
        torch.tensor([20]),
    ),
    "padding of an explicit softmax": (
        lambda q, keep: (q @ q.mT).tanh().masked_fill(~(near() & keep), -1e31).softmax(-1) @ q,
        [N, 4],
        real(),
    ),
    "bias": (
        lambda q, bias: (q @ q.mT + bias).masked_fill(~near(), -torch.inf).softmax(-1) @ q,
        [N, 4],
        torch.randn(N),
    ),
    "lengths": (
        lambda x, n: x * torch.arange(3.0).repeat_interleave(n, output_size=9)[:, None],
        [9, 4],
        torch.tensor([2, 0, 7]),
    ),
    "weights": (
        lambda x, w: x * w.repeat_interleave(torch.tensor([2, 0, 7]), output_size=9)[:, None],
        [9, 4],
        torch.randn(3),
    ),
    "keys": (lambda x, y: torch.einsum("id,idw->iw", x, windows(y)), [N, 4], torch.randn(N, 4)),
    "factors": (lambda v, k: (k @ k.T) @ v, [N, 3], torch.randn(N, 3)),
    "outer operands": (lambda w, a: outer_linear(a, a, w), [2, 16], torch.randn(5, 3, 4)),
    "indices": (
        lambda q, at: torch.einsum("id,ijd->ij", q, torch.eye(8)[:4][at]),
        [N, 8],
        torch.randint(4, (N, N)),
    ),
}


def gradient_after_a_refill(function, shape, buffer):
    x, buffer = (
        torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True),
        buffer.clone(),
    )
    loss = function(x, buffer).square().sum()
    buffer.zero_()
    return torch.autograd.grad(loss, x)[0]


@pytest.mark.parametrize("name", REFILLED)
def test_a_buffer_may_be_refilled_before_the_backward(name):
    function, *inputs = REFILLED[name]
    rewritten = Rewritten(function, lower="eager")
    assert_close(gradient_after_a_refill(rewritten, *inputs), gradient_after_a_refill(function, *inputs))
    assert rewritten.kinds


@pytest.mark.parametrize(
    "name", ["padding", "padding by lengths", "padding of an explicit softmax", "bias", "lengths", "keys"]
)
@pytest.mark.slow
def test_under_inductor_too(name):
    function, *inputs = REFILLED[name]
    fast = fxfuse.optimize(function, force=True)
    assert_close(gradient_after_a_refill(fast, *inputs), gradient_after_a_refill(function, *inputs))


def test_a_returned_value_may_be_written_before_the_backward():
    def function(v, k):
        k = k * 2
        return (k @ k.T) @ v, k

    v, rewritten = torch.randn(N, 3, requires_grad=True), Rewritten(function, lower="eager")
    result, k = rewritten(v, torch.randn(N, 3))
    want = (k @ k.T).sum(1, keepdim=True).expand(N, 3)
    k.zero_()
    assert_close(torch.autograd.grad(result.sum(), v)[0], want)
    assert rewritten.kinds == ["contraction"]


@pytest.mark.parametrize("lower", ["eager", "inductor"])
@pytest.mark.parametrize("trains", [False, True])
def test_nothing_is_copied_that_eager_saves_or_that_no_backward_needs(trains, lower):
    rewritten = Rewritten(lambda q, k, v, bias: torch.addmm(bias, q @ k.T, v), lower=lower)
    rewritten(*(torch.randn(N, 3, requires_grad=trains) for _ in range(4)))
    code = rewritten.graphs[0].code
    assert rewritten.kinds == ["contraction"] and "clone" not in code and "snapshot" not in code


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize(
    "function, shapes",
    [
        (outer_linear, [(5, 3, 4), (6, 3, 4), (7, 16)]),
        (lambda q, k, v: (q @ k.mT) @ v, [(N, 7)] * 3),
        (lambda q, k, v: (q @ k.mT).masked_fill(~near(), -torch.inf).softmax(-1) @ v, [(N, 7)] * 3),
    ],
)
def test_a_result_made_under_no_grad_may_be_scaled_by_a_trained_weight(function, shapes, is_inside):
    def frozen(gain, *inputs):
        with torch.no_grad():
            result = function(*inputs)
        return result.mul_(gain) if is_inside else result

    def gradient(model):
        result = model(gain, *inputs)
        return torch.autograd.grad((result if is_inside else result.mul_(gain)).sum(), gain)[0]

    gain, inputs = torch.randn(7, requires_grad=True), [torch.randn(shape) for shape in shapes]
    rewritten = Rewritten(frozen, lower="eager")
    assert_close(gradient(rewritten), gradient(frozen))
    assert rewritten.kinds

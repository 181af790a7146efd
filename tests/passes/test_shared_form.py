"""What all rules have in common: who counts as a reader, and where a walk stops."""

import pytest
import torch
import torch.nn.functional as F

from tests.passes.bands import clamped, windows
from tests.passes.harness import rewritten_like_eager

N = 12


def near(x):
    return (torch.arange(len(x))[:, None] - torch.arange(len(x))).abs() <= 2


def outer(a, b, c):
    product = torch.einsum("ic,je->ijce", a, b)
    return product, lambda: F.linear(product.flatten(2), c.flatten()[:32].view(2, 16))


def repeated(a, b, c):
    weights = b[0, :3].repeat_interleave(torch.tensor([5, 3, 4]), output_size=N)
    return weights, lambda: a * weights[:, None]


def scored(finish):
    return lambda a, b, c: (scores := a @ b.T, lambda: finish(scores, a, c))


# Each gives a large temporary, and the code that makes a result of it.
TEMPORARIES = {
    "outer_linear": outer,
    "segment": repeated,
    "band": scored(lambda s, a, c: s.gather(1, clamped(a))),
    "window_attention": scored(lambda s, a, c: s.masked_fill(~near(a), -torch.inf).softmax(-1) @ c),
}


@pytest.mark.parametrize("kind", TEMPORARIES)
@pytest.mark.parametrize("is_used", [False, True])
def test_a_reader_counts_only_if_its_result_is_used(kind, is_used):
    def function(*inputs):
        temporary, finish = TEMPORARIES[kind](*inputs)
        result, largest = finish(), temporary.amax()
        return (result, largest) if is_used else result

    kinds = rewritten_like_eager(function, *torch.randn(3, N, 4, dtype=torch.float64)).kinds
    # A contraction may make its part of a shared product again.
    assert [each for each in kinds if each != "contraction"] == ([] if is_used else [kind])


def test_new_code_counts_as_a_reader():
    """The product is rewritten first. It still reads the scores, so the band must not skip them."""

    def function(a, b, c):
        scores = (a @ b.T).tanh()
        return scores.gather(1, clamped(a)), scores @ b @ c[0]

    assert rewritten_like_eager(function, *torch.randn(3, N, 4, dtype=torch.float64)).kinds == ["contraction"]


@pytest.mark.parametrize("name", ["sum", "amax", "prod", "logsumexp", "std", "cumsum", "softmax"])
def test_only_a_sum_makes_a_product(name):
    def function(x, y):
        return getattr(x[..., None] * windows(y), name)(-2)

    kinds = rewritten_like_eager(function, *torch.randn(2, N, 4, dtype=torch.float64)).kinds
    assert kinds == ["band"] * (name == "sum")


@pytest.mark.parametrize("step", [torch.Tensor.tanh_, F.logsigmoid, lambda x: F.leaky_relu(x, 0.3, True)])
def test_any_pointwise_step_moves_onto_the_band(step):
    def function(x, y):
        return step(x @ y.T).gather(1, clamped(x))

    rewritten = rewritten_like_eager(function, *torch.randn(2, N, 4, dtype=torch.float64))
    assert rewritten.kinds == ["band"] and rewritten.largest_tensor() < N * N


def test_the_size_of_a_complex_product_keeps_its_imaginary_part():
    def function(x, y):
        return (x @ y.T).abs().gather(1, clamped(x))

    assert not rewritten_like_eager(function, *torch.randn(2, N, 4, dtype=torch.complex128)).kinds


def rooted_in_place(scores):
    scores[:, 1:].abs_().sqrt_()
    return scores


def rooted_and_assigned(scores):
    scores[1:] = (scores[1:] + 1e-3).sqrt()
    return scores


@pytest.mark.parametrize(
    "change",
    [
        rooted_in_place,
        rooted_and_assigned,
        lambda x: F.pad(x[1:].log(), (0, 0, 1, 0)),
        lambda x: x.polygamma_(1),
    ],
)
def test_a_function_of_a_slice_sends_no_nan_back_from_beside_it(change):
    def function(q, k, v):
        return change(q @ k.T).tril(1).triu(-2) @ v

    q, k, v = torch.rand(3, N, 4, dtype=torch.float64)
    q[0] *= -1
    k[0] *= change is not rooted_in_place
    assert rewritten_like_eager(function, q, k, v).kinds == ["band"]


def test_a_band_is_gathered_where_a_write_keeps_the_product():
    def function(q, k, v):
        scores = q @ k.T
        scores[2:].lerp_(scores[:1].clone(), 0.3)
        return scores.tril(1).triu(-2) @ v

    rewritten = rewritten_like_eager(function, *torch.randn(3, N, 4, dtype=torch.float64), gradients=False)
    assert [x.summary for x in rewritten.findings.rewrites] == ["4 diagonals as band_apply"]


def test_a_result_is_rounded_before_it_goes_into_a_wider_out():
    def function(q, k, v):
        scores = q @ k.T
        return torch.add(scores.float(), 1e8, out=torch.empty_like(scores)).tril(1).triu(-2) @ v

    inputs = torch.randn(3, N, 4, dtype=torch.float64)
    assert rewritten_like_eager(function, *inputs, gradients=False).kinds == ["band"]

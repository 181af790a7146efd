"""Weights that are repeated to one for each row."""

import pytest
import torch

import fxfuse
from tests.passes.harness import Rewritten, assert_like_eager, rewritten_like_eager

LENGTHS = torch.tensor([0, 3, 0, 5, 4, 0])
N, S = 12, 6


def inputs(*weights_shape):
    return torch.randn(N, 4), torch.rand(S, *weights_shape) + 1, LENGTHS


def repeats_nothing(rewritten):
    return all("repeat_interleave" not in graph.code for graph in rewritten.graphs)


SPELLINGS = {
    "method": lambda x, w, n: x * w.repeat_interleave(n).unsqueeze(-1),
    "weights first": lambda x, w, n: torch.repeat_interleave(w, n, output_size=N).view(-1, 1) * x,
    "divide": lambda x, w, n: x.div(w[:, None].repeat_interleave(n, dim=0)),
    "expanded": lambda x, w, n: x * w.repeat_interleave(n)[:, None].expand_as(x).contiguous(),
    "last axis": lambda x, w, n: x.T * w.repeat_interleave(n),
    "flat": lambda x, w, n: x * w.repeat_interleave(n * 4).view(N, 4),
    "rows in two dims": lambda x, w, n: x.view(3, 4, 4) * w.repeat_interleave(n).view(3, 4, 1),
    "flattened weights": lambda x, w, n: x * w.view(2, 3).repeat_interleave(n)[:, None],
    "one length for all": lambda x, w, n: x * w.repeat_interleave(n[1:2] - 1)[:, None],
    "ids": lambda x, w, n: x * w[torch.repeat_interleave(n), None],
    "ids from arange": lambda x, w, n: x * w.index_select(0, torch.arange(S).repeat_interleave(n))[:, None],
    "ids of a table": lambda x, w, n: x * w[(n * 4 - 15).repeat_interleave(n)][:, None],
    "gather": lambda x, w, n: x * w.gather(0, torch.repeat_interleave(n.int()).long())[:, None],
    "mean": lambda x, w, n: x / n.repeat_interleave(n)[:, None],
    "function of the weights": lambda x, w, n: x * (1 / (w * n).repeat_interleave(n).sqrt())[:, None],
    "cast": lambda x, w, n: x * w.double().repeat_interleave(n).to(x.dtype)[:, None],
    "in place": lambda x, w, n: x.exp().add(1).mul_(w.repeat_interleave(n)[:, None]),
    "cat": lambda x, w, n: x * torch.cat([w[i].expand(k) for i, k in enumerate([3, 1, 8])])[:, None],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    def function(x, w, n):
        return SPELLINGS[spelling](x, w.abs(), n)

    rewritten = rewritten_like_eager(function, *inputs())
    assert rewritten.kinds == ["segment"] and repeats_nothing(rewritten)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, n: x * w.repeat_interleave(n, 0),
        lambda x, w, n: x[:, :1] * torch.nn.functional.embedding(torch.repeat_interleave(n), w),
        lambda x, w, n: x * w[:, :2].repeat_interleave(n, 0).repeat_interleave(2, 1),
    ],
)
def test_a_row_of_weights(function):
    assert rewritten_like_eager(function, *inputs(4)).kinds == ["segment"]


def test_an_input_is_scaled_in_place():
    def function(x, w, n):
        x /= w.repeat_interleave(n)[:, None]
        return x

    rewritten = rewritten_like_eager(function, *inputs(), gradients=False)
    assert "segment_mul_" in rewritten.graphs[0].code and repeats_nothing(rewritten)


def test_two_tensors_share_the_repeated_weights():
    def function(x, w, n):
        scale = w.repeat_interleave(n)[:, None]
        return x * scale, x.sin() / scale

    rewritten = rewritten_like_eager(function, *inputs())
    assert rewritten.kinds == ["segment"] * 2 and repeats_nothing(rewritten)


def test_operands_are_read_as_they_were():
    def function(x, w, n):
        scale = w.repeat_interleave(n)[:, None]
        w.neg_(), n.zero_()
        return x * scale

    assert rewritten_like_eager(function, *inputs(), gradients=False).kinds == ["segment"]


def test_an_fp16_cast_does_not_overflow_the_gradient_of_the_weights():
    def function(x, w, n):
        return x * w.repeat_interleave(n).half()

    weights, rewritten = torch.tensor([1.0001], requires_grad=True), Rewritten(function)
    out = rewritten(torch.full((100,), 1000.0).half(), weights, torch.tensor([100]))
    out.float().sum().backward()
    assert rewritten.kinds == ["segment"] and out.eq(1000).all() and weights.grad == 1e5


def test_repeated_weights_with_another_reader_stay():
    def function(x, w, n):
        scale = w.repeat_interleave(n)
        return x * scale[:, None], scale.sum()

    rewritten = rewritten_like_eager(function, *inputs())
    assert not rewritten.kinds and "also read by sum" in rewritten.reasons("segment")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, n: w.repeat_interleave(n)[:, None] / x,
        lambda x, w, n: x.div(w.repeat_interleave(n)[:, None], rounding_mode="floor").detach(),
        lambda x, w, n: x * w.repeat_interleave(n).flip(0)[:, None],
        lambda x, w, n: x[:5] * w.repeat_interleave(n, output_size=N)[:5, None],
        lambda x, w, n: x * w.repeat_interleave(n).cumsum(0)[:, None],
        lambda x, w, n: x * w.repeat_interleave(n).add_(1)[:, None],
        lambda x, w, n: x * w.repeat_interleave(n).detach()[:, None],
    ],
)
def test_other_uses_of_repeated_weights_stay(function):
    assert not rewritten_like_eager(function, *inputs()).kinds


def test_new_lengths_share_a_graph():
    rewritten = Rewritten(SPELLINGS["ids from arange"], dynamic=True)
    for longest in (5, 9, 30):
        lengths = torch.randint(longest, (S,)) + 1
        packed = torch.randn(int(lengths.sum()), 4)
        assert_like_eager(SPELLINGS["ids from arange"], rewritten, packed, torch.randn(S), lengths)
    assert rewritten.kinds == ["segment"]


def test_a_packed_size_that_holds_a_division_does_not_break_the_graph():
    def function(x, w, n):
        return w.repeat_interleave(n)[:, None] * x[::2]

    rewritten = rewritten_like_eager(function, torch.randn(2 * N, 4), *inputs()[1:], dynamic=True)
    assert rewritten.kinds == ["segment"] and len(rewritten.graphs) == 1


def test_lengths_that_do_not_fit_still_raise():
    fast = fxfuse.optimize(SPELLINGS["method"], force=True, lower="eager")
    with pytest.raises(RuntimeError, match="lengths sum to 18"):
        fast(*inputs()[:2], LENGTHS + 1)


@pytest.mark.parametrize(
    ("shape", "before", "after", "fires"),
    [
        ((2**24,), torch.positive, torch.positive, True),
        ((2**14, 1024), torch.positive, torch.positive, True),  # its result gets huge pages
        ((2**10, 1024), torch.positive, torch.positive, False),
        ((2**14, 1024), torch.exp, torch.positive, False),  # Inductor fuses these
        ((2**14, 1024), torch.positive, torch.relu, False),
    ],
)
def test_it_is_applied_only_where_it_beats_inductor(shape, before, after, fires):
    def function(x, w, n):
        return after(before(x) * w.repeat_interleave(n).view(-1, *[1] * (x.ndim - 1)))

    report = fxfuse.explain(
        function, (torch.empty(shape, device="meta"), torch.ones(64), torch.ones(64).long())
    )
    assert (len(report.rewrites), len(report.declined)) == (fires, not fires)


@pytest.mark.parametrize(
    "equation, shape, fires",
    [
        ("nd,n->nd", (), True),
        ("nd,n->dn", (), True),
        ("nd,ne->nde", (2,), True),
        ("nd,nd->nd", (4,), True),
        ("nd,nd->n", (4,), False),
        ("nd,n->d", (), False),
    ],
)
def test_an_einsum_that_only_scales(equation, shape, fires):
    def function(x, w, lengths):
        return torch.einsum(equation, x, w.repeat_interleave(lengths, 0, output_size=len(x)))

    rewritten = rewritten_like_eager(
        function, torch.randn(9, 4), torch.randn(3, *shape), torch.tensor([2, 0, 7])
    )
    assert ("segment" in rewritten.kinds) == fires


@pytest.mark.parametrize(
    "function",
    [
        *(SPELLINGS[name] for name in ("method", "divide", "expanded", "ids", "mean", "in place")),
        lambda x, w, n: x * w.repeat_interleave(n)[:, None].exp() + w.repeat_interleave(repeats=n)[:, None],
        lambda x, w, n: torch.einsum("nd,n->nd", x, w.repeat_interleave(n)),
    ],
)
def test_one_repeated_row_broadcasts(function):
    for disable in ("", "segment"):
        rewritten = Rewritten(function, disable=disable)
        for lengths in (LENGTHS, torch.eye(S).long()[2]):
            assert_like_eager(function, rewritten, *inputs()[:2], lengths)
        assert ("segment" in rewritten.kinds) == (not disable) and len(rewritten.graphs) == 1


@pytest.mark.parametrize("other_use", [torch.sum, torch.ones_like, lambda rows: rows[-2:], torch.positive])
def test_one_repeated_row_is_not_stretched_where_that_would_show(other_use):
    def function(x, w, n):
        rows = w.repeat_interleave(n)
        return x * rows[:, None], other_use(rows)

    with pytest.raises(RuntimeError, match="assertion failed|lengths sum to 1,"):
        Rewritten(function)(*inputs()[:2], torch.eye(S).long()[2])


@pytest.mark.parametrize("name", ["spherical_bessel_j0", "airy_ai"])
def test_a_function_of_the_weights_whose_argument_is_not_named_self(name):
    def function(x, w, n):
        return x * getattr(torch.special, name)(w.repeat_interleave(n))[:, None]

    assert rewritten_like_eager(function, *inputs(), gradients=False).kinds == ["segment"]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_symbolic_number_of_rows_may_meet_another_length(is_given):
    def function(x, w, n, y):
        return x * w.repeat_interleave(n, output_size=len(x) if is_given else None)[:, None] / y

    rewritten = Rewritten(function)
    for lengths in (LENGTHS, LENGTHS + 1):
        x, y = torch.rand(2, int(lengths.sum()), 4) + 1
        assert_like_eager(function, rewritten, x, torch.randn(S), lengths, y)
    assert rewritten.kinds == ["segment"] * 2

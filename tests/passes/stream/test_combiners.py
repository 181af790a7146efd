"""Reductions along the axis that is cut."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import rewritten_as_accurately, rewritten_like_eager
from tests.passes.stream.helpers import ALONE, D, M, N, combiners, points, programs_of, streamed

REDUCTIONS = {
    "sum": ("sum", lambda s: s.sum(0)),
    "mean": ("sum", lambda s: s.mean(0, keepdim=True)),
    "matmul": ("sum", lambda s: s.T @ s[:, :2]),
    "amax": ("amax", lambda s: s.amax(0)),
    "amin_of_all": ("amax", lambda s: s.amin()),
    "max_of_all": ("amax", lambda s: s.max()),
    "max": ("max", lambda s: tuple(s.max(0))),
    "min": ("max", lambda s: tuple(s.min(0, keepdim=True))),
    "argmax": ("max", lambda s: s.argmax(0)),
    "logsumexp": ("logsumexp", lambda s: s.logsumexp(0)),
    "gather": ("sum", lambda s: s.gather(0, torch.arange(2 * M).view(2, M) % N)),
    "log_probability": ("logsumexp", lambda s: s.log_softmax(0).gather(0, torch.arange(M)[None] % N)),
}


def down_and_across(reduce):
    """The softmax needs whole rows, so the rows are what is cut."""

    def both(x, y):
        s = x @ y.T
        return s.softmax(-1).amax(-1), reduce(s)

    return both


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_across_blocks(name, ties):
    combiner, reduce = REDUCTIONS[name]
    rewritten = streamed(down_and_across(reduce), *(x.sign() if ties else x for x in points()))
    assert len(programs_of(rewritten)) == 1 and combiner in combiners(rewritten)


@pytest.mark.parametrize("largest", [False, True])
@pytest.mark.parametrize("k", [1, 5])
def test_topk_across_blocks(k, largest):
    rewritten = streamed(lambda x, y: tuple((x @ y.T).softmax(-1).topk(k, 0, largest)), *points())
    assert combiners(rewritten) == {"topk"}


@pytest.mark.parametrize("name", ["amax", "max", "min", "argmax", "logsumexp"])
@pytest.mark.parametrize("odd", [-math.inf, math.inf, math.nan])
def test_columns_that_are_not_finite(name, odd):
    mask = torch.zeros(N, M, dtype=torch.bool)
    mask[:, 0] = mask[:15, 1] = mask[12:, 2] = mask[-1, 3] = True
    function = down_and_across(lambda s: REDUCTIONS[name][1](s.masked_fill(mask, odd) - 1000))
    streamed(function, *points(), gradients=False, leaves=N * M)


def test_hidden_blocks_get_no_gradient_from_a_logsumexp():
    hidden = torch.arange(N)[:, None] < 15
    streamed(down_and_across(lambda s: s.masked_fill(hidden, -math.inf).logsumexp(0)), *points())


@pytest.mark.parametrize("across", ["rows", "classes"])
@pytest.mark.parametrize(
    ("reduction", "weighted", "smoothing", "soft"),
    [
        x
        for n, x in enumerate(itertools.product(["mean", "sum", "none"], *[[0, 1]] * 3))
        if n < 8 or n % 3 == 0
    ],
)
def test_cross_entropy(across, reduction, weighted, smoothing, soft):
    rows, classes = (N, M) if across == "rows" else (M, N)
    weight, labels = torch.rand(classes) if weighted else None, torch.randint(classes, (rows,))
    labels[::4] = 3
    options = {"reduction": reduction, "label_smoothing": 0.2 * smoothing} | (
        {} if soft else {"ignore_index": 3}
    )

    def loss(s):
        s = s if across == "rows" else s.T
        return F.cross_entropy(
            s, s.sin().softmax(-1 if across == "rows" else 0) if soft else labels, weight, **options
        )

    rewritten = streamed(down_and_across(loss), *points())
    assert len(programs_of(rewritten)) == 1 and ("logsumexp" in combiners(rewritten)) == (across == "classes")


def test_cross_entropy_with_classes_in_the_middle_and_nll_loss():
    labels = torch.randint(M, (2, N))
    streamed(lambda x, y: F.cross_entropy((x @ y.T).mT, labels), *points(2))
    streamed(lambda x, y: F.nll_loss((x @ y.T).log_softmax(-1), labels[0], y[:, 0].detach().abs()), *points())


@pytest.mark.parametrize("transposed", [False, True])
def test_with_every_label_ignored_the_loss_is_nan_and_the_gradients_are_zero(transposed):
    def loss(s):
        s = s.T if transposed else s
        return F.cross_entropy(s, torch.full((len(s),), -100))

    streamed(down_and_across(loss), *points())
    streamed(lambda x, y: loss(x @ y.T), *points())


def test_a_label_out_of_bounds_raises():
    function = down_and_across(lambda s: F.cross_entropy(s.T, labels))
    labels = torch.randint(N, (M,))
    rewritten = streamed(function, *points())
    labels[5] = N
    with pytest.raises(RuntimeError, match="out of bounds"):
        rewritten(*points())


SCATTERS = {
    "index_add": lambda out, to, rows: out.index_add(0, to, rows, alpha=0.5),
    "index_add_": lambda out, to, rows: torch.zeros_like(out).index_add_(0, to, rows),
    "scatter_add_": lambda out, to, rows: out.clone().scatter_add_(0, to[:, None].expand_as(rows), rows),
    "scatter_reduce": lambda out, to, rows: out.scatter_reduce(0, to[:, None].expand_as(rows), rows, "sum"),
    "index_put_": lambda out, to, rows: torch.zeros_like(out).index_put_((to,), rows, accumulate=True),
    "transposed": lambda out, to, rows: out.T.index_add(1, to, rows.T),
    "scatter_max": lambda out, to, rows: out.scatter_reduce(0, to[:, None].expand_as(rows), rows, "amax"),
}


@pytest.mark.parametrize("name", [name for name in SCATTERS if name != "scatter_max"])
def test_messages_summed_into_nodes(name):
    def layer(nodes, weight, edges):
        pairs = torch.cat([nodes[edges[0] - N], nodes.index_select(0, edges[1])], -1)
        return SCATTERS[name](nodes, edges[1], (pairs @ weight).tanh())

    streamed(layer, torch.randn(N, D), torch.randn(2 * D, D), torch.randint(N, (2, 301)), leaves=2 * 301)


def test_two_axes_are_cut_where_one_row_is_too_large():
    def spread(x, y):
        s = (x @ y.T).tanh()
        return s.logsumexp(-1), s.amax(0), s.sum()

    rewritten = rewritten_like_eager(spread, *points(), **ALONE, force=False, memory_budget=64)
    assert [program.axes for program in programs_of(rewritten)] == [2]


def test_two_factors_of_one_dim_are_cut():
    def loss(x, y, labels):
        return F.cross_entropy((x @ y.T).softmax(-1).flatten(0, 1), labels.flatten(), reduction="none")

    inputs = *points(7), torch.randint(M, (7, N))
    rewritten = rewritten_like_eager(loss, *inputs, **ALONE, force=False, memory_budget=6 * 4 * M)
    assert [program.axes for program in programs_of(rewritten)] == [2]


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("offset", [0, 1000])
def test_a_contrastive_loss_is_as_accurate_as_eagers(offset, autocast):
    def loss(x, y):
        s, pairs = x @ y.T + offset, torch.arange(len(x))
        rows = F.cross_entropy(s, pairs, reduction="none", label_smoothing=0.1)
        return rows, F.cross_entropy(s.T, pairs, reduction="none", label_smoothing=0.1)

    rewritten = rewritten_as_accurately(loss, *torch.randn(2, 301, 8), autocast=autocast, **ALONE)
    assert "logsumexp" in combiners(rewritten)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_shared_gradient_adds_up_in_fp32(dtype):
    inputs = torch.randn(2001, 8).to(dtype), torch.randn(64, 8).to(dtype)
    options = {"force": False, "memory_budget": 4096, **ALONE}
    rewritten = rewritten_as_accurately(lambda x, y: (x @ y.T).tanh().mean(-1), *inputs, **options)
    assert programs_of(rewritten)[0].schedule.steps[0] < 40

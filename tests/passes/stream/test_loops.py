"""A model's own loop of chunks becomes one stream with the same turns."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.passes import pipeline
from tests.passes.harness import Rewritten, assert_close, rewritten_like_eager
from tests.passes.stream.helpers import ALONE, programs_of

ROWS, WIDTH, HIDDEN = 12, 4, 6
STARTS = range(0, ROWS, 4)
UNEVEN = range(0, ROWS, 5)  # turns of 5, 5 and 2


@pytest.fixture(autouse=True)
def loops_alone():
    """When forced, the rule for regions would stream whatever this one leaves."""
    with mock.patch.dict(pipeline.PASSES, stream=pipeline.GraphPass("stream", lambda _: ())):
        yield


def operands():
    return torch.randn(ROWS, WIDTH), torch.randn(WIDTH, HIDDEN)


def turn(x, w):
    """It mixes the rows of a turn, so other blocks than the model's would give another result."""
    return (x @ w).softmax(0).tanh()


def turns_left(rewritten):
    graphs = [x.graph for x in rewritten.graphs[-1].modules() if isinstance(x, torch.fx.GraphModule)]
    return sum("tanh" in str(node.target) for graph in graphs for node in graph.nodes)


def rolled(function, *inputs, left=0, streams=1, **options):
    rewritten = rewritten_like_eager(function, *inputs or operands(), **ALONE | options)
    assert "stream" in rewritten.kinds, rewritten.reasons("stream")
    assert (turns_left(rewritten), len(programs_of(rewritten))) == (left, streams)
    return rewritten


def cases(*functions):
    return pytest.mark.parametrize("function", functions, ids=lambda function: function.__name__)


def slices(x, w):
    return torch.cat([turn(x[i : i + 5], w) for i in UNEVEN])


def narrowed_columns(x, w):
    return torch.cat([turn(x, w.narrow(1, i, 2)) for i in range(0, HIDDEN, 2)], -1)


def split_of_two(x, w):
    return torch.cat([turn(a, w) * b.view(len(b), 1) for a, b in zip(x.split(5), x.sum(1).split(5))])


def unbound(x, w):
    return torch.stack([turn(row, w) for row in x.view(3, 4, WIDTH).unbind(1)], 1)


def indexed(x, w):
    return torch.stack([turn(x[i], w) for i in range(2, 5)], -1)


def appended(x, w):
    out = x.new_empty(0, HIDDEN)
    for rows in x.chunk(3):
        out = torch.cat([out, turn(rows, w)])
    return out


def assigned(x, w):
    out = None
    for i in UNEVEN:
        part = turn(x[i : i + 5, :], w)
        out = part.new_zeros(ROWS + 1, HIDDEN) if out is None else out
        out[i : min(i + 5, ROWS), :] = part
    return out.view(-1)


def added_to_slices(x, w):
    out = x @ w
    for i in STARTS:
        out[i : i + 4] += turn(x[i : i + 4], w)
    return out


def hidden_units(x, w):
    for i in range(0, HIDDEN, 2):
        part = (turn(x, w[:, i : i + 2]) + 1).mul_(2) @ w.T[i : i + 2]
        if i == 0:
            out = part
        else:
            out += part
    return out


def summed_loss(x, w):
    return sum(turn(x[i : i + 5], w).square().sum() for i in UNEVEN) / ROWS


def subtracted(x, w):
    total = w.sum(0)
    for rows in x.split(5):
        total = total - turn(rows, w).amax(0)
    return total


def mean_of_stack(x, w):
    return torch.stack([turn(rows, w).amax(0) for rows in x.split(5)]).mean(0)


def scattered(x, w):
    out, index = x.new_zeros(3, HIDDEN), torch.arange(ROWS) % 3
    for i in UNEVEN:
        out.index_add_(0, index[i : i + 5], turn(x[i : i + 5], w))
    return out


def several_results(x, w):
    nearest, indices, total = [], [], 0
    for i in range(0, HIDDEN, 2):
        scores = turn(x, w[:, i : i + 2])
        best, index = scores.min(1, keepdim=True)
        nearest.append(best)
        indices.append(index + i)
        total = scores.square().sum() + total
    return torch.cat(nearest, 1), torch.cat(indices, 1), total


def running_maximum(x, w):
    best = x.new_zeros(HIDDEN)
    for rows in x.split(4):
        best = torch.maximum(best, turn(rows, w).amax(0))
    return best


def causal_masks(x, w):
    parts = []
    for i in UNEVEN:
        stop = min(i + 5, ROWS)
        visible = (torch.arange(i, stop)[:, None] >= torch.arange(HIDDEN)) ^ (torch.arange(HIDDEN) < stop - 7)
        parts.append(turn(x[i:stop], w) * visible + torch.ones(stop - i, HIDDEN).tril(i - 4))
    return torch.cat(parts)


def checkpointed(x, w):
    return torch.cat([checkpoint(turn, rows, w, use_reentrant=False) for rows in x.split(5)])


def checkpointed_with_slices_inside(x, w):
    def losses(i):
        scores = turn(x[i : i + 4], w)
        return F.cross_entropy(scores, labels[i : i + 4], reduction="sum"), scores.argmax(1)

    labels = torch.arange(ROWS) % HIDDEN
    pairs = [checkpoint(losses, i, use_reentrant=False) for i in STARTS]
    return sum(loss for loss, _ in pairs), torch.cat([guess for _, guess in pairs])


def nested_joins(x, w):
    return torch.cat([torch.cat([turn(a, b) for b in w.split(2, 1)], 1) for a in x.split(4)])


def nested_with_one_total(x, w):
    total = 0
    for rows in x.split(4):
        for columns in w.split(2, 1):
            total = total + turn(rows, columns).square().sum()
    return total


def nested_within_checkpoints(x, w):
    def inner(rows):
        return sum(turn(rows, columns) for columns in w.split(2, 1))

    return torch.cat([checkpoint(inner, rows, use_reentrant=False) for rows in x.split(4)])


def nested_writes(x, w):
    out = x.new_empty(ROWS, HIDDEN)
    for i in STARTS:
        for j in range(0, HIDDEN, 2):
            out[i : i + 4, j : j + 2] = turn(x[i : i + 4], w[:, j : j + 2])
    return out


@cases(
    slices, narrowed_columns, split_of_two, unbound, indexed, appended, assigned, added_to_slices,
    hidden_units, summed_loss, subtracted, mean_of_stack, scattered, several_results, running_maximum,
    causal_masks, checkpointed, checkpointed_with_slices_inside, nested_joins, nested_with_one_total,
    nested_within_checkpoints, nested_writes,
)  # fmt: skip
def test_a_loop_becomes_one_stream(function):
    rolled(function)


def odd_first_turn(x, w):
    return torch.cat([turn(x[i : i + 3], w) * (2 if i else 3) for i in range(0, ROWS, 3)])


def longer_last_turn(x, w):
    return torch.cat([turn(rows, w) for rows in x.split([3, 3, 6])])


def mean_by_a_number(x, w):
    return sum(turn(rows, w).square().sum() / (len(rows) + 1.0) for rows in x.split(5))


@cases(odd_first_turn, longer_last_turn, mean_by_a_number)
def test_a_turn_that_differs_stays(function):
    rolled(function, left=1)


def scaled_by_turn(x, w):
    return torch.cat([turn(x[i : i + 4], w) * float(i) for i in STARTS])


def overlapping(x, w):
    return torch.cat([turn(x[i : i + 4], w) for i in range(0, 9, 3)])


def with_gaps(x, w):
    return torch.cat([turn(x[i : i + 3], w) for i in STARTS])


def in_reverse(x, w):
    return torch.cat([turn(x[i : i + 4], w) for i in reversed(STARTS)])


def recurrent(x, w):
    state, parts = w[0], []
    for rows in x.split(4):
        state = turn(rows, w + state).amax(0)
        parts.append(state)
    return torch.stack(parts)


def reads_its_total(x, w):
    out = x.new_zeros(ROWS, HIDDEN)
    for i in STARTS:
        out[i : i + 4] = turn(x[i : i + 4], w) + out.sum()
    return out


def writes_what_it_shares(x, w):
    parts, scale = [], torch.ones(())
    for rows in x.split(4):
        parts.append(turn(rows, w) + scale)
        scale += 1
    return torch.cat(parts)


def written_out_of_order(x, w):
    out = x.new_zeros(ROWS, HIDDEN)
    for i in STARTS:
        out[8 - i : 12 - i] = turn(x[i : i + 4], w)
    return out


def returns_its_totals(x, w):
    totals = [w.sum(0)]
    for rows in x.split(4):
        totals.append(totals[-1] + turn(rows, w).amax(0))
    return totals


@cases(
    scaled_by_turn, overlapping, with_gaps, in_reverse, recurrent, reads_its_total, writes_what_it_shares,
    written_out_of_order,
)  # fmt: skip
def test_near_misses_stay(function):
    assert not rewritten_like_eager(function, *operands(), **ALONE).kinds


def test_random_draws_keep_eagers_numbers():
    def dropped(x, w):
        return torch.cat([F.dropout(turn(rows, w), 0.5) for rows in x.split(4)])

    rewritten = rewritten_like_eager(dropped, *operands(), lower="eager", memory_budget=64, **ALONE)
    assert not rewritten.kinds and "draws random numbers" in rewritten.reasons("stream")


def test_under_inductor_each_turn_has_its_own_dropout_mask():
    def dropped(x):
        return torch.cat([F.dropout(rows.exp(), 0.25) for rows in x.split(40)])

    x, rewritten = torch.zeros(120, 50, requires_grad=True), Rewritten(dropped, **ALONE)
    y = rewritten(x)
    first, second, _ = (y != 0).split(40)
    assert rewritten.kinds == ["stream"] and not torch.equal(y, rewritten(x))
    assert abs((y == 0).float().mean() - 0.25) < 0.03
    assert abs((first == second).float().mean() - (0.25**2 + 0.75**2)) < 0.05
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_value_that_leaves_a_turn_keeps_the_loop():
    def with_scores(x, w):
        scores = [rows @ w for rows in x.split(4)]
        return torch.cat([each.tanh() for each in scores]), scores[1]

    rewritten = rewritten_like_eager(with_scores, *operands(), **ALONE)
    assert not rewritten.kinds and "the caller also reads" in rewritten.reasons("stream")


def test_a_second_derivative_keeps_the_turns():
    def curvature(function):
        leaves = [x.clone().requires_grad_() for x in inputs]
        gradients = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)

    inputs, rewritten = operands(), Rewritten(slices, **ALONE)
    for got, want in zip(curvature(rewritten), curvature(slices)):
        assert_close(got, want)
    assert rewritten.kinds == ["stream"]


def by_columns(x, w):
    return torch.cat([turn(x, columns).flatten() for columns in w.split(4, 1)])


def by_quarters(x, w):
    return torch.cat([turn(rows, w) for rows in x.chunk(4)])


@cases(by_columns, by_quarters)
def test_one_graph_serves_other_sizes(function):
    x, w = operands()
    torch._dynamo.mark_dynamic(x, 0)
    rewritten = Rewritten(function, **ALONE)
    for rows in (x, torch.randn(23, WIDTH)):
        assert_close(rewritten(rows, w), function(rows, w))
    assert rewritten.kinds == ["stream"] and len(rewritten.graphs) == 1


@pytest.mark.parametrize(("rows", "kinds"), [(64, []), (2**13, ["stream"])])
def test_only_a_loop_that_makes_much_is_rolled(rows, kinds):
    def nearest(x, y):
        return torch.cat([(part @ y.T).amax(1) for part in x.chunk(8)])

    inputs = torch.empty(rows, 8, device="meta"), torch.empty(2**12, 8, device="meta")
    rewrites = fxfuse.explain(nearest, inputs, target="cpu").rewrites
    assert [x.kind for x in rewrites] == kinds
    assert all(8 * x.bytes_after == x.bytes_before == 2**27 for x in rewrites)


@pytest.mark.slow
def test_inductor_compiles_one_turn():
    def loss(x, w):
        return sum(checkpoint(turn, rows, w, use_reentrant=False).square().sum() for rows in x.split(4))

    (rewrite,) = rolled(loss, compiles=True).findings.rewrites
    assert rewrite.notes == ("the gradients are made in the forward",)

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.passes.attention.helpers import ALONE, B, N, attended, counting_scores, gaps, operands, padding
from tests.passes.attention.spellings import CASES, LEAST
from tests.passes.harness import Rewritten, assert_close, rewritten_like_eager, run_once

LONG = 640


def share_computed(function, *inputs):
    """In the forward, which the backward must equal."""
    with counting_scores() as shares:
        attended(function, *inputs, leaves=LONG * LONG - 1)
    assert len(set(shares)) == 1
    return shares[0]


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("sinks", 0.11),
        ("by_exp", 0.16),
        ("packed", 0.3),
        ("given_mask", 0.55),
        ("alibi", 0.55),
        ("by_logsumexp", 0.55),
    ],
)
def test_hidden_tiles_are_skipped(name, most):
    function, extras = CASES[name]
    assert share_computed(function, *operands(LONG, LONG), *extras(LONG, 4)) <= most


def test_global_tokens_do_not_make_a_window_dense():
    def attend(q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible)

    q, k, v = operands(LONG, LONG)
    visible = gaps(q).abs() <= 8
    visible[:, [0, -1]] = visible[[0, -1]] = True
    assert share_computed(attend, q, k, v, visible) <= 0.35


@pytest.mark.parametrize(
    ("fill", "scale", "is_skipped"), [(-1e9, 1, True), (-1e4, 1, True), (-1e4, 60, False), (-20, 1, False)]
)
def test_a_finite_fill_is_skipped_only_where_no_score_can_show_through(fill, scale, is_skipped):
    def attend(q, k, v):
        return (q @ k.mT + (gaps(q).abs() > 8) * fill).softmax(-1) @ v

    q, k, v = operands(LONG, LONG, dtype=torch.float64)
    assert (share_computed(attend, q * scale, k * scale, v) < 0.2) == is_skipped


def test_a_bias_may_outweigh_the_least_number():
    def attend(q, k, v, bias):
        return ((q @ k.mT).masked_fill(gaps(q).abs() > 2, LEAST) + bias).softmax(-1) @ v

    bias = torch.zeros(N)
    bias[-1] = -LEAST
    attended(attend, *operands(), bias)


def test_a_row_of_minus_infinity_gives_nan_as_in_eager():
    def attend(q, k, v, keep):
        return (q @ k.mT).masked_fill((gaps(q).abs() > 2) | ~keep[:, None, None], -math.inf).softmax(-1) @ v

    inputs = *operands(), padding()
    assert attended(attend, *inputs)(*inputs).isnan().any()


def test_a_given_mask_is_read_anew_on_each_call():
    function, extras = CASES["given_mask"]
    inputs = *operands(), *extras(N, 4)
    rewritten = attended(function, *inputs)
    inputs[-1].copy_(inputs[-1].T.clone())
    assert_close(rewritten(*inputs), function(*inputs))


def test_layers_do_not_share_a_pass_over_a_mask_that_is_written_between_them():
    def layers(q, k, v, visible):
        q = F.scaled_dot_product_attention(q, k, v, visible)
        visible[:, -1] = True
        return F.scaled_dot_product_attention(q, k, v, visible)

    q, k, v = operands()
    assert rewritten_like_eager(layers, q, k, v, gaps(q).abs() < 4, **ALONE).kinds == ["attention"] * 2


@pytest.mark.parametrize("trains", [False, True])
def test_layers_share_one_pass_over_a_given_mask(trains):
    def layers(q, k, v, visible):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, visible)
        return q

    q, k, v = operands()
    rewritten = rewritten_like_eager(layers, q, k, v, gaps(q).abs() < 4, gradients=trains, **ALONE)
    code = rewritten.graphs[-1].code
    assert rewritten.kinds == ["attention"] * 3
    assert code.count("fxfuse.tile_bounds") == 1 and code.count("fxfuse.snapshot") <= 1


def layer(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


def window_of(q, keep):
    return torch.where((gaps(q).abs() <= 3) & keep[:, None, None].bool(), 0, LEAST)


def written_in_place(q, keep):
    mask = torch.full((N, N), LEAST)
    mask.masked_fill_(gaps(q) <= 0, 0)
    mask = mask.expand(B, 1, N, N).clone()
    mask.masked_fill_(~keep[:, None, None].bool(), LEAST)
    return mask


def documents_of(q, keep):
    numbers = keep.cumsum(-1) // 9
    return torch.where(numbers[:, None, :, None] == numbers[:, None, None], 0, LEAST)


def checkpointed(*inputs):
    return checkpoint(layer, *inputs, use_reentrant=False)


def nested(*inputs):
    return checkpoint(lambda q, *rest: checkpointed(q.sin(), *rest), *inputs, use_reentrant=False)


def branched(*inputs):
    return torch.cond(inputs[0].sum() > 0, layer, lambda q, *rest: layer(-q, *rest), inputs)


@pytest.mark.parametrize("body", [checkpointed, nested, branched])
@pytest.mark.parametrize(
    ("make", "kind"),
    [(window_of, "window_attention"), (written_in_place, "attention"), (documents_of, "attention")],
)
def test_a_mask_from_outside_a_body_is_not_built(body, make, kind):
    def model(q, k, v, keep):
        mask = make(q, keep)
        return body(body(q, k, v, mask), k, v, mask)

    inputs, trains = [*operands(), padding().long()], body is not branched
    disable = ["contraction", *["window_attention"] * (kind == "attention")]
    rewritten = rewritten_like_eager(model, *inputs, gradients=trains, attention=True, disable=disable)
    assert set(rewritten.kinds) == {kind} and rewritten.largest_tensor() < N * N
    got, want = (run_once(each, inputs, trains, refilled=[3]) for each in (rewritten, model))
    for mine, theirs in zip(got.gradients, want.gradients):
        assert_close(mine, theirs)


def test_a_mask_that_stays_is_still_made_once():
    def model(q, k, v, keep):
        mask = window_of(q, keep)
        return checkpointed(checkpointed(q, k, v, mask), k, v, mask)

    rewritten = rewritten_like_eager(model, *operands(), padding(), attention=True, force=False)
    graphs = [x for x in rewritten.graphs[-1].modules() if isinstance(x, torch.fx.GraphModule)]
    assert not rewritten.kinds and ["where" in x.code for x in graphs] == [True, False, False]
    assert "snapshot" not in graphs[0].code


def test_a_mask_that_is_written_between_two_checkpoints_is_read_as_it_then_is():
    def model(q, k, v, keep):
        mask = window_of(q, keep)
        first = checkpointed(q, k, v, mask)
        mask[..., 0] = 0
        return checkpointed(first, k, v, mask)

    assert rewritten_like_eager(model, *operands(), padding(), gradients=False, **ALONE).kinds


@pytest.mark.parametrize("breaks", [True, False])
def test_a_row_of_a_large_mask_is_copied_only_at_a_graph_break(breaks):
    def model(keep):
        position = torch.arange(len(keep))
        row = torch.where((position[:, None] >= 0) & keep, 0.0, LEAST)[0]
        if breaks:
            torch._dynamo.graph_break()
        return row * 2 if breaks else row

    keep, rewritten = torch.rand(3000) > 0.5, Rewritten(model, **ALONE)
    assert torch.equal(rewritten(keep), model(keep))
    assert rewritten.kinds == ["attention"] * breaks

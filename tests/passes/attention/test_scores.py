import gc
import math

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config as inductor_config

import fxfuse
from tests.passes.attention.helpers import ALONE, B, D, H, N, attended, gaps, operands, padding
from tests.passes.attention.spellings import CASES
from tests.passes.harness import (
    Rewritten,
    assert_like_eager,
    assert_reason,
    rewritten_as_accurately,
    rewritten_like_eager,
)


def called(name, length=N, depth=D):
    function, extras = CASES[name]
    return function, *operands(length, length, depth), *extras(length, depth)


@pytest.mark.parametrize("name", CASES)
def test_no_scores_are_built(name):
    attended(*called(name), lower="eager")


@pytest.mark.parametrize(
    "name", ["plain", "padded", "pair_bias", "buckets", "sinks", "sdpa_with_a_finite_fill"]
)
def test_inference(name):
    with torch.no_grad():
        attended(*called(name), gradients=False)


@pytest.mark.parametrize("name", ["buckets", "conformer", "transformer_xl", "sinks", "packed", "given_mask"])
def test_one_graph_serves_other_lengths(name):
    rewritten = attended(*called(name), dynamic=True, lower="eager")
    function, *inputs = called(name, 61)
    assert_like_eager(function, rewritten, *inputs)
    assert len(rewritten.graphs) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conformer", "sinks", "sdpa_with_a_finite_fill"])
def test_under_inductor(name):
    attended(*called(name), compiles=True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["flat_batch", "conformer", "relative_keys", "by_exp"])
def test_is_as_accurate_as_eager(name, autocast):
    assert rewritten_as_accurately(*called(name), autocast=autocast, lower="eager", **ALONE).kinds


@pytest.mark.parametrize("name", ["sinks", "conformer", "buckets"])
def test_second_derivatives(name):
    function, *inputs = called(name)
    rewritten, found = Rewritten(function, lower="eager", **ALONE), []
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    for each in (function, rewritten):
        first = torch.autograd.grad(each(*inputs).square().sum(), leaves, create_graph=True)
        found.append(torch.autograd.grad(sum(x.square().sum() for x in first), leaves))
    assert rewritten.kinds == ["attention"]
    for want, got in zip(*found):
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4 * want.abs().max())


@pytest.mark.parametrize(("queries", "keys"), [(11, 90), (90, 11)])
def test_fewer_or_more_queries_than_keys(queries, keys):
    def attend(q, k, v, table):
        gap = gaps(q, k) - max(keys - queries, 0)
        return (q @ k.mT + table[gap.clamp(-2, 2)]).masked_fill(gap > 0, -1e9).softmax(-1) @ v

    attended(attend, *operands(queries, keys), torch.randn(5), leaves=B * H * 90 * D)


def test_a_bias_is_not_expanded_over_two_batch_axes():
    def attend(q, k, v, bias, keep):
        return (q @ k.mT + bias[:, None] + 1e9 * (keep[:, :, None, None] - 1)).softmax(-1) @ v

    q, k, v = torch.randn(3, B, 5, H, N, D)
    attended(
        attend,
        q,
        k,
        v,
        torch.randn(B, H, N, N),
        torch.rand(B, 5, N).round().requires_grad_(False),
        leaves=q.numel(),
    )


def test_queries_meet_a_small_table_of_relative_keys_before_it_is_gathered():
    assert attended(*called("relative_keys"), disable="stream", leaves=N * N).kinds == [
        "contraction",
        "attention",
    ]


def test_sinks_that_are_all_hidden_have_finite_gradients():
    def attend(q, k, v, sinks):
        return torch.cat([q @ k.mT, sinks.expand(B, H, N, 2)], -1).softmax(-1)[..., :N] @ v

    attended(attend, *operands(), torch.tensor([[[0, 1]], [[-math.inf, -math.inf]]]))


def test_an_input_that_is_only_compared_gets_no_gradient():
    def attend(q, k, v, rank):
        return (q @ k.mT).masked_fill(rank[:, None] < rank, -math.inf).softmax(-1) @ v

    attended(attend, *operands(), torch.randn(N))


@pytest.mark.slow
def test_in_fp16_a_row_that_an_added_fill_hides_is_rounded_as_in_eager():
    def attend(q, k, v, fill):
        return (q @ k.mT / 2 + fill).softmax(-1) @ v

    fill = ((gaps(torch.empty(N, 1)) > 0) | ~padding()[:, None, None]).half() * -65504
    with torch.no_grad():
        attended(attend, *operands(dtype=torch.float16), fill, compiles=True, gradients=False)


def dropping(q, k, v):
    weights = (q @ k.mT).masked_fill(gaps(q).abs() > 9, -math.inf).softmax(-1)
    return F.dropout(weights, 0.25) @ v, torch.rand(3)


def dropping_in_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, gaps(q).abs() <= 9, dropout_p=0.25), torch.rand(3)


@pytest.mark.parametrize("function", [dropping, dropping_in_sdpa])
class TestDropout:
    def test_keeps_eagers_numbers(self, function):
        attended(function, *operands(), lower="eager", leaves=B * H * N * N)
        with inductor_config.patch(fallback_random=True):
            attended(function, *operands(), leaves=B * H * N * N)

    def test_under_inductor_has_no_mask_and_is_the_same_in_the_backward(self, function):
        q, k, v = torch.zeros(B, H, N, D), torch.zeros(B, H, N, D), torch.eye(N).repeat(B, H, 1, 1)
        rewritten = Rewritten(function, **ALONE)
        torch.manual_seed(0)
        weights, _ = rewritten(q, k, v.requires_grad_())
        assert rewritten.kinds == ["attention"]
        seen = (gaps(q).abs() <= 9).expand_as(weights)
        assert abs((weights[seen] == 0).float().mean() - 0.25) < 0.03 and not weights[~seen].any()
        assert abs(weights.sum(-1).mean() - 1) < 0.04 and not torch.equal(weights[0, 0], weights[0, 1])
        seed = torch.randn_like(weights)
        torch.testing.assert_close(torch.autograd.grad(weights, v, seed)[0], weights.mT @ seed)
        torch.manual_seed(0)
        assert torch.equal(rewritten(q, k, v)[0], weights) and not torch.equal(rewritten(q, k, v)[0], weights)


def returns_weights(q, k, v):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def reads_scores(q, k, v):
    scores = q @ k.mT
    return scores.softmax(-1) @ v, scores.amax()


def splits_weights(q, k, v):
    return (q @ k.mT).softmax(-1)[..., 20:] @ v[..., 20:, :]


def drops_and_reads_twice(q, k, v):
    weights = F.dropout((q @ k.mT).softmax(-1), 0.3)
    return (weights + weights.mT) @ v


NEAR_MISSES = [
    (drops_and_reads_twice, "in two ways"),
    (
        lambda q, k, v: F.scaled_dot_product_attention(q[:1], k[:1], v, gaps(q) <= 0, 0.3),
        "share their dropout",
    ),
    (returns_weights, "also reads the weights"),
    (reads_scores, "amax also reads the scores"),
    (splits_weights, "only a part of its weights"),
    (lambda q, k, v: torch.cdist(q, k).neg().softmax(-1) @ v, "cdist makes its logits"),
    (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), "it has no mask tensor"),
    (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, padding()[:, None, None]),
        "no tensor of queries by keys",
    ),
    (lambda q, k, v: (q @ k.mT).softmax(-2) @ v, None),
    (lambda q, k, v: (e := (q @ k.mT).exp()) / e.sum(-2, keepdim=True) @ v, None),
    (lambda q, k, v: (e := (q @ k.mT).exp()) / e.sum(-1)[..., None, :] @ v, None),
]


@pytest.mark.parametrize(("function", "reason"), NEAR_MISSES)
def test_near_misses_stay_with_their_reason(function, reason):
    rewritten = rewritten_like_eager(function, *operands(), lower="eager", **ALONE)
    assert not rewritten.kinds
    assert_reason(rewritten, "attention", reason)


def explained(name, length, heads=H, **options):
    function, extras = CASES[name]
    inputs = *(torch.empty(B, heads, length, 64, requires_grad=True) for _ in "qkv"), *extras(length, 64)
    return fxfuse.explain(function, inputs, **options)


@pytest.mark.parametrize("name", ["sinks", "buckets", "packed", "conformer", "pair_bias", "global_tokens"])
def test_by_default_long_sequences_are_rewritten_and_short_ones_say_why_not(name):
    long, short = (explained(name, length, target="cpu") for length in (4096, 64))
    assert [x.kind for x in long.rewrites] == ["attention"] and "attention" not in [
        x.kind for x in long.declined
    ]
    assert not short.rewrites and any("force=True" in x.reason for x in short.declined)


def test_a_call_leaves_no_tensor_to_the_garbage_collector():
    def attend(q, k, v, bias):
        return (q @ k.mT + bias).softmax(-1) @ v

    inputs = *torch.randn(3, 2, 40, 4), torch.randn(40, 40)
    rewritten = rewritten_like_eager(attend, *inputs, gradients=False, attention=True)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        rewritten(*inputs)
        gc.collect()
        assert rewritten.kinds == ["attention"] and not any(type(x) is torch.Tensor for x in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()

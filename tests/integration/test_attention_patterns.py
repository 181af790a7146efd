"""Inductor's attention patterns. Its graph passes run, but its graphs are not turned into C++."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx

import fxfuse
from tests.passes.harness import assert_like_eager


@pytest.fixture(autouse=True)
def without_code_generation():
    def run_as_it_is(gm, *_, **__):
        return make_boxed_func(gm.forward)

    whole = compile_fx.compile_fx
    with (
        mock.patch.object(
            compile_fx, "compile_fx", lambda *a, **k: whole(*a, **k | {"inner_compile": run_as_it_is})
        ),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        counters.clear()
        yield


def heads_first(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def plain(q, k, v, mask):
    return (q @ k.mT / 8).softmax(-1) @ v


def masked(q, k, v, mask, divisor=8**0.5):
    """Torch 2.11 has a pattern for this only with SDPA's default scale."""
    return (q @ k.mT / divisor + mask).softmax(3) @ v


def two_batch_axes(q, k, v, mask):
    q, k, v = (x.unflatten(1, (2, 4)).transpose(-2, -3) for x in (q, k, v))
    return (q @ k.permute(0, 1, 2, 4, 3) + mask[..., None, :4]).softmax(-1) @ v


def filled(q, k, v, mask):
    q, k, v = heads_first(q, k, v)
    scores = (q @ k.mT).div(8)
    hidden = (mask.view(2, 8) == 0).view(2, 1, 1, 8).expand_as(scores)
    return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v


SOUND = {
    "plain": plain,
    "scaled": lambda q, k, v, _: (q @ k.transpose(2, 3) * 0.3).softmax(3) @ v,
    "heads_moved": lambda q, k, v, mask: plain(*heads_first(q, k, v), mask),
    "masked": masked,
}
UNSOUND = {
    "softmax_over_queries": lambda q, k, v, _: (q @ k.mT / 8).softmax(-2) @ v,
    "softmax_over_heads": lambda q, k, v, _: (q @ k.mT / 8).softmax(1) @ v,
    "keys_permuted": lambda q, k, v, _: (q @ k.permute(0, 2, 3, 1) / 8).softmax(-1) @ v,
    "queries_permuted": lambda q, k, v, m: plain(q.permute(0, 3, 1, 2), *heads_first(k, v), m),
    "two_batch_axes": two_batch_axes,
    "tensor_as_scale": lambda q, k, v, mask: (q @ k.mT / (mask.abs() + 1) + mask).softmax(-1) @ v,
    "masked_with_another_scale": lambda q, k, v, mask: masked(q, k, v, mask, 8),
    "mask_times_alpha": lambda q, k, v, mask: torch.add(q @ k.mT / 8, mask, alpha=2).softmax(-1) @ v,
    "mask_that_broadcasts_the_scores": lambda q, k, v, mask: masked(q[:1], k[:1], v[:1], mask),
    "filled_by_a_mask_that_is_not_zero_or_one": filled,
    "bmm_over_queries": lambda q, k, v, _: torch.bmm(torch.bmm(q[0], k[0].mT).softmax(1), v[0]),
    "bmm_that_a_rewrite_makes": lambda q, k, v, _: torch.bmm(
        (q[0, :, :, None] * k[0, :, None]).sum(-1).softmax(1), v[0]
    ),
}


def check(function, mask, trains, **options):
    """All sizes are equal, so that no mistake about an axis raises. Says whether it was fused."""
    with torch.set_grad_enabled(trains):

        def with_mask(q, k, v):
            return function(q, k, v, mask)

        fast = fxfuse.optimize(with_mask, **options)
        flat = [
            lambda *x, each=each: each(*x).flatten() for each in (with_mask, fast)
        ]  # C++ restores strides
        assert_like_eager(*flat, *(torch.randn(2, 8, 8, 8) for _ in range(3)), gradients=trains)
    return counters["inductor"]["fuse_attention"] > 0


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", SOUND)
def test_ordinary_attention_is_still_fused(name, trains):
    assert check(SOUND[name], torch.randn(2, 1, 1, 8), trains)


def test_symbolic_sizes_are_still_fused():
    def heads_moved(q, k, v, mask):
        return masked(*heads_first(q, k, v), mask, 8)

    assert check(heads_moved, torch.randn(2, 1, 1, 8), trains=False, dynamic=True)


@pytest.mark.parametrize("name", UNSOUND)
def test_a_look_alike_keeps_its_result(name):
    check(UNSOUND[name], torch.randn(2, 1, 1, 8), trains=False, force="rewrite" in name)


def test_a_look_alike_keeps_its_gradients():
    assert not check(UNSOUND["softmax_over_queries"], None, trains=True)


@pytest.mark.parametrize(("fill", "trains"), [(-1e9, True), (torch.finfo().min, True), (-math.inf, False)])
def test_a_row_with_no_visible_key_is_as_in_eager(fill, trains):
    mask = torch.zeros(2, 1, 1, 8)
    mask[0], mask[1, ..., 5:] = fill, fill
    assert check(masked, mask, trains)


def test_dropout_is_fused_only_with_its_own_scale():
    def attend(q, k, v, drop):
        return drop((q @ k.mT / 8).softmax(-1)) @ v

    def halved(weights):
        return (torch.rand(weights.shape) > 0.25) * weights * 0.5

    inputs = [torch.randn(2, 8, 8, 8, requires_grad=True) for _ in range(3)]
    for drop, fused in ((halved, 0), (lambda x: F.dropout(x, 0.25), 1)):
        fxfuse.optimize(attend)(*inputs, drop)
        assert bool(counters["inductor"]["fuse_attention"]) == fused


def test_other_patterns_and_other_compiles_are_left_alone():
    x = torch.randn(4, 4)
    fxfuse.optimize(lambda x: x.t().t() @ x)(x)
    assert counters["inductor"]["pattern_matcher_count"]
    q = torch.randn(2, 8, 8, 8)
    torch.compile(UNSOUND["softmax_over_queries"])(q, q + 1, q + 2, None)
    assert counters["inductor"]["fuse_attention"] == 1

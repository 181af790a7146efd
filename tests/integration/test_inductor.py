"""Lowering. Generating C++ is slow, so all kinds do that together."""

from unittest import mock

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

import fxfuse
from fxfuse.internals import compiler
from tests.accuracy import assert_as_accurate_as_eager
from tests.integration.compare import assert_all_close, assert_steps_alike, optimized
from tests.integration.models import MODELS, AllKinds, tokens


@pytest.mark.usefixtures("must_fire")
def test_both_passes_trace_ahead_of_time_for_any_length(model, compiles):
    """Inductor's first half: it traces the backward formulas with symbolic sizes."""
    with mock.patch.object(compiler, "compile_with_inductor", lambda gm, inputs, *_: aot_eager(gm, inputs)):
        fast = optimized(model, lower="inductor", dynamic=True)
        for length in (22, 14, 40):
            assert_steps_alike(fast, model, tokens(length))
    assert len(compiles) == 1


@torch.no_grad()
@pytest.mark.slow
def test_all_kinds_run_in_one_graph_that_the_cache_then_serves(compiles):
    model = AllKinds()
    for is_first in (True, False):
        torch.compiler.reset()
        counters.clear()
        fast = optimized(model, lower="inductor", dynamic=True, mode="reduce-overhead")
        for length in (22, 14):
            x = tokens(length)
            assert_all_close([fast(x)], [model(x)])
        # The first time, another test may have left a stream's body in the cache.
        assert bool(counters["aot_autograd"]["autograd_cache_miss"]) == is_first
        assert is_first or counters["aot_autograd"]["autograd_cache_hit"]
    assert [kinds >= set(MODELS) for kinds in compiles] == [True, True]


def test_autocast_does_not_round_the_gradient_of_an_fp32_product():
    def function(x, y):
        return (x[:, None] * y).sum(-1)

    def gradient(model, dtype):
        leaf = x.to(dtype, copy=True).requires_grad_()
        with torch.autocast("cpu"):
            result = model(leaf, y.to(dtype))
        return torch.autograd.grad(result.square().sum(), leaf)[0]

    x, y = torch.randn(2, 64, 32)
    assert fxfuse.explain(function, (x, y), force=True).rewrites
    got, eager = (gradient(each, torch.float32) for each in (fxfuse.optimize(function, force=True), function))
    assert_as_accurate_as_eager(got, eager, gradient(function, torch.float64))

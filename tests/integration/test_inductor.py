"""Lowering. Generating C++ is slow, so all kinds do that together."""

from unittest import mock

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

from fxfuse.internals import compiler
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
def test_all_kinds_run_in_one_graph_that_the_cache_then_serves(compiles):
    model = AllKinds()
    for expected in ("autograd_cache_miss", "autograd_cache_hit"):
        torch.compiler.reset()
        counters.clear()
        fast = optimized(model, lower="inductor", dynamic=True, mode="reduce-overhead")
        for length in (22, 14):
            x = tokens(length)
            assert_all_close([fast(x)], [model(x)])
        assert counters["aot_autograd"][expected] == 1
    assert [kinds >= set(MODELS) for kinds in compiles] == [True, True]

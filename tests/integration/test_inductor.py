"""Lowering. Generating C++ for all six models would take minutes, so only one goes that far."""

from unittest import mock

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager
from torch._dynamo.utils import counters

from fxfuse.internals import compiler
from tests.integration.compare import assert_steps_alike, optimized
from tests.integration.models import WIDTH, tokens


@pytest.mark.usefixtures("must_fire")
def test_both_passes_trace_ahead_of_time_for_any_length(model, compiles):
    """Inductor's first half: it traces the backward formulas with symbolic sizes."""
    with mock.patch.object(compiler, "compile_with_inductor", lambda gm, inputs, *_: aot_eager(gm, inputs)):
        fast = optimized(model, lower="inductor", dynamic=True)
        for length in (22, 14, 40):
            assert_steps_alike(fast, model, tokens(length))
    assert len(compiles) == 1

"""Sizes that change from call to call."""

import pytest
import torch

import fxfuse
from tests.integration.compare import assert_steps_alike, optimized
from tests.integration.models import MODELS, tokens


@pytest.mark.usefixtures("must_fire")
def test_twenty_lengths_take_at_most_three_graphs(model, compiles):
    fast = optimized(model)
    for length in [*range(20, 60, 4), *range(58, 8, -6), 6]:
        assert_steps_alike(fast, model, tokens(length))
    assert len(compiles) <= 3


@pytest.mark.usefixtures("must_fire")
def test_dynamic_takes_one_graph_for_all_batches_and_lengths(model, compiles):
    fast = optimized(model, dynamic=True)
    for length, batch in [(22, 3), (14, 7), (40, 2)]:
        assert_steps_alike(fast, model, tokens(length, batch))
    assert len(compiles) == 1


def test_ten_models_of_one_base_class_are_each_rewritten(compiles):
    kinds = [*MODELS, *MODELS][:10]
    with torch.no_grad():
        for place, kind in enumerate(kinds):
            optimized(MODELS[kind](), dynamic=False)(tokens(8 + 2 * place))
    assert [kind in found for kind, found in zip(kinds, compiles, strict=True)] == [True] * 10


def test_the_report_names_a_loop_that_fixes_the_length():
    model = MODELS["contraction"]()

    def in_chunks(x):
        return torch.cat([model(x[:, start : start + 6]) for start in range(0, x.shape[1], 6)], 1)

    report = fxfuse.explain(in_chunks, (tokens(),), force=True, dynamic=True)
    assert report.rewrites
    assert [fixed.line for fixed in report.fixed_sizes] == [in_chunks.__code__.co_firstlineno + 1]

from unittest import mock

import pytest
import torch

import fxfuse
from fxfuse.passes.tuning import race
from tests.passes.harness import assert_like_eager


def chain(a, b, c, d):
    return a @ b / len(a) @ c @ d


def inputs(rows=96):
    return [torch.randn(shape) for shape in ((rows, 128), (128, 160), (160, 112), (112, 104))]


@pytest.fixture
def timings(monkeypatch):
    """Stands in for the clock: the run at the place `winner` takes least."""
    stored, clock = {}, mock.Mock(winner=0)
    monkeypatch.setattr(race.store, "recall", lambda _, name: stored.get(name))
    monkeypatch.setattr(race.store, "remember", lambda _, name, found: stored.update({name: found}))

    def best_seconds(runs, *_):
        clock.results = [run() for run in runs.values()]
        return {name: 1.0 if name == [*runs][clock.winner] else 2.0 for name in runs}

    clock.side_effect = best_seconds
    monkeypatch.setattr(race, "best_seconds", clock)
    return clock


def explained(function=chain, args=None, **options):
    return fxfuse.explain(function, args or inputs(), **{"mode": "max-autotune", "lower": "eager", **options})


def test_the_fastest_order_is_taken_and_not_timed_again(timings):
    (first,) = explained().rewrites
    assert "timed on this device" in first.notes[0] and len(timings.results) > 2
    for result in timings.results[1:]:
        torch.testing.assert_close(result, timings.results[0], rtol=1e-4, atol=0)
    timings.reset_mock()
    assert explained().rewrites == [first] and not timings.called
    timings.winner = 1
    (second,) = explained(args=inputs(97)).rewrites
    assert second.implementation != first.implementation


def test_the_code_as_written_stays_where_it_wins(timings):
    timings.winner = -1
    report = explained()
    assert not report.rewrites and "as written" in report.declined[0].reason


@pytest.mark.parametrize("options", [{"mode": "default"}, {"target": "cpu"}])
def test_nothing_is_timed_unasked_or_for_another_device(timings, options):
    explained(**options)
    assert not timings.called


def test_a_clear_gain_is_not_timed(timings):
    assert explained(lambda q, k, v: q @ k.T @ v, list(torch.randn(3, 2048, 8))).rewrites
    assert not timings.called


def test_code_that_takes_indices_is_left_to_the_estimate(timings):
    def looked_up(rows, table, weight):
        return table[rows] @ weight

    args = [torch.randint(400, (512,)), torch.randn(400, 256), torch.randn(256, 256)]
    assert explained(looked_up, args).rewrites == explained(looked_up, args, mode="default").rewrites
    assert not timings.called


@pytest.mark.parametrize("lower", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_timed_choice_matches_eager_at_symbolic_sizes(timings, lower, monkeypatch):
    monkeypatch.setattr("fxfuse.passes.rules.contraction.choose._MOST_RIVALS", 1)
    timings.winner = 1
    fast = fxfuse.optimize(
        chain, mode="max-autotune-no-cudagraphs", lower=lower, dynamic=True, max_autotune=False
    )
    assert_like_eager(chain, fast, *inputs())
    assert_like_eager(chain, fast, *inputs(50))
    assert timings.call_count == 1

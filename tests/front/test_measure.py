import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxfuse.device import meters
from fxfuse.device.error import largest_error
from fxfuse.measure.compare import compare
from fxfuse.render.measurements import measurements_text

MIB = 2**20


@pytest.fixture
def measure(device, monkeypatch):
    monkeypatch.setattr(meters, "SHORTEST_SAMPLE_SECONDS", 1e-9)

    def run(contenders, x, **settings):
        found = compare(contenders, (x.to(device),), device=torch.device(device), rounds=1, **settings)
        return {each.name: each for each in found}

    return run


def test_peak_memory_counts_what_is_held_at_once(measure):
    found = measure(
        {"two": lambda x: x.sin().cos().sin(), "one": lambda x: x.sin().cos_().sin_()}, torch.ones(MIB)
    )
    assert (found["two"].peak_bytes, found["one"].peak_bytes) == (8 * MIB, 4 * MIB)


def test_contenders_that_write_to_their_input_start_from_the_same_one(measure):
    found = measure(
        {"first": lambda x: x.mul_(2), "same": lambda x: x.add_(x), "off": lambda x: x * 3}, torch.ones(4)
    )
    assert [each.error for each in found.values()] == [0, 0, 0.5]


@pytest.mark.parametrize(("backward", "error"), [(False, 0), (True, 1)])
def test_a_wrong_gradient_shows_only_with_backward(measure, device, backward, error):
    weight = nn.Parameter(torch.ones(4, device=device))
    contenders = {"right": lambda x: x * weight, "wrong": lambda x: x * weight.detach()}
    assert measure(contenders, torch.ones(4), backward=backward, parameters=[weight])["wrong"].error == error


def test_the_gradients_within_a_reentrant_checkpoint_count_and_are_not_left_behind(measure, device):
    weight = nn.Parameter(torch.ones(4, device=device))
    contenders = {
        "plain": lambda x: x * weight,
        "right": lambda x: checkpoint(lambda y: y * weight, x, use_reentrant=True),
        "wrong": lambda x: checkpoint(lambda y: y * weight.detach(), x, use_reentrant=True),
    }
    found = measure(contenders, torch.ones(4), backward=True, parameters=[weight])
    assert [each.error for each in found.values()] == [0, 0, 1] and weight.grad is None


def test_a_contender_that_does_not_fit_leaves_the_others_measured(measure):
    found = measure({"huge": lambda x: x.new_empty(2**50), "small": torch.sin}, torch.ones(4))
    assert (found["huge"].problem, found["huge"].seconds) == ("out of memory", None)
    assert found["small"].seconds > 0
    assert "out of memory" in measurements_text(list(found.values()), {}).plain


def test_random_results_are_said_to_be_random(measure):
    found = measure({"eager": nn.Dropout()}, torch.ones(64))
    assert "dropout" in measurements_text(list(found.values()), {}).plain


@pytest.mark.parametrize(
    ("got", "error"),
    [
        ([4, -math.inf, math.nan], 0),
        ([5, -math.inf, math.nan], 0.25),
        ([4, 0, math.nan], math.inf),
        ([4, -math.inf, 0], math.inf),
        ([4], math.inf),
    ],
)
def test_the_error_sees_a_misplaced_inf_or_nan(got, error):
    assert largest_error([torch.tensor(got)], [torch.tensor([4, -math.inf, math.nan])]) == error

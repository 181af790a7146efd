import pytest
import torch

import fxfuse
from fxfuse.device.error import largest_error
from fxfuse.measure.step import Step
from tests.accuracy import rms_error
from tests.gpu.cases import needs_gpu
from tests.integration.compare import watching_compiles
from tests.passes.attention.helpers import ALONE, operands
from tests.passes.attention.spellings import CASES

pytestmark = needs_gpu


@pytest.mark.parametrize("lower", ["eager", "inductor"])
@pytest.mark.parametrize("name", CASES)
def test_a_spelling_matches_eager(name, lower, device):
    function, extras = CASES[name]
    with torch.device(device):
        step = Step((*operands(390, 390, 16), *extras(390, 16)), {}, [], backward=True)
    with watching_compiles() as compiles:
        got = step(fxfuse.optimize(function, force=True, lower=lower, disable=ALONE["disable"]))
    assert compiles == [{"attention"}] and largest_error(got, step(function)) < 1e-4


@pytest.mark.parametrize("name", ["buckets", "packed", "sinks"])
def test_at_other_lengths(name, device):
    function, extras = CASES[name]
    ours = fxfuse.optimize(function, force=True, dynamic=True, disable=ALONE["disable"])
    for length in (390, 517):
        with torch.device(device):
            step = Step((*operands(length, length, 16), *extras(length, 16)), {}, [], backward=True)
        assert largest_error(step(ours), step(function)) < 1e-4


@pytest.mark.parametrize("depth", [64, 128])
@pytest.mark.parametrize("name", ["pair_bias", "buckets", "table_by_given_index", "sinks", "conformer"])
def test_autocast_is_as_accurate_as_eagers(name, depth, device):
    """At these sizes FlexAttention takes its largest tiles, which leave little shared memory for a bias."""
    function, extras = CASES[name]
    with torch.device(device):
        q, k, v = operands(512, 512, depth)
        step = Step((q / depth**0.5, k, v, *extras(512, depth)), {}, [], backward=True)
    ours = fxfuse.optimize(function, force=True, disable=ALONE["disable"])
    exact = step(function)
    got, eager = (step(torch.autocast(device, torch.bfloat16)(each)) for each in (ours, function))
    for mine, theirs, want in zip(got, eager, exact, strict=True):
        assert rms_error(mine, want.double()) <= 2 * rms_error(theirs, want.double())

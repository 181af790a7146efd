import pytest
import torch

import fxfuse
from fxfuse.device.error import largest_error
from fxfuse.measure.step import Step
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

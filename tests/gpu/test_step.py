import pytest
import torch
from torch.testing import assert_close

import fxfuse
from fxfuse.device.meters import peak_bytes
from tests.gpu.cases import needs_gpu
from tests.step.helpers import Stack, step


@needs_gpu
@pytest.mark.parametrize("share", [0.75, 0.5])
def test_a_limit_is_met_on_the_card(share, device):
    model, x = Stack(width=256).to(device), torch.randn(2**16, 256, device=device, requires_grad=True)
    expected, limit = step(model, model, x), int(share * fxfuse.explain(model, (x,)).peak_bytes_before)
    fast = fxfuse.optimize(model, memory_limit=limit)
    for want, got in zip(expected[1], step(fast, model, x)[1], strict=True):
        assert_close(got, want, rtol=1e-3, atol=1e-4 * float(want.abs().max()))
    assert peak_bytes(lambda: step(fast, model, x), x.device) <= limit

import dataclasses

import pytest
import torch

import fxfuse
from tests.accuracy import assert_as_accurate_as_eager
from tests.gpu.cases import WORKLOADS, needs_gpu

pytestmark = needs_gpu


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WORKLOADS)
def test_against_fp64(name, dtype, device):
    subject = dataclasses.replace(WORKLOADS[name], dtype=dtype).build(device)

    def result(function, dtype):
        return function(*(x.to(dtype, copy=True) if x.is_floating_point() else x for x in subject.args))

    ours = fxfuse.optimize(subject.model, force=True, lower="eager")
    exact = result(subject.model, torch.float64)
    assert_as_accurate_as_eager(result(ours, dtype), result(subject.model, dtype), exact)

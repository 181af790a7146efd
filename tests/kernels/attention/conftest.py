import pytest
import torch

from tests.kernels.helpers import INTERPRETS


@pytest.fixture(params=["torch", "triton"])
def kernels(request, poisoned_memory):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, kernels):
    if (request.param, kernels) == (torch.bfloat16, "triton") and INTERPRETS:
        pytest.skip("the interpreter has no bf16 arithmetic")
    return request.param

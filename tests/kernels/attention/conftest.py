import pytest
import torch


@pytest.fixture(params=["torch", "triton"])
def kernels(request, poisoned_memory):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request, kernels, device):
    if (request.param, kernels, device) == (torch.bfloat16, "triton", "cpu"):
        pytest.skip("the interpreter has no bf16 arithmetic")
    return request.param

import pytest
import torch

from fxfuse.kernels.outer_linear.op import outer_linear
from tests.kernels.outer_linear.cases import DEEP, make


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": [1.0]}, TypeError, "a must be a tensor"),
        ({"a": torch.ones(3, 4, 2, dtype=torch.int64)}, TypeError, "not torch.int64"),
        ({"weight": torch.ones(5, 4).half()}, TypeError, "weight is torch.float16"),
        ({"b": torch.ones(3, 4, 2, device="meta")}, ValueError, "b is on meta"),
        ({"b": torch.ones(3, 5, 2)}, ValueError, "the same M"),
        ({"a": torch.ones(2, 3, 4, 2), "b": torch.ones(3, 3, 4, 2)}, ValueError, "do not broadcast"),
        ({"weight": torch.ones(4, 5)}, ValueError, "weight must be"),
        ({"bias": torch.ones(4)}, ValueError, "bias must be"),
        ({"divisor": torch.ones(3, 3, 1)}, ValueError, "does not broadcast"),
        ({"kernels": "cuda"}, ValueError, "kernels must be"),
        ({"memory_budget": "1MiB"}, TypeError, "whole number of bytes"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    arguments = {"a": torch.ones(3, 4, 2), "b": torch.ones(3, 4, 2), "weight": torch.ones(5, 4)}
    with pytest.raises(error, match=message):
        outer_linear(**arguments | change)


def test_triton_refuses_fp64(device):
    with pytest.raises(RuntimeError, match="no kernel for torch.float64"):
        outer_linear(*make(DEEP, torch.float64, device), kernels="triton")

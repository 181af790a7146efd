"""The PyTorch paths where oneDNN is the faster library, and where a CPU has several threads."""

from unittest import mock

import pytest
import torch

from fxfuse.internals.onednn import has_onednn
from fxfuse.kernels import matmul
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.kernels.rel_pos import torch_path
from fxfuse.kernels.rel_pos.op import rel_pos_attention
from fxfuse.kernels.rel_pos.reference import rel_pos_attention_reference
from fxfuse.planner import rates
from tests.kernels.attention.compare import assert_same, normal
from tests.kernels.outer_linear.cases import assert_matches_reference, least_budget, make


@pytest.fixture
def onednn(monkeypatch):
    """It is taken to be faster, for products of any size. Gives the calls that reach it."""
    if not has_onednn():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(rates, "onednn_speedup", lambda: 3.0)
    monkeypatch.setattr(matmul, "LEAST_ONEDNN_FLOPS", 1)
    with mock.patch.object(matmul, "onednn_product", wraps=matmul.onednn_product) as product:
        yield product


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 5, 40, 130, 3, 5, 20),
        (2, 35, 40, 130, 3, 5, 20),
        (2, 5, 37, 1, 24, 9, 3),
        (1, 37, 5, 1, 9, 24, 33),
    ],
)
def test_outer_linear_on_onednn(sizes, dtype, onednn):
    assert_matches_reference(make(sizes, dtype, "cpu"), kernels="torch")
    assert onednn.called


def test_a_budget_or_fp64_keeps_to_blas(onednn):
    sizes = (1, 5, 40, 130, 3, 5, 20)
    inputs = make(sizes, torch.float32, "cpu")
    outer_linear(*inputs, memory_budget=4 * least_budget(inputs)).sum().backward()
    outer_linear(*make(sizes, torch.float64, "cpu")).sum().backward()
    assert not onednn.called


def check_rel_pos(heads, width):
    shapes = (heads, 201, 8), (2, 3 * width, 8), (2, 3 * width, 6), (heads, 201, 3), (heads, 201, width)
    with mock.patch.object(torch_path, "step_elements", return_value=1):
        assert_same(rel_pos_attention, rel_pos_attention_reference, normal("cpu", *shapes))


@pytest.mark.parametrize(("heads", "width"), [(2, 5), (4, 50)])
def test_rel_pos_on_onednn(heads, width, onednn):
    check_rel_pos(heads, width)
    assert onednn.called


@pytest.mark.parametrize(("heads", "width"), [(2, 5), (4, 50)])
def test_rel_pos_with_its_rows_shared_among_threads(heads, width, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    check_rel_pos(heads, width)

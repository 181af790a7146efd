import functools
from unittest import mock

import pytest
import torch

from fxfuse.kernels.attention.design import AttentionSizes
from fxfuse.kernels.rel_pos import torch_path
from fxfuse.kernels.rel_pos.design import attention_design, bias_design
from fxfuse.kernels.rel_pos.op import rel_pos_attention, rel_pos_bias
from fxfuse.kernels.rel_pos.reference import rel_pos_attention_reference, rel_pos_bias_reference
from fxfuse.planner.machine import fixed_machine
from tests.kernels.attention.compare import assert_accurate, assert_same, normal
from tests.kernels.helpers import largest_allocation, needs_gpu

GRIDS = [(7, 9), (14, 14), (2, 64), (2, 70), (35, 1), (1, 1)]


def check_attention(tensors, kernels, grad=None, **scale):
    ours = functools.partial(rel_pos_attention, kernels=kernels, **scale)
    assert_same(ours, functools.partial(rel_pos_attention_reference, **scale), tensors, grad)


def check_bias(tensors, kernels, grad=None):
    assert_same(functools.partial(rel_pos_bias, kernels=kernels), rel_pos_bias_reference, tensors, grad)


def eager_bias(scores, rows, columns):
    return (scores.unflatten(-1, (rows.shape[-1], -1)) + rows[..., None] + columns[..., None, :]).flatten(-2)


@pytest.mark.parametrize(("height", "width"), GRIDS)
def test_attention_on_any_grid(height, width, kernels, device):
    keys = height * width
    check_attention(normal(device, (35, 16), (keys, 16), (keys, 16), (35, height), (35, width)), kernels)


@pytest.mark.parametrize(("height", "width"), [*GRIDS, (70, 70)])
def test_bias_on_any_grid(height, width, kernels, device):
    check_bias(normal(device, (2, 5, height * width), (2, 5, height), (5, width)), kernels)


def test_grouped_heads_and_broadcast_terms(kernels, device):
    shapes = (2, 4, 5, 80), (2, 2, 6, 80), (1, 2, 6, 24), (4, 5, 2), (2, 1, 1, 3)
    check_attention(normal(device, *shapes), kernels, scale=-0.1)


def test_any_strides(kernels, device):
    q, k, v, rows, columns, scores = normal(
        device, (5, 2, 9), (2, 8, 6), (2, 1, 8), (2, 2, 5), (5, 2, 3), (6, 5, 2)
    )
    terms, one = (rows.mT, columns.transpose(0, 1)), torch.ones((), device=device)
    check_attention(
        (q[..., 1:].transpose(0, 1), k.mT, v.expand(2, 6, 8), *terms), kernels, one.expand(2, 5, 8)
    )
    check_bias((scores.transpose(0, 2), *terms), kernels, one.expand(2, 5, 6))


def test_terms_of_minus_infinity_hide_keys(kernels, device):
    *qkv, rows, columns = normal(device, (5, 8), (96, 8), (96, 8), (5, 3), (5, 32))
    rows[:, 0] = columns[:, :20] = -torch.inf
    check_attention((*qkv, rows, columns), kernels)


@pytest.mark.parametrize("width", [4, 64])
@pytest.mark.parametrize("term", [-1e10, torch.finfo().min, 1e10])
def test_huge_finite_terms(term, width, kernels, device):
    """Some hide a part of the grid, and some swallow every score of a query."""
    *qkv, rows, columns = normal(device, (9, 16), (3 * width, 16), (3 * width, 16), (9, 3), (9, width))
    rows[:3, 0] = rows[3] = columns[4:6, :2] = columns[6] = term
    check_attention((*qkv, rows, columns), kernels)


@pytest.mark.parametrize(("batch", "queries", "height"), [(0, 4, 2), (2, 0, 2), (2, 4, 0)])
def test_empty(batch, queries, height, kernels, device):
    terms = normal(device, (batch, queries, height), (batch, queries, 3))
    check_attention(normal(device, (batch, queries, 8), *[(batch, 3 * height, 8)] * 2) + terms, kernels)
    check_bias(normal(device, (batch, queries, 3 * height)) + terms, kernels)


@pytest.mark.parametrize("room", [1, 2**12, 2**13])
def test_small_steps(room):
    terms = normal("cpu", (3, 4, 70, 3), (3, 4, 70, 4))
    with mock.patch.object(torch_path, "step_elements", return_value=room):
        check_attention(normal("cpu", (3, 4, 70, 8), (3, 2, 12, 8), (3, 2, 12, 8)) + terms, "torch")
        check_bias(normal("cpu", (3, 4, 70, 12)) + terms, "torch")


@pytest.mark.parametrize("width", [4, 50])
@pytest.mark.parametrize(("term", "value"), [(-900, 1), (900, 1), (600, 1e60)])
def test_terms_and_values_of_any_size_in_some_rows(term, value, width):
    shapes = (200, 8), (3 * width, 8), (3 * width, 8), (200, 3), (200, width)
    q, k, v, rows, columns = normal("cpu", *shapes, dtype=torch.float64)
    rows[100:110] += term
    with mock.patch.object(torch_path, "step_elements", return_value=1):
        check_attention((q, k, v * value, rows, columns), "torch")


def test_attention_accuracy(dtype, kernels, device):
    def eager(q, k, v, rows, columns):
        return eager_bias(q @ k.mT / 8, rows, columns).softmax(-1) @ v

    tensors = normal(device, (100, 64), (140, 64), (140, 64), (100, 10), (100, 14), dtype=dtype)
    assert_accurate(functools.partial(rel_pos_attention, kernels=kernels), eager, tensors)


def test_bias_accuracy(dtype, kernels, device):
    tensors = normal(device, (100, 140), (100, 10), (100, 14), dtype=dtype)
    assert_accurate(functools.partial(rel_pos_bias, kernels=kernels), eager_bias, tensors)


def test_neither_pass_holds_all_scores():
    q, terms = torch.randn(48 * 48, 8, requires_grad=True), torch.randn(48 * 48, 48)
    assert largest_allocation(lambda: rel_pos_attention(q, q, q, terms, terms).sum().backward()) <= 4 * 2**20


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[..., ::2, :]])
def test_in_place(view, kernels, device):
    whole, rows, columns = normal(device, (2, 2, 2, 4, 6), (1, 2), (1, 3))
    wanted, scores = whole.clone(), view(whole)
    view(wanted).copy_(eager_bias(scores, rows, columns))
    assert rel_pos_bias(scores, rows, columns, inplace=True, kernels=kernels) is scores
    torch.testing.assert_close(whole, wanted)


def test_in_place_with_terms_that_are_part_of_the_scores(kernels, device):
    scores = torch.randn(4, 6, device=device)
    wanted = eager_bias(scores, scores[:, :2], scores[:, 3:])
    rel_pos_bias(scores, scores[:, :2], scores[:, 3:], inplace=True, kernels=kernels)
    torch.testing.assert_close(scores, wanted)


def test_in_place_has_gradients(kernels, device):
    def ours(scores, rows, columns):
        return rel_pos_bias(scores.clone(), rows, columns, inplace=True, kernels=kernels)

    assert_same(ours, eager_bias, normal(device, (4, 6), (4, 2), (4, 3)))


def test_in_place_refuses_expanded_scores(kernels, device):
    scores, terms = torch.zeros(4, device=device), torch.ones(3, 2, device=device)
    with pytest.raises(RuntimeError, match="expanded"):
        rel_pos_bias(scores.expand(3, 4), terms, terms, inplace=True, kernels=kernels)
    assert not scores.any()


def test_a_result_large_enough_for_huge_pages():
    out = rel_pos_bias(torch.ones(()).expand(2048, 4096), torch.ones(1, 64), torch.ones(1, 64))
    assert out.nbytes == 32 * 2**20 and out.aminmax() == (3, 3)


@needs_gpu
def test_past_two_to_the_31_elements():
    x, terms = normal("cuda", (2**21 + 1, 16, 64), (2**21 + 1, 16, 8), dtype=torch.bfloat16)
    for function in (
        lambda x, terms: rel_pos_bias(x, terms, terms),
        lambda x, terms: rel_pos_attention(x, x, x, terms[..., :4], terms[..., 4:]),
    ):
        torch.testing.assert_close(function(x, terms)[-1:], function(x[-1:], terms[-1:]))


def test_design():
    def attention(value_depth, family):
        sizes = AttentionSizes(1, 64, 64, 80, value_depth, torch.bfloat16)
        return attention_design(sizes, fixed_machine(family), "auto").name

    def bias(width, family, kernels):
        machine = fixed_machine(family)
        return bias_design(10**6, width, torch.float32, machine, kernels, in_place=False, trains=False).name

    assert "Triton" in attention(80, "sm_80") and "Triton" in bias(64, "cpu", "triton")
    assert "blocks" in attention(80, "cpu") and "blocks" in attention(512, "sm_80")
    assert "blocks" in bias(5000, "sm_80", "auto")


@pytest.mark.parametrize(
    ("rows", "error", "message"),
    [
        (torch.ones(4, 3), ValueError, "grid of 3 by 3, but there are 6 keys"),
        (torch.ones(5, 2), ValueError, r"rows \[5, 2\] does not broadcast"),
        (torch.ones(4, 2).half(), TypeError, "rows is torch.float16"),
        (None, TypeError, "rows must be a tensor"),
    ],
)
def test_bad_terms(rows, error, message):
    with pytest.raises(error, match=message):
        rel_pos_bias(torch.ones(4, 6), rows, torch.ones(4, 3))
    with pytest.raises(error, match=message):
        rel_pos_attention(torch.ones(4, 8), torch.ones(6, 8), torch.ones(6, 8), rows, torch.ones(4, 3))

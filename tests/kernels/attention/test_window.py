import functools
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from fxfuse.internals.attention import cuda_flash
from fxfuse.kernels.attention.design import BLOCKED, TORCH_FLASH, TRITON_FLASH, AttentionSizes
from fxfuse.kernels.window_attention import op, torch_path
from fxfuse.kernels.window_attention.design import CAUSAL_SDPA, design_for
from fxfuse.kernels.window_attention.op import window_attention
from fxfuse.kernels.window_attention.reference import window_attention_reference
from fxfuse.planner.machine import fixed_machine
from tests.kernels.attention.compare import assert_accurate, assert_same, normal
from tests.kernels.helpers import largest_allocation, needs_gpu, with_gradients


def check(tensors, kernels, grad=None, **window):
    ours = functools.partial(window_attention, kernels=kernels, **window)
    assert_same(ours, functools.partial(window_attention_reference, **window), tensors, grad)


def band(q, k, left, right):
    distance = (
        torch.arange(k.shape[-2], device=q.device) - torch.arange(q.shape[-2], device=q.device)[:, None]
    )
    return (distance >= -left) & (distance <= right)


@pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [
        (70, 70, {"left": 9, "right": 9}),
        (130, 130, {"left": 100, "right": 0, "scale": -0.3}),
        (40, 75, {"left": 2, "right": 3, "dilation": 3, "shift": -4}),
        (1, 70, {"left": 40, "right": 0, "shift": 69}),
        (70, 9, {"left": -2, "right": 5}),
        (33, 33, {"left": 10**12, "right": 10**12}),
        (3, 20, {"left": 1, "right": 1, "dilation": 7}),
        (5, 5, {"left": 0, "right": 0, "shift": 100}),
    ],
)
def test_windows(queries, keys, window, kernels, device):
    check(normal(device, (queries, 16), (keys, 16), (keys, 16)), kernels, **window)


@pytest.mark.parametrize(("depth", "value_depth"), [(1, 3), (72, 80), (160, 24)])
def test_head_sizes(depth, value_depth, kernels, device):
    check(normal(device, (20, depth), (20, depth), (20, value_depth)), kernels, left=4, right=2)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.data())
def test_any_window_in_small_steps(data):
    def pick(*values):
        return data.draw(st.sampled_from(values))

    batch, key_heads, group, queries, keys = (
        pick(1, 3),
        pick(1, 2),
        pick(1, 2),
        pick(200, 1, 37),
        pick(200, 5, 90),
    )
    left = data.draw(st.integers(-20, 70))
    window = {
        "left": left,
        "right": data.draw(st.integers(-left, 70)),
        "dilation": pick(1, 2, 50),
        "shift": pick(0, keys - queries, -9),
        "key_padding": pick(None, torch.rand(batch, key_heads * group, keys) > 0.5),
        "blind": pick("zero", "mean", "additive_mean"),
    }
    shapes = (
        (batch, key_heads * group, queries, 4),
        (batch, key_heads, keys, 4),
        (batch, key_heads, keys, pick(4, 3)),
    )
    with mock.patch.object(torch_path, "step_elements", return_value=pick(2**20, 2**13, 1)):
        check(normal("cpu", *shapes), "torch", **window)


@pytest.mark.parametrize("blind", ["zero", "nan", "mean", "additive_nan", "additive_mean"])
def test_a_row_with_no_key_gives_what_the_usual_spelling_does(blind, kernels, device):
    visible = torch.arange(20, device=device) < 12

    def spelled_out(q, k, v):
        mask = band(q, k, 2, 2) & visible
        if blind == "zero":
            return F.scaled_dot_product_attention(q, k, v, mask)
        scores, lowest = q @ k.mT / 4, -torch.inf if blind.endswith("nan") else torch.finfo(q.dtype).min
        if blind.startswith("additive"):
            return (scores + torch.where(mask, 0, lowest)).softmax(-1) @ v
        return scores.masked_fill(~mask, lowest).softmax(-1) @ v

    ours = functools.partial(
        window_attention, left=2, right=2, key_padding=visible, blind=blind, kernels=kernels
    )
    assert_same(ours, spelled_out, normal(device, *[(1, 20, 16)] * 3))


def test_grouped_heads_with_padding_for_each_head(kernels, device):
    padding = (torch.rand(2, 20, 4, device=device) > 0.3).mT
    check(
        normal(device, (2, 4, 20, 8), (2, 2, 20, 8), (1, 2, 20, 8)),
        kernels,
        left=3,
        right=1,
        key_padding=padding,
    )


def test_padding_with_only_the_batch_axes_is_shared_by_the_heads(kernels, device):
    q, padding = torch.randn(2, 2, 9, 8, device=device), torch.rand(2, 9, device=device) > 0.3
    got = window_attention(q, q, q, 2, 2, key_padding=padding, kernels=kernels)
    torch.testing.assert_close(got, window_attention_reference(q, q, q, 2, 2, key_padding=padding[:, None]))


def test_any_strides(kernels, device):
    q, k, v = normal(device, (20, 2, 17), (2, 16, 20), (2, 1, 16))
    tensors = q[..., 1:].transpose(0, 1), k.mT, v.expand(2, 20, 16)
    check(tensors, kernels, torch.ones((), device=device).expand(2, 20, 16), left=3, right=3)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty(batch, queries, keys, kernels, device):
    check(normal(device, (batch, 1, queries, 8), *[(batch, 1, keys, 8)] * 2), kernels, left=1, right=1)


def test_accuracy(dtype, kernels, device):
    def eager(q, k, v):
        return (q @ k.mT / 8).masked_fill(~band(q, k, 130, 130), -torch.inf).softmax(-1) @ v

    ours = functools.partial(window_attention, left=130, right=130, kernels=kernels)
    assert_accurate(ours, eager, normal(device, *[(160, 64)] * 3, dtype=dtype))


@pytest.mark.parametrize(("logit", "value"), [(0, 1), (-900, 1), (900, 1), (600, 1e60)])
def test_logits_and_values_of_any_size_in_some_rows(logit, value):
    q, k, v = normal("cpu", (4, 400, 8), (2, 400, 8), (2, 400, 8), dtype=torch.float64)
    q[2:, 200:, 0], k[..., 0] = logit, 1
    with mock.patch.object(torch_path, "step_elements", return_value=2**13):
        check((q, k, v * value), "torch", torch.randn_like(q) / value, left=9, right=5, scale=1.0)


def test_neither_pass_holds_all_scores():
    q = torch.randn(2**15, 16, requires_grad=True)  # the band alone is eight times as large
    assert largest_allocation(lambda: window_attention(q, q, q, 64, 64).sum().backward()) <= 4 * q.nbytes


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({}, TORCH_FLASH),
        ({"left": 128}, TRITON_FLASH),
        ({"left": 128, "queries": 1, "shift": 4095}, TORCH_FLASH),
        ({"left": 128, "kernels": "torch"}, TORCH_FLASH),
        ({"kernels": "triton"}, TRITON_FLASH),
        ({"padded": True}, TRITON_FLASH),
        ({"dilation": 2}, TRITON_FLASH),
        ({"right": -1}, TRITON_FLASH),
        ({"queries": 3000}, TRITON_FLASH),
        ({"value_depth": 32}, TRITON_FLASH),
        ({"dtype": torch.float32}, TRITON_FLASH),
        ({"dtype": torch.float64}, BLOCKED),
        ({"depth": 512, "value_depth": 512}, BLOCKED),
        ({"machine": fixed_machine("cpu")}, BLOCKED),
        ({"machine": fixed_machine("sm_75")}, BLOCKED),
        ({"machine": fixed_machine("rocm")}, TRITON_FLASH),
        ({"left": 4095}, CAUSAL_SDPA),
        ({"left": 9999, "dtype": torch.float32, "machine": fixed_machine("cpu")}, CAUSAL_SDPA),
        ({"left": 4095, "kernels": "triton"}, TRITON_FLASH),
        ({"left": 4095, "padded": True}, TRITON_FLASH),
    ],
)
def test_design(change, name):
    given = {
        "heads": 1,
        "queries": 4096,
        "keys": 4096,
        "depth": 64,
        "value_depth": 64,
        "dtype": torch.bfloat16,
    }
    given |= {"left": 2047, "right": 0, "machine": fixed_machine("sm_90"), "kernels": "auto"} | change
    sizes = AttentionSizes(*map(given.pop, AttentionSizes._fields[:-1]))
    assert design_for(sizes, **given).name == name


def test_huge_scores_stay_finite(kernels, device):
    q, k, v = normal(device, (70, 16), (70, 16), (70, 16))
    got = with_gradients(
        lambda *x: window_attention(*x, 99, 99, scale=0.3, kernels=kernels), (q * 1e5, k * 1e5, v), v
    )
    torch.testing.assert_close(got[0], v[(q @ k.T).argmax(1)])
    assert all(x.isfinite().all() for x in got)


@pytest.mark.parametrize(("keys", "scale"), [(20, None), (30, -0.2), (40, 0.0)])
def test_plain_causal_attention_runs_as_torchs_own(keys, scale, device):
    tensors = normal(device, (2, 4, 30, 16), (2, 2, keys, 16), (2, 2, keys, 16))
    with mock.patch.multiple(op, torch_path=None, use_triton=None):
        assert_same(
            lambda *qkv: window_attention(*qkv, 50, 0, scale=scale),
            lambda *qkv: window_attention_reference(*qkv, 50, 0, scale=scale),
            tensors,
        )


def test_rocm_never_gets_torchs_window(monkeypatch):
    q = mock.Mock(is_cuda=True, shape=(1, 2, 1, 64))
    monkeypatch.setattr(torch.backends.cuda, "SDPAParams", mock.Mock())
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda _: True)
    for hip, serves in ((None, True), ("7.1", False)):
        monkeypatch.setattr(torch.version, "hip", hip)
        assert op.cuda_flash_serves(q, q, q) == serves


def test_torch_flash_gets_the_window_counted_from_the_last_key(device):
    def stand_in(q, k, v, left, right, scale):
        mask = band(q, k, left - (k.shape[2] - q.shape[2]), right + k.shape[2] - q.shape[2])
        logits = (q.float() @ k.float().mT * scale).masked_fill(~mask, -torch.inf)
        return (logits.softmax(3) @ v.float()).half(), logits.logsumexp(3, keepdim=True)

    q, k, v = normal(device, (2, 30, 64), (2, 40, 64), (2, 40, 64), dtype=torch.float16)
    flash = mock.Mock(side_effect=cuda_flash if q.is_cuda else stand_in)
    with mock.patch.multiple(op, cuda_flash=flash, cuda_flash_serves=lambda *_: True):
        assert_accurate(
            lambda *qkv: window_attention(*qkv, 7, 3, shift=8).mul_(2),
            lambda q, k, v: (q @ k.mT / 8).masked_fill(~band(q, k, -1, 11), -torch.inf).softmax(-1) @ v * 2,
            (q, k, v),
        )
    flash.assert_called_once()


def test_the_call_of_torch_flash_fits_its_schema():
    q = torch.empty(2, 4, 30, 64, dtype=torch.float16, device="meta")
    out, log_sum = cuda_flash(q, q[:, :2], q[:, :2], 5, 0, 0.125)
    assert (out.shape, log_sum.shape, log_sum.dtype) == (q.shape, (2, 4, 30, 1), torch.float32)


@needs_gpu
def test_past_two_to_the_31_elements():
    x = torch.randn(2**25 + 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tail = x[-256:].detach().requires_grad_()
    outs = [window_attention(each, each, each, 16, 16, kernels="triton") for each in (x, tail)]
    for out in outs:
        out[-128:].sum().backward()
    torch.testing.assert_close(outs[0][-128:], outs[1][-128:])
    torch.testing.assert_close(x.grad[-256:], tail.grad)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"left": -3}, ValueError, "leave no key"),
        ({"left": 1.5}, TypeError, "left must be an integer"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"blind": "skip"}, ValueError, "blind must be one of"),
        ({"kernels": "cuda"}, ValueError, "kernels must be one of"),
        ({"q": torch.ones(4, 6, 8).long()}, TypeError, "q must be fp16"),
        ({"k": torch.ones(4, 6, 8).double()}, TypeError, "k is torch.float64"),
        ({"k": torch.ones(4, 6, 7)}, ValueError, "same head size"),
        ({"v": torch.ones(4, 5, 8)}, ValueError, "same length"),
        ({"q": torch.ones(6, 6, 8)}, ValueError, "must divide"),
        ({"key_padding": torch.ones(6)}, TypeError, "must be a boolean tensor"),
        ({"key_padding": torch.ones(5).bool()}, ValueError, "does not broadcast"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        window_attention(**dict.fromkeys("qkv", torch.ones(4, 6, 8)) | {"left": 1, "right": 1} | change)


def test_names_as_people_type_them():
    q = torch.randn(4, 8)
    got = window_attention(q, q, q, 0, 0, shift=2, blind=" Additive-Mean", kernels="Torch ")
    torch.testing.assert_close(got[-1], q.mean(0))


def test_triton_says_why_it_cannot_run(device):
    q = torch.ones(4, 300, device=device)
    with pytest.raises(RuntimeError, match="size 300 is larger than 256"):
        window_attention(q, q, q, 1, 1, kernels="triton")


def test_other_spellings_give_the_same():
    x = torch.randn(2, 6, 4)
    want = window_attention(x, x, x, 2, 1, scale=0.25, blind="additive_nan")
    got = window_attention(
        x, x, x, np.int64(2), torch.tensor(1), scale=np.float32(0.25), blind="Additive NaN"
    )
    assert torch.equal(got, want)

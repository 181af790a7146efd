"""Compiles each tiling ahead of time, in one op or the other."""

import pytest
import torch

from fxfuse.kernels.launch import gpu_of
from fxfuse.kernels.rel_pos.op import rel_pos_attention, rel_pos_bias
from fxfuse.kernels.window_attention.op import window_attention
from tests.kernels.ahead_of_time import CARDS, compile_launches


def both_passes(function, dtype, shapes, **settings):
    tensors = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    out = function(*tensors, kernels="triton", **settings)
    out.backward(torch.empty_like(out))


def window(depth, dtype=torch.bfloat16, length=1024, key_heads=4, **settings):
    shapes = (4, length, depth), *[(key_heads, length, depth)] * 2
    both_passes(window_attention, dtype, shapes, left=256, right=256, **settings)


def rel_pos(depth, side, dtype=torch.bfloat16):
    both_passes(rel_pos_attention, dtype, [(2, side**2, depth)] * 3 + [(2, side**2, side)] * 2)


def half_precision(capability):
    if capability == 90:  # only there does it have a setting of its own
        for length in (1024, 1000, 777):
            window(64, length=length)
    for length in (1024, 777):
        window(128, length=length, key_heads=2, key_padding=torch.ones(length, dtype=torch.bool))
    window(256, torch.float16)
    rel_pos(64, side=64)
    rel_pos(80, side=14)


def fp32_and_bias():
    window(64, torch.float32)
    window(128, torch.float32)
    rel_pos(256, 14, torch.float32)
    both_passes(rel_pos_bias, torch.bfloat16, [(64, 4096), (64, 64), (64, 64)])


def launches():
    capability = gpu_of(torch.device("cpu")).capability
    fp32_and_bias() if capability == 86 else half_precision(capability)


@pytest.fixture(scope="module")
def compiled():
    return compile_launches(launches, CARDS)


@pytest.mark.slow
def test_half_precision_uses_tensor_cores_and_compiles_once_for_all_lengths(compiled):
    records = [record for record in compiled if record.card != "sm_86"]
    assert len(records) == (4 + 5) * 3
    for record in records:
        assert record.tensor_cores and not record.spilled_bytes, record
        if record.card == "sm_80":  # sm_86 gets the same tiles
            assert record.shared_bytes <= CARDS["sm_86"].shared_bytes, record
        elif "DEPTH=256" not in record.constants:
            assert record.tensor_cores == "wgmma", record


def test_fp32_is_not_rounded_to_tf32(compiled):
    records = [record for record in compiled if record.card == "sm_86"]
    assert len(records) == 3 * 3 + 2
    for record in records:
        assert "PRECISION=tf32 " not in record.constants and not record.spilled_bytes, record
        assert bool(record.tensor_cores) == ("PRECISION=tf32x3" in record.constants), record

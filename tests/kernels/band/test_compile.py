"""The band kernels as a GPU's compiler sees them."""

import pytest
import torch

from fxfuse.kernels.band.op import band_apply, band_scores
from tests.kernels.ahead_of_time import compile_launches


def train(dtype, depth, length=1024, **band):
    x = torch.empty(2, length, depth, dtype=dtype, requires_grad=True)
    scores = band_scores(x, x, kernels="triton", **band)
    scores.backward(scores.detach())


def half_launches():
    for length in (1024, 4160):
        train(torch.bfloat16, 128, length, left=256, right=256)


def other_launches():
    train(torch.float32, 64, left=100, right=100, edge="clamp")
    for offsets in ([-7, 0, 1], [1, 16, 64, 900]):
        train(torch.float16, 64, offsets=offsets)
    x = torch.empty(1024, 1)
    band_apply(band_scores(x, x, 32, 32, kernels="triton"), x, 32, 32, kernels="triton")


@pytest.mark.slow
def test_half_precision_uses_tensor_cores_and_one_kernel_for_all_lengths():
    records = compile_launches(half_launches, ("sm_80", "sm_86", "sm_90"))
    assert [record.tensor_cores for record in records] == ["mma.sync"] * 6 + ["wgmma"] * 3
    assert not any(record.spilled_bytes for record in records)


@pytest.mark.slow
def test_fp32_stays_off_tensor_cores_and_new_offsets_need_no_new_kernel():
    records = compile_launches(other_launches, ("sm_90",))
    assert len(records) == 3 + 3 + 2
    assert not any(record.tensor_cores or record.spilled_bytes for record in records)

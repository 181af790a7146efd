"""What the band ops accept, what they refuse, and what `describe` says of them."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fxfuse.kernels.band import products
from fxfuse.kernels.band.design import describe
from fxfuse.kernels.band.edges import Edge
from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.kernels.band.parts import Band

X = torch.ones(2, 6, 3)


@pytest.mark.parametrize("op", [band_scores, band_apply])
@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"left": -1}, ValueError, "left must be at least 0, not -1"),
        ({"right": -2}, ValueError, "right must be at least 0, not -2"),
        ({"left": 1.5}, TypeError, "left must be an integer, not 1.5"),
        ({"left": True}, TypeError, "left must be an integer, not True"),
        ({"left": torch.tensor(1.5)}, TypeError, "left must be an integer, not 1.5"),
        ({"right": None}, ValueError, "left=1, right=None"),
        ({"offsets": [0, 1, 2]}, ValueError, "either both left and right, or offsets"),
        (
            {"left": None, "right": None, "offsets": [0, "1", 2]},
            TypeError,
            "offset must be an integer, not '1'",
        ),
        ({"left": None, "right": None, "offsets": {0, 1, 2}}, TypeError, "sequence of integers, not set"),
        ({"left": None, "right": None, "offsets": torch.arange(3)}, TypeError, "integers, not Tensor"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1, not 0"),
        ({"dilation": [1, -3]}, ValueError, "dilation must be at least 1, not -3"),
        ({"dilation": [1, 2, 3]}, ValueError, r"\[1, 2, 3\] must have one entry for each head"),
        ({"dilation": torch.tensor([1, 2])}, TypeError, "not a tensor"),
        ({"edge": "reflect"}, ValueError, "fill, clamp, wrap, not 'reflect'"),
        ({"edge": "wrap", "fill": 1}, ValueError, "fill=1 has no meaning with edge='wrap'"),
        ({"fill": "0"}, TypeError, "fill must be a number, not '0'"),
        ({"fill": 1e39}, ValueError, "overflows torch.float32"),
        ({"kernels": "cuda"}, ValueError, "auto, triton, torch, not 'cuda'"),
    ],
)
def test_bad_options(op, changes, error, message):
    with pytest.raises(error, match=message):
        op(X, X, **{"left": 1, "right": 1} | changes)


@pytest.mark.parametrize(
    "op, other, error, message",
    [
        (band_scores, torch.ones(2, 6, 4), ValueError, "x has depth 3 but y has depth 4"),
        (band_scores, X.to("meta"), ValueError, "x is on cpu but y is on meta"),
        (band_apply, X.to("meta"), ValueError, "p is on cpu but v is on meta"),
        (band_scores, X.double(), TypeError, "x is torch.float32 but y is torch.float64"),
        (band_scores, X.long(), TypeError, "y must be fp16, bf16, fp32 or fp64, not torch.int64"),
        (band_scores, X.tolist(), TypeError, "y must be a tensor, not list"),
        (band_scores, torch.ones(3), ValueError, r"y must have at least two axes, not \[3\]"),
        (band_scores, torch.ones(5, 6, 3), ValueError, r"\[2, 6, 3\] and y \[5, 6, 3\] do not broadcast"),
        (band_scores, X[:, :0], ValueError, "edge='wrap' needs at least one row"),
        (band_apply, X, ValueError, "p has 3 columns but the band has 5 offsets"),
    ],
)
def test_bad_operands(op, other, error, message):
    with pytest.raises(error, match=message):
        op(X, other, 2, 2, edge="wrap")


def test_triton_refuses_fp64():
    with pytest.raises(RuntimeError, match="no kernel for torch.float64"):
        band_scores(X.double(), X.double(), 1, 1, kernels="triton")


@pytest.mark.parametrize(
    "spelling",
    [
        {"left": np.int64(1), "right": torch.tensor(2), "dilation": np.int32(2)},
        {"left": 1, "right": 2, "dilation": (2, 2)},
        {"offsets": np.arange(-2, 5, 2)},
        {"offsets": range(-1, 3), "dilation": 2},
        {"offsets": (2 * w for w in (-1, 0, 1, 2))},
    ],
)
def test_other_spellings_give_the_same(spelling):
    x = torch.randn(2, 6, 3)
    want = band_scores(x, x, 1, 2, dilation=2, edge="clamp")
    assert torch.equal(band_scores(x, x, edge=" Clamp", kernels="Torch ", **spelling), want)


@pytest.mark.parametrize(
    "offsets, on_gpu, name",
    [
        (range(-64, 65), False, "skewed tiles (PyTorch)"),
        (list(range(900, 300, -7)), True, "skewed tiles (Triton)"),
        ([0, 1, 2, 4, 8, 16, 32, 64, 128], True, "diagonals (Triton)"),
        ([-500, *range(64)], False, "skewed tiles and diagonals (PyTorch)"),
    ],
)
def test_design_follows_the_offsets(offsets, on_gpu, name):
    assert describe(2, 1000, 1000, 64, offsets, torch.float32, on_gpu).name == name


def test_design_counts_the_flops_that_run():
    x = torch.ones(2, 256, 16)
    with FlopCounterMode(display=False) as counter:
        products.scores(x, x, Band((-20, 1, 41), (1,)), Edge("fill", 0.0), "torch")
    assert describe(2, 256, 256, 16, range(-20, 21), x.dtype, False).flops == counter.get_total_flops()


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("apply", [False, True])
@pytest.mark.parametrize("length, width, wins", [(2**16, 257, True), (2**16, 3, False), (16, 33, False)])
def test_only_a_large_wide_band_beats_a_fused_loop(on_gpu, apply, length, width, wins):
    design = describe(1, length, length, 64, range(width), torch.float32, on_gpu, apply=apply)
    assert (design.seconds < design.fused_seconds) == wins


@pytest.mark.parametrize("op", [band_scores, band_apply])
@pytest.mark.parametrize("offsets", [range(-100, 101), [-3000, 1, 70]], ids=str)
def test_scratch_stays_within_the_design(op, offsets):
    batch, length, depth = 2, 20_000, 16
    a, b = (
        torch.ones(batch, length, depth if op is band_scores else len(offsets)),
        torch.ones(batch, length, depth),
    )
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        out = op(a, b, offsets=offsets)
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()
    design = describe(batch, length, length, depth, offsets, a.dtype, False, apply=op is band_apply)
    assert peak - out.nbytes <= design.scratch_bytes <= 48 * 2**20

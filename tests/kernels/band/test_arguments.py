"""What the band ops accept and what they refuse."""

import numpy as np
import pytest
import torch

from fxfuse.kernels.band.op import band_apply, band_scores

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

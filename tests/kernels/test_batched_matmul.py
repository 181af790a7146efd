"""The C++ matmul, and the ops and graphs that it serves where BLAS is slow."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.kernels import batched_matmul
from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.kernels.batched_matmul import Band, multiply
from fxfuse.kernels.matmul import add_product_, product
from fxfuse.kernels.rel_pos.op import rel_pos_attention
from fxfuse.kernels.rel_pos.reference import rel_pos_attention_reference
from fxfuse.kernels.window_attention import banded
from fxfuse.kernels.window_attention.op import window_attention
from fxfuse.kernels.window_attention.reference import window_attention_reference
from fxfuse.planner import rates
from tests.accuracy import assert_as_accurate_as_eager
from tests.kernels.attention.compare import assert_accurate, assert_same, normal
from tests.kernels.band.test_op import BANDS, assert_exact, each_op, operands
from tests.kernels.outer_linear.cases import assert_matches_reference, make
from tests.passes.harness import assert_like_eager

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_matmul")]
SIZES = 1, 2, 5, 7, 16, 17, 33, 64, 65, 97, 200, 401


def framed(shape, draw, any_layout=True):
    """Small integers, in a frame of NaN that shows a read or a write outside them. Gives the frame too."""
    order = draw.sample(range(len(shape)), len(shape)) if any_layout else range(len(shape))
    frame = torch.full([shape[dim] + 2 for dim in order], torch.nan)
    inside = frame[(slice(1, -1),) * len(shape)].permute(torch.tensor(order).argsort().tolist())
    return inside.copy_(torch.randint(-3, 4, shape)), frame


def dense(band):
    """The matrix, and where the band lies in it."""
    *batch, rows, width = band.diagonals.shape
    places = torch.arange(band.columns) - torch.arange(rows)[:, None] - band.first
    inside = (places >= 0) & (places < width)
    picked = band.diagonals.gather(-1, places.clamp(0, width - 1).expand(*batch, -1, -1))
    return picked.where(inside, 0), inside


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", ["plain", "band times", "transposed band times", "into a band"])
def test_any_sizes_and_strides(kind, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for draw in map(random.Random, range(60)):
        batch, accumulates = draw.choice([(), (3,), (2, 1, 2, 2)]), draw.random() < 0.5
        rows, depth, columns, width = draw.choices(SIZES, k=4)
        first = draw.choice([0, -width // 2, -width - 3, 40])
        x = whole_x = framed((*batch, rows, depth), draw)[0]
        y = framed((*batch, depth, columns), draw)[0]
        if kind == "band times":
            x = Band(framed((*batch, rows, width), draw)[0], first, depth)
            whole_x = dense(x)[0]
        if kind == "transposed band times":
            x = Band(framed((*batch, depth, width), draw)[0], first, rows).mT
            whole_x = dense(x.mT)[0].mT
        stored, frame = framed((*batch, rows, width if kind == "into a band" else columns), draw, False)
        out = Band(stored, first, columns) if kind == "into a band" else stored
        before, inside = dense(out) if kind == "into a band" else (out.clone(), torch.tensor(True))
        rest = stored.sum() - before.sum()
        multiply(x, y, out, 0.5, accumulates)
        after = dense(out)[0] if kind == "into a band" else out
        assert torch.equal(after, (0.5 * whole_x @ y + accumulates * before).where(inside, 0))
        assert frame.isfinite().sum() == stored.numel() and stored.sum() - after.sum() == rest


def test_a_long_sum_rounds_as_well_as_blas(own_matmul):
    x, y = torch.rand(40, 20000), torch.rand(20000, 40)
    assert_as_accurate_as_eager(product(x, y), x @ y, x.double() @ y.double())
    assert own_matmul.called


@pytest.mark.parametrize(
    "changed", [torch.Tensor.double, torch._neg_view, lambda x: x.expand(2, 2, 2, 2, 9, 9)]
)
def test_what_it_cannot_take_goes_to_blas(changed, own_matmul):
    x, y = changed(torch.randn(9, 9)), changed(torch.randn(9, 9))
    torch.testing.assert_close(add_product_(torch.ones(x.shape, dtype=x.dtype), x, y, 2), 1 + 2 * x @ y)
    assert not own_matmul.called


def test_without_a_compiler_blas_serves(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(batched_matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(batched_matmul, "_kernel", batched_matmul._kernel.__wrapped__)
    x = torch.randn(200, 200)
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}):
        assert batched_matmul._kernel() is None and torch.equal(product(x, x), x @ x)


@each_op
@pytest.mark.parametrize("edge", [{}, {"fill": 3.0}, {"edge": "clamp"}], ids=str)
def test_bands(op, edge, own_matmul):
    for offsets, sizes in (*BANDS.values(), (range(-20, 30, 5), {"batch": (2, 3), "keys": 3})):
        assert_exact(op, *operands(op, offsets, **sizes), offsets, "torch", **edge)
    assert own_matmul.called


def test_weights_off_the_ends_are_not_used():
    x, y = torch.randn(2, 50, 8)
    assert band_apply(band_scores(x, y, 9, 9, fill=torch.nan), y, 9, 9).isfinite().all()


@pytest.fixture
def in_range(monkeypatch):
    """What each banded pass of a window attention said of its numbers."""
    said = []
    for name, run in (("forward", banded.forward), ("backward", banded.backward)):
        monkeypatch.setattr(banded, name, lambda *args, run=run: said.append(run(*args)) or said[-1])
    monkeypatch.setattr(banded, "step_elements", lambda _: 2000)
    return said


def windows(**arguments):
    return partial(window_attention, **arguments), partial(window_attention_reference, **arguments)


@pytest.mark.parametrize("blind", [None, "zero", "nan", "additive_mean"])
@pytest.mark.parametrize(("left", "right", "shift"), [(9, 9, 0), (30, 0, 11), (200, 200, 0)])
def test_windows(left, right, shift, blind, in_range):
    padding = (
        {"key_padding": torch.arange(101) < torch.tensor([[[101]], [[40]]]), "blind": blind} if blind else {}
    )
    tensors = normal("cpu", (2, 4, 90, 8), (2, 2, 101, 8), (2, 2, 101, 5))
    assert_same(*windows(left=left, right=right, shift=shift, **padding), tensors)
    assert in_range == [True, True]


def test_a_window_is_as_accurate_as_eager(in_range):
    assert_accurate(*windows(left=40, right=40), normal("cpu", *[(2, 300, 32)] * 3))
    assert in_range == [True, True]


@pytest.mark.parametrize("offset", [-500, 500])
def test_logits_out_of_range_go_by_blocks(offset, in_range):
    q, k, v = torch.randint(-2, 3, (3, 2, 60, 4)).float()
    q[..., 0], k[..., 0] = offset, 1
    ours, reference = windows(left=9, right=9, scale=1.0)
    torch.testing.assert_close(ours(q, k, v), reference(q, k, v))
    assert in_range == [False]


def test_a_hidden_key_may_be_nan(in_range):
    q, k, v = torch.randn(3, 2, 60, 4)
    k[:, 20] = torch.nan
    ours, reference = windows(left=9, right=9, key_padding=torch.arange(60) != 20)
    torch.testing.assert_close(ours(q, k, v), reference(q, k, v))
    assert in_range == [False]


def test_rel_pos_and_outer_linear(own_matmul):
    shapes = (4, 50, 8), (2, 15, 8), (2, 15, 6), (4, 50, 3), (4, 50, 5)
    assert_same(rel_pos_attention, rel_pos_attention_reference, normal("cpu", *shapes))
    assert own_matmul.called
    own_matmul.reset_mock()
    assert_matches_reference(make((2, 35, 40, 130, 3, 5, 20), torch.float32, "cpu"), kernels="torch")
    assert own_matmul.called


def test_a_rewritten_graph_uses_it_at_any_length_and_another_graph_does_not(own_matmul):
    def layer(x, weight, bias):
        return F.linear(x, weight, bias).tanh()

    def linear_attention(x, weight, bias):
        x = layer(x, weight, bias)
        return (x @ x.mT) @ x

    parameters = torch.randn(24, 8) / 3, torch.randn(24)
    assert_like_eager(layer, fxfuse.optimize(layer), torch.randn(2, 90, 8), *parameters)
    assert not own_matmul.called
    fast = fxfuse.optimize(linear_attention, force=True, disable="stream", dynamic=True)
    for length in (90, 37):
        own_matmul.reset_mock()
        assert_like_eager(linear_attention, fast, torch.randn(2, length, 8), *parameters)
        assert own_matmul.call_count >= 6


@pytest.mark.parametrize(("speedup", "is_used"), [(0.9, True), (0.5, False)])
def test_a_band_needs_only_a_kernel_that_keeps_up_with_blas(speedup, is_used, own_matmul, monkeypatch):
    monkeypatch.setattr(rates, "onednn_speedup", lambda: 1.0)
    monkeypatch.setattr(rates, "speedup_of", lambda *_: speedup)
    x = torch.randn(64, 16)
    product(x, x.T)
    assert not own_matmul.called
    torch.testing.assert_close(band_scores(x, x, 8, 8)[:, 8], x.square().sum(1))
    assert own_matmul.called == is_used

import pytest
import torch
import torch.nn.functional as F
from torch import einsum, inf, randn

from fxfuse.ops import band_apply, band_scores
from tests.passes.bands import calls, clamped, off_ends, windows
from tests.passes.harness import Rewritten, assert_like_eager, assert_reason, rewritten_like_eager


def inputs(length=14, dtype=torch.float32):
    return randn(3, 2, length, 4, dtype=dtype).unbind()


def by_ops(q, k, v, fill=-inf, between=lambda p: p, **band):
    band = band or {"left": 3, "right": 1, "dilation": 2}
    weights = (band_scores(q, k, fill=fill, **band) / 2).softmax(-1, dtype=torch.float32).to(q.dtype)
    return band_apply(between(weights), v, **band)


def by_windows(q, k, v):
    scores = (einsum("bid,bidw->biw", q, windows(k)) * 0.5).masked_fill(off_ends(q), -inf)
    return einsum("biw,bidw->bid", F.dropout(scores.softmax(-1), 0.1, training=False), windows(v))


def by_gathers(q, k, v):
    scores = einsum("bid,biwd->wbi", q, k[:, clamped(q)])
    scores = torch.where(off_ends(q).T[:, None], torch.finfo(q.dtype).min, scores)
    return einsum("wbi,biwd->bid", scores.softmax(0), v[:, clamped(q)])


def over_padding_too(q, k, v):
    return by_ops(q[:, 4:], k, v, fill=0, offsets=range(4, -1, -1))


def with_key_padding(q, k, v):
    real = F.pad(torch.arange(k.shape[1]) % 3 != k[:, :1, 0].gt(0), (3, 2)).unfold(1, 6, 1)
    scores = einsum("bid,bidw->biw", q, windows(k)).masked_fill(~real, -inf)
    return einsum("biw,bidw->bid", scores.softmax(-1), windows(v))


@pytest.mark.parametrize("spelling", [by_ops, by_windows, by_gathers, over_padding_too, with_key_padding])
def test_scores_softmax_and_apply_become_one_op(spelling):
    rewritten = rewritten_like_eager(spelling, *inputs())
    assert rewritten.kinds[-1] == "window_attention"
    assert not any("band" in call or "softmax" in call for call in calls(rewritten))


def test_a_wider_softmax_is_absorbed():
    assert rewritten_like_eager(by_ops, *inputs(dtype=torch.bfloat16)).kinds == ["window_attention"]


def test_one_graph_serves_many_lengths():
    rewritten = Rewritten(by_windows)
    for length in (14, 15, 23):
        assert_like_eager(by_windows, rewritten, *inputs(length), gradients=False)
    assert rewritten.kinds.count("window_attention") == len(rewritten.graphs) == 2


def weights_returned(q, k, v):
    weights = band_scores(q, k, 2, 2, fill=-inf).softmax(-1)
    return band_apply(weights, v, 2, 2), weights.amax()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *qkv: by_ops(*qkv, fill=0), "off the ends take part"),
        (lambda *qkv: by_ops(*qkv, offsets=[-2, -1]), "wholly off the ends"),
        (weights_returned, "amax also reads"),
        (lambda *qkv: by_ops(*qkv, between=F.dropout), None),
        (lambda *qkv: by_ops(*qkv, between=lambda p: p.bfloat16().float()), None),
        (lambda q, k, v: band_apply(band_scores(q, k, 2, 1, fill=-inf).softmax(-1), v, 1, 2), "off the"),
        (lambda q, k, v: band_apply(band_scores(q, k, 2, 1, fill=-inf).softmax(-2), v, 2, 1), None),
    ],
)
def test_the_band_ops_stay_where_one_op_would_differ(function, reason):
    rewritten = rewritten_like_eager(function, *inputs())
    assert not rewritten.kinds
    assert_reason(rewritten, "window_attention", reason)

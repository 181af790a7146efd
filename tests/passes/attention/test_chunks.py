"""Windows that are cut into chunks or buckets by hand, as in Longformer and local-attention."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from tests.passes.attention.helpers import attended, padding
from tests.passes.harness import rewritten_like_eager
from tests.passes.test_band_longformer import Layer

HEADS, DEPTH = 2, 2


def chunked_scores(q, k, reach):
    """`[rows, length, 2 * reach + 1]`. The corners that lie off the ends are never written."""
    q, k = (x.unfold(1, 2 * reach, reach) for x in (q, k))
    square = torch.einsum("rcdi,rcdj->rcij", q, k)
    skewed = F.pad(square, (0, 0, 0, 1)).view(*square.shape[:3], -1)
    band = skewed.new_empty(len(q), q.shape[1] + 1, reach, 2 * reach + 1)
    band[:, 1:, :, :reach] = skewed[:, :, reach - 1 : -1, reach + 1 :]
    band[:, 0, 1:, 1:reach] = skewed[:, 0, : reach - 1, reach + 2 :]
    band[:, :-1, :, reach:] = skewed[:, :, :reach, : reach + 1]
    band[:, -1, :, reach:] = skewed[:, -1, reach:, : reach + 1]
    return band.flatten(1, 2)


def hide_corners(band, reach):
    columns = [torch.zeros(reach, dtype=torch.uint8) for _ in range(reach + 1)]
    for offset, column in enumerate(columns):
        column[: reach - offset] = 1
    corner = torch.stack(columns, 1).bool()
    band[:, :reach, : reach + 1].masked_fill_(corner, -math.inf)
    band[:, -reach:, reach:].masked_fill_(corner.flip(0, 1), -math.inf)
    return band


def chunked_values(weights, v, reach):
    rows = F.pad(weights.unflatten(1, (-1, reach)), (0, reach + 1)).flatten(2)[..., :-reach]
    skewed = rows.unflatten(2, (reach, -1))[..., :-1]
    chunks = F.pad(v, (0, 0, reach, reach), value=-1).unfold(1, 3 * reach, reach)
    return torch.einsum("rciw,rcdw->rcid", skewed, chunks).flatten(1, 2)


def sliding_chunks(q, k, v, keep, reach=4):
    q, k, v = (x.flatten(0, 1) for x in (q / 2, k, v))
    fill = (~keep).float()[..., None] * -1e4
    of_padding = hide_corners(chunked_scores(torch.ones_like(fill), fill, reach), reach)
    band = hide_corners(chunked_scores(q, k, reach), reach).unflatten(0, (len(keep), -1))
    return chunked_values((band + of_padding[:, None]).softmax(-1).flatten(0, 1), v, reach)


def buckets(q, k, v, keep, size=8):
    """Each bucket of queries sees its own keys and those of the bucket before."""

    def with_previous(x, fill):
        x = x.unflatten(2, (-1, size))
        return torch.cat([F.pad(x, (0, 0, 0, 0, 1, 0), value=fill)[:, :, :-1], x], 3)

    position = torch.arange(q.shape[2]).view(1, 1, -1, 1)
    of_query, of_key = position.unflatten(2, (-1, size)), with_previous(position, -1).mT
    hidden = (of_key > of_query) | (of_key == -1) | ~with_previous(keep[:, None, :, None], False).mT
    scores = q.unflatten(2, (-1, size)) @ with_previous(k, -1).mT
    return (scores.masked_fill(hidden, -1e30).softmax(-1) @ with_previous(v, -1)).flatten(2, 3)


def inputs(length, heads=HEADS, depth=DEPTH):
    return *(torch.randn(2, heads, length, depth, requires_grad=True) for _ in "qkv"), padding(length)


def assert_no_band_is_left(rewritten):
    assert rewritten.kinds.count("attention") == 1, rewritten.reasons("attention")
    assert not any("band_" in str(node.target) for node in rewritten.graphs[-1].graph.nodes)


def test_sliding_chunks_are_one_call():
    rewritten = rewritten_like_eager(sliding_chunks, *inputs(48), attention=True)
    assert_no_band_is_left(rewritten)
    assert rewritten.largest_tensor() < 2 * HEADS * 48 * 9


def test_buckets_are_one_call():
    attended(buckets, *inputs(48), leaves=2 * HEADS * 48 * 16 - 1)


@pytest.mark.parametrize("function", [sliding_chunks, buckets])
def test_by_default_at_a_real_size(function):
    report = fxfuse.explain(function, (*inputs(4096, 12, 64), 256), target="cpu")
    assert any(x.kind.endswith("attention") for x in report.rewrites), report


@pytest.mark.parametrize(
    "change",
    [
        lambda x, column: x / (column + 1),
        lambda x, column: x * (column + 0.5).log(),
        lambda x, column: x + 9 // (column + 1),
    ],
)
def test_a_step_that_fails_outside_the_band_spoils_no_gradient(change):
    def attend(q, k, v):
        keys, values = (F.pad(x, (0, 0, 2, 2)).unfold(2, 5, 1) for x in (k, v))
        key = torch.arange(24)[:, None] + torch.arange(-2, 3)
        scores = change((q[..., None, :] @ keys)[..., 0, :], torch.arange(5))
        weights = scores.masked_fill((key < 0) | (key > 23), -math.inf).softmax(-1)
        return (values @ weights[..., None])[..., 0]

    assert_no_band_is_left(
        rewritten_like_eager(attend, *inputs(24)[:3], attention=True, disable="contraction")
    )


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(("batch", "length"), [(2, 24), (1, 8)])
def test_longformers_layer_is_one_call(batch, length, drops):
    kinds = torch.zeros(batch, length, dtype=torch.long)
    kinds[-1, -3:] = -1
    layer, options = Layer(False).train(drops), {"lower": "eager"}
    assert_no_band_is_left(
        rewritten_like_eager(layer, torch.randn(batch, length, 12), kinds, attention=True, **options)
    )


def test_keys_off_the_ends_that_take_part_in_the_softmax_keep_the_band_ops():
    def attend(q, k, v):
        keys, values = (F.pad(x, (0, 0, 2, 2)).unfold(2, 5, 1) for x in (k, v))
        return (values @ (q[..., None, :] @ keys).softmax(-1).mT)[..., 0]

    rewritten = rewritten_like_eager(attend, *inputs(24)[:3], attention=True, disable="contraction")
    assert rewritten.kinds == ["band"] * 2 and "off the ends" in rewritten.reasons("attention")

import pytest
import torch
import torch.nn.functional as F

from tests.passes.harness import Rewritten, assert_close, rewritten_like_eager

KIND = "rel_pos"
QH, QW, KH, KW, DEPTH = 5, 7, 6, 9, 4
SCORES = 6 * QH * QW * KH * KW


def inputs(dtype=torch.float32, batch=2, grids=(QH, QW, KH, KW)):
    qh, qw, kh, kw = grids
    q, k, v = (torch.randn(batch, 3, n, DEPTH, dtype=dtype) for n in (qh * qw, kh * kw, kh * kw))
    return q, k, v, torch.randn(qh, kh, DEPTH, dtype=dtype), torch.randn(qw, kw, DEPTH, dtype=dtype)


def terms(q, by_row, by_column):
    grid = q.reshape(-1, by_row.shape[0], by_column.shape[0], q.shape[-1])
    return torch.einsum("bhwc,hkc->bhwk", grid, by_row), torch.einsum("bhwc,wkc->bhwk", grid, by_column)


def biased(scores, q, by_row, by_column):
    rows, columns = terms(q, by_row, by_column)
    grid = scores.view(*rows.shape, columns.shape[-1])
    return (grid + rows[:, :, :, :, None] + columns[:, :, :, None, :]).view(scores.shape)


def bias(q, by_row, by_column):
    rows, columns = terms(q, by_row, by_column)
    return (rows[..., None] + columns[..., None, :]).reshape(*q.shape[:-1], -1)


def original(q, k, v, *tables):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return biased((q * 0.5) @ k.transpose(-2, -1), q, *tables).softmax(dim=-1) @ v


def bias_first(q, k, v, *tables):
    scores = q @ k.mT * 0.5 + bias(q, *tables)
    return F.dropout(F.softmax(scores, -1, dtype=torch.float32).to(q.dtype), 0.0) @ v


def as_mask(q, k, v, *tables):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias(q, *tables))


def scaled_together(q, k, v, *tables):
    return (biased(q @ k.mT, q, *tables) / 3).softmax(-1) @ v


def in_place(q, k, v, *tables):
    scores, (rows, columns) = q @ k.mT, terms(q, *tables)
    grid = scores.view(-1, QH, QW, KH, KW)
    grid += columns.unsqueeze(-2)
    grid += rows.unsqueeze(-1)
    return scores.softmax(-1) @ v


def repeated(q, k, v, *tables):
    rows, columns = (x.reshape(2, 3, QH * QW, -1) for x in terms(q, *tables))
    return (q @ k.mT + rows.repeat_interleave(KW, -1) + columns.repeat(1, 1, 1, KH)).softmax(-1) @ v


def pooled(q, k, v, by_row, by_column, start=0):
    """As MViT has it, where `start` is 1 with a class token."""
    scores = q @ k.mT
    rows, columns = (x.unflatten(0, (2, 3)) for x in terms(q[:, :, start:], by_row, by_column))
    scores[:, :, start:, start:] = (
        scores[:, :, start:, start:].view(2, -1, QH, QW, KH, KW) + rows[..., None] + columns[..., None, :]
    ).view(2, -1, QH * QW, KH * KW)
    return scores.softmax(-1) @ v + q


def video(q, k, v, *tables):
    rows, columns = terms(q, *tables)
    frames, rows = rows[..., :2].sin(), rows[..., 2:5]
    rel = rows[..., None, :, None] + columns[..., None, None, :] + frames[..., None, None]
    return ((q @ k.mT).view(rel.shape) + rel).view(2, 3, QH * QW, -1).softmax(-1) @ v


def shared_keys(q, k, v, *tables):
    return as_mask(q, k[:, :1].expand_as(k), v[:, :1].expand_as(v), *tables)


def code_of(rewritten):
    return rewritten.graphs[-1].code


def assert_fused(function, *xs, **options):
    rewritten = rewritten_like_eager(function, *xs, disable="contraction", **options)
    assert rewritten.kinds == [KIND], rewritten.reasons(KIND)
    assert "fxfuse.rel_pos_attention" in code_of(rewritten)
    assert rewritten.largest_tensor() < SCORES / 4
    return rewritten


@pytest.mark.parametrize(
    "function", [original, bias_first, as_mask, scaled_together, in_place, repeated, pooled, shared_keys]
)
def test_spellings(function):
    assert "grid of 6 x 9 keys" in assert_fused(function, *inputs()).findings.rewrites[0].summary


def test_a_third_term_for_time():
    rewritten = rewritten_like_eager(video, *inputs())
    assert rewritten.kinds == [KIND] and rewritten.largest_tensor() < SCORES


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype):
    assert_fused(bias_first, *(x / 2 for x in inputs(dtype)))


@pytest.mark.parametrize("function", [bias_first, as_mask])
def test_autocast(function):
    def under_autocast(*xs):
        with torch.autocast("cpu", torch.bfloat16):
            return function(*xs)

    assert_fused(under_autocast, *(x / 2 for x in inputs()), gradients=False)


def test_many_grids_and_batches():
    rewritten = Rewritten(as_mask, disable="contraction")
    for n in range(20):
        xs = inputs(batch=2 + n % 3, grids=(2 + n % 4, 3 + n, 4 + n % 5, 5 + n % 2))
        assert_close(rewritten(*xs), as_mask(*xs))
    assert rewritten.kinds == [KIND] * len(rewritten.graphs) and len(rewritten.graphs) <= 3
    assert "fxfuse.rel_pos_attention" in code_of(rewritten)


def dropped(q, k, v, *tables):
    return F.dropout(biased(q @ k.mT, q, *tables).softmax(-1), 0.3) @ v


def returns_weights(q, k, v, *tables):
    weights = (q @ k.mT + bias(q, *tables)).softmax(-1)
    return weights @ v, weights.mean(1)


def masked(q, k, v, *tables):
    return biased(q @ k.mT, q, *tables).masked_fill(k[..., None, :, 0] > 1, -torch.inf).softmax(-1) @ v


@pytest.mark.parametrize(
    "function, reason",
    [(dropped, "dropout"), (returns_weights, "mean reads the weights"), (masked, "masked")],
)
def test_scores_that_must_exist_get_the_terms_in_one_pass(function, reason):
    rewritten = rewritten_like_eager(function, *inputs())
    assert rewritten.kinds == [KIND] and "fxfuse.rel_pos_bias" in code_of(rewritten)
    assert reason in rewritten.reasons(KIND)


def test_a_class_token():
    q, k, v, *tables = inputs()
    q, k, v = (torch.cat([x[:, :, :1] + 1, x], 2) for x in (q, k, v))
    rewritten = rewritten_like_eager(lambda *xs: pooled(*xs, start=1), q, k, v, *tables)
    assert rewritten.kinds == [KIND] and "fxfuse.rel_pos_bias" in code_of(rewritten)


def own_scores(q, k, v, *tables):
    return biased(q @ k.mT + q[..., :1] * k[..., None, :, 0], q, *tables)


def scores_read_again(q, k, v, *tables):
    scores = q @ k.mT
    return biased(scores, q, *tables), scores.sum(-1)


@pytest.mark.parametrize(
    "function, gradients, overwrites",
    [(own_scores, False, True), (own_scores, True, False), (scores_read_again, False, False)],
)
def test_in_place_only_where_nothing_else_sees_the_scores(function, gradients, overwrites):
    rewritten = rewritten_like_eager(function, *inputs(), gradients=gradients, disable="contraction")
    assert rewritten.kinds == [KIND]
    assert ("fxfuse.rel_pos_bias_" in code_of(rewritten)) == overwrites


def test_the_callers_scores_are_left_alone():
    q, k, _, *tables = inputs()
    assert rewritten_like_eager(biased, q @ k.mT, q, *tables, gradients=False).kinds == [KIND]


def squared_distances(q, k, *_):
    q, k = q[0], k[0]
    return -2 * (q @ k.mT) + q.square().sum(-1)[..., None] + k.square().sum(-1)[..., None, :]


def product_of_terms(q, k, v, *tables):
    rows, columns = terms(q, *tables)
    return (q @ k.mT + (rows[..., None] * columns[..., None, :]).reshape(2, 3, QH * QW, -1)).softmax(-1) @ v


def two_grids(q, k, v, by_row, by_column):
    rows, columns = terms(q, by_row, by_column)
    scores = (q @ k.mT).view(*rows.shape, KW) + rows[..., None]
    scores = scores.view(*columns.shape, KH) + columns[..., None]
    return scores.view(2, 3, QH * QW, -1).softmax(-1) @ v


@pytest.mark.parametrize("function", [squared_distances, product_of_terms, two_grids])
def test_other_sums_are_left_alone(function):
    assert KIND not in rewritten_like_eager(function, *inputs()).kinds


def test_without_force_only_large_grids_gain():
    assert "no clear gain" in rewritten_like_eager(original, *inputs(), force=False).reasons(KIND)
    large = inputs(grids=(24, 24, 24, 24))
    assert rewritten_like_eager(original, *large, force=False, gradients=False).kinds == [KIND]


def test_a_term_added_under_no_grad_keeps_the_scores_gradient():
    def function(q, k, v, *tables):
        rows, columns = terms(q, *tables)
        scores = (q @ k.mT).view(-1, QH, QW, KH, KW) + rows[..., None]
        with torch.no_grad():
            scores += columns[..., None, :]
        return scores

    assert KIND not in rewritten_like_eager(function, *inputs()).kinds


def test_a_query_that_its_terms_hide_gives_zeros_as_in_sdpa():
    def function(q, k, v, rows, columns):
        bias = (rows[..., None] + columns[..., None, :]).flatten(-2)
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)

    rows, columns = torch.randn(2, 2, 12, 3), torch.randn(2, 2, 12, 4)
    rows[0, 0, 3] = columns[1, 1, 7] = rows[0, 1, 2, 1] = -torch.inf
    assert rewritten_like_eager(function, *torch.randn(3, 2, 2, 12, 8), rows, columns).kinds == ["rel_pos"]

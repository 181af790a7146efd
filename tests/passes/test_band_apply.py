import pytest
import torch
import torch.nn.functional as F
from torch import arange, einsum, randn

from tests.passes.bands import calls, clamped, pair, windows
from tests.passes.harness import Rewritten, assert_like_eager, rewritten_like_eager

OFFSETS = list(enumerate(range(-3, 3)))


def spans(p, offset):
    n, before, after = p.shape[1], max(-offset, 0), max(offset, 0)
    return slice(before, n - after), slice(after, n - before)


def sum_of_rolls(p, v):
    return sum(p[..., w, None] * v.roll(-k, 1) for w, k in OFFSETS)


def sum_backwards_over_padded(p, v):
    padded, out = F.pad(v, (0, 0, 3, 2)), torch.zeros_like(v)
    for w, _ in reversed(OFFSETS):
        out += p[..., w : w + 1] * padded[:, w : w + v.shape[1]] / 2
    return out


def added_into_slices(p, v):
    out = torch.zeros_like(v)
    for w, k in OFFSETS:
        rows, keys = spans(p, k)
        out[:, rows] += p[:, rows, w, None] * v[:, keys]
    return out


def assigned_into_slices(p, v):
    out = v.new_zeros(v.shape)
    for w, k in OFFSETS:
        rows, keys = spans(p, k)
        out[:, rows] = out[:, rows] + v[:, keys] * p[:, rows, w, None]
    return out


def stacked_products(p, v):
    return torch.stack([p[..., w, None] * v.roll(k, 1) for w, k in OFFSETS]).sum(0)


def stacked_windows(p, v):
    return einsum("biw,wbid->bid", p, torch.stack([v.roll(2 * k, 1) for _, k in OFFSETS]))


def unfold_matmul(p, v):
    return (windows(v) @ p[..., None]).squeeze(-1)


def unfold_padded_with_a_number(p, v):
    return (windows(v, value=-1.0) * p[:, :, None]).sum(-1)


def unfold_replicated_with_shared_weights(p, v):
    return einsum("iw,bidw->bid", p[0], windows(v, mode="replicate"))


def rows_gathered(p, v):
    return einsum("biw,biwd->bid", p, v[:, clamped(v)])


def skewed_to_a_matrix(p, v):
    n = p.shape[1]
    matrix = F.pad(p, (0, n)).flatten(1)[:, :-n].unflatten(1, (n, n + 5))
    return matrix @ F.pad(v, (0, 0, 3, 2))


def added_to_a_residual(p, v):
    out = v.sin() * 2
    for w, k in OFFSETS:
        rows, keys = spans(p, k)
        out[:, rows] += p[:, rows, w, None] * v[:, keys]
    return out


SPELLINGS = [
    sum_of_rolls, sum_backwards_over_padded, added_into_slices, assigned_into_slices, stacked_products,
    stacked_windows, unfold_matmul, unfold_padded_with_a_number, unfold_replicated_with_shared_weights,
    rows_gathered, skewed_to_a_matrix, added_to_a_residual,
]  # fmt: skip


def distances(x):
    return arange(x.shape[1])[:, None] - arange(x.shape[1])


def triangles(x, y):
    return (x @ y.mT).tril(1).triu(-3) @ y


def times_ones(x, y):
    n = x.shape[1]
    return (x @ y.mT / 2 * torch.ones(n, n).tril().triu(-4)).relu() @ y


def compared_and_dilated(x, y):
    far = (distances(x).abs() > 6) | (distances(x) % 3 != 0)
    return einsum("bij,bjd->bid", einsum("bid,bjd->bij", x, y).sigmoid().masked_fill(far, 0), x)


def decayed(x, y):
    near = (distances(x) >= 0) & (distances(x) < 5)
    return (x @ y.mT * torch.where(near, 0.9 ** distances(x), 0.0)) @ y


def padded_keys(x, y):
    visible = (distances(x).abs() <= 2) & (y[:, None, :, 0] > 0)
    return (x @ y.mT * visible) @ y


def transposed(x, y):
    return y.mT @ (x @ y.mT).tril(2).triu(-1)


def subtracted_triangles(x, y):
    full = x @ y.mT
    return (full.tril() - full.tril(-3)) @ y


def assigned_under_a_mask(x, y):
    weights = (x @ y.mT).square().log() * y[:, None, :, 0]
    weights[:, distances(x).abs() > 2] = 0
    return weights @ y


MASKED = [
    subtracted_triangles,
    assigned_under_a_mask,
    triangles,
    times_ones,
    compared_and_dilated,
    decayed,
    padded_keys,
    transposed,
]


def weights_and_values(length=13):
    return randn(2, length, 6), randn(2, length, 3)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling):
    rewritten = rewritten_like_eager(spelling, *weights_and_values())
    assert rewritten.kinds == ["band"]
    assert not rewritten.reasons("band")
    assert not any(word in call for call in calls(rewritten) for word in ("sum", "matmul", "unfold", "roll"))


@pytest.mark.parametrize("spelling", MASKED)
def test_a_masked_product_is_never_made_whole(spelling):
    rewritten = rewritten_like_eager(spelling, *pair(24))
    assert rewritten.kinds == ["band"]
    assert rewritten.largest_tensor() < 24 * 24


def test_a_given_matrix_is_read_only_in_its_band():
    rewritten = rewritten_like_eager(lambda a, v: a.tril(1).triu(-2) @ v, randn(20, 24), randn(24, 3))
    assert rewritten.kinds == ["band"]
    assert not any("tri" in call or "matmul" in call for call in calls(rewritten))


@pytest.mark.parametrize("spelling", [unfold_matmul, skewed_to_a_matrix, triangles])
def test_one_graph_serves_many_lengths(spelling):
    rewritten = Rewritten(spelling)
    for length in (17, 18, 19, 30):
        inputs = pair(length) if spelling in MASKED else weights_and_values(length)
        assert_like_eager(spelling, rewritten, *inputs, gradients=False)
    assert rewritten.kinds == ["band", "band"]


@pytest.mark.parametrize("weight_of", [lambda count: 1 / count, lambda count: 10 // count])
def test_no_position_off_the_ends_is_divided_by(weight_of):
    def function(x, y):
        scores = x @ y.mT * weight_of(torch.arange(y.shape[1]) + 1) * x[..., :1]
        return scores.tril(1).triu(-2) @ y

    assert rewritten_like_eager(function, *pair()).kinds == ["band"]


@pytest.mark.parametrize("is_learned", [False, True])
def test_an_overflow_off_the_ends_reaches_no_gradient(is_learned):
    def gaussian(x, y, v, width):
        squared = (x * x).sum(-1)[:, None] + (y * y).sum(-1) - 2 * (x @ y.T)
        return torch.exp(-squared / (width if is_learned else 0.005)).tril(3).triu(-3) @ v

    rewritten = rewritten_like_eager(gaussian, *0.03 * randn(3, 24, 3), torch.tensor(0.005))
    assert "band" in rewritten.kinds

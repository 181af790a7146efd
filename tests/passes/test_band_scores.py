import pytest
import torch
import torch.nn.functional as F
from torch import arange, einsum, inf

from tests.passes.bands import OFFSETS, calls, clamped, dots, neighbours, off_ends, pair, sliced_dots, windows
from tests.passes.harness import Rewritten, assert_like_eager, rewritten_like_eager


def loop_of_slices(x, y, offsets=OFFSETS):
    return torch.stack([F.pad(*sliced_dots(x, y, k)) for k in offsets], -1)


def loop_filled_and_scaled(x, y):
    columns = (sliced_dots(x, y, k) for k in (5, -3, 0, 1))
    return torch.cat([F.pad(column / 4, pad, value=-inf)[:, None] for column, pad in columns], 1)


def loop_aligned_with_the_keys(x, y):
    columns = (sliced_dots(x, y, k) for k in (-1, 0, 1))
    return torch.stack([F.pad(column, pad[::-1]) for column, pad in columns], -1)


def loop_of_rolls(x, y):
    return torch.stack([einsum("bid,bid->bi", x * 0.5, y.roll(-k, 1)) for k in OFFSETS], -1)


def loop_over_padded(x, y):
    padded = F.pad(y, (0, 0, 4, 0))
    return torch.stack([(x * padded[:, k : k + x.shape[1]]).mean(-1) for k in (0, 2, 4)])


def loop_of_joins(x, y):
    return torch.stack([dots(x, torch.cat([y[:, k:], y[:, :k]], 1)) for k in (1, 2, 3)], -1)


def loop_into_buffer(x, y, offsets=OFFSETS):
    out = x.new_full((*x.shape[:-1], len(offsets)), -inf)
    for place, k in enumerate(offsets):
        column, (before, after) = sliced_dots(x, y, k)
        out[..., before : x.shape[-2] - after, place] = column
    return out


def loop_copied_into_empty(x, y):
    out = x.new_empty(len(OFFSETS), *x.shape[:-1])
    for place, k in enumerate(OFFSETS):
        out[place].copy_(dots(x, y.roll(k, 1)))
    return out


def stacked_windows(x, y):
    return dots(x[:, :, None], torch.stack([y.roll(k, 1) for k in OFFSETS], 2))


def unfold_einsum(x, y):
    return einsum("bid,bidw->biw", x, windows(y))


def unfold_dilated_matmul(x, y):
    return (x[..., None, :] @ windows(y, 6, 6)[..., ::3]).squeeze(-2)


def unfold_reflected(x, y):
    return (windows(y, mode="reflect") * x[..., None]).sum(-2)


def unfold_padded_with_ones(x, y):
    return einsum("bid,bidw->bwi", x, windows(y, value=1.0).flip(-1))


def unfold_wider_than_the_sequence(x, y):
    return einsum("bid,idw->biw", x, windows(y[0], 40, 1))


def unfold_after_a_cache(x, y):
    return einsum("bid,bidw->biw", x[:, -5:], y[:, -8:].unfold(1, 4, 1))


def strided(x, y):
    batch, n, depth = y.shape
    return dots(x[:, 3:, None], y.as_strided((batch, n - 3, 4, depth), (n * depth, depth, depth, 1)))


def rows_clamped(x, y):
    return einsum("bid,biwd->biw", x, y[:, clamped(x)])


def rows_wrapped(x, y):
    rows = y.index_select(1, (neighbours(x) % x.shape[1]).flatten())
    return dots(x[:, :, None], rows.unflatten(1, (-1, 6)))


def rows_times_mask(x, y):
    rows = y[:, torch.where(off_ends(x), 0, neighbours(x))] * ~off_ends(x)[..., None]
    return einsum("bid,biwd->biw", x, rows)


def rows_of_listed_offsets(x, y):
    index = (arange(x.shape[1])[:, None] + torch.tensor([-5, 0, 1, 7])).clamp(0, x.shape[1] - 1)
    return einsum("bid,biwd->biw", x, y[:, index])


def full_gathered(x, y):
    return (x @ y.mT).gather(2, clamped(x).expand(2, -1, -1))


def full_indexed_and_filled(x, y):
    full = (x @ y.mT / 2).tanh()
    return full[:, arange(x.shape[1])[:, None], clamped(x)].masked_fill(off_ends(x), -inf)


def full_diagonals(x, y):
    full = x @ y.mT
    return torch.stack([F.pad(full.diagonal(k, 1, 2), (max(-k, 0), max(k, 0))) for k in OFFSETS], -1)


def full_skewed(x, y):
    n = x.shape[1]
    padded = F.pad(x @ y[:, :n].mT, (2, 2))
    return padded.as_strided((2, n, 5), (n * (n + 4), n + 5, 1)).contiguous()


def loop_of_rolls_zeroed(x, y):
    columns = [dots(x, y.roll(k, 1)) for k in range(4)]
    for k, column in enumerate(columns):
        column[:, :k] = 0
    return torch.stack(columns, -1)


def patches(x, y):
    seen = F.unfold(y.mT[..., None], (3, 1), dilation=2, padding=(2, 0))
    return einsum("bid,bdwi->biw", x, seen.unflatten(1, (-1, 3)))


def full_with_a_bias(x, y):
    return (x @ y.mT + y[:, None, :, 0]).gather(2, clamped(x).expand(2, -1, -1))


SPELLINGS = [
    loop_of_slices, loop_filled_and_scaled, loop_of_rolls, loop_over_padded, loop_of_joins, loop_into_buffer,
    loop_aligned_with_the_keys, loop_copied_into_empty, stacked_windows, unfold_einsum, unfold_dilated_matmul,
    unfold_reflected, unfold_padded_with_ones, unfold_wider_than_the_sequence, unfold_after_a_cache, strided,
    rows_clamped, rows_wrapped, rows_times_mask, rows_of_listed_offsets, full_gathered,
    full_indexed_and_filled, full_diagonals, full_skewed, loop_of_rolls_zeroed, patches, full_with_a_bias,
]  # fmt: skip


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelling(spelling):
    rewritten = rewritten_like_eager(spelling, *pair())
    assert rewritten.kinds == ["band"]
    assert not rewritten.reasons("band")
    assert not any(word in call for call in calls(rewritten) for word in ("sum", "matmul", "unfold", "stack"))


@pytest.mark.parametrize(
    "spelling", [loop_of_slices, loop_of_rolls, unfold_after_a_cache, rows_clamped, full_skewed]
)
def test_one_graph_serves_many_lengths(spelling):
    rewritten = Rewritten(spelling)
    for length in (17, 18, 19, 30):
        assert_like_eager(spelling, rewritten, *pair(length), gradients=False)
    assert rewritten.kinds == ["band", "band"]


def test_separate_diagonals_need_no_full_product():
    def function(x, y):
        full = x @ y.mT
        return [full.diagonal(k, 1, 2).relu() for k in (-4, 0, 1)]

    rewritten = rewritten_like_eager(function, *pair())
    assert rewritten.kinds == ["band"] * 3
    assert rewritten.largest_tensor() < 13 * 13


def test_a_learned_scale_gets_no_gradient_from_off_the_ends():
    def function(x, y, scale):
        scores = F.pad((x.abs() @ y.abs().mT).log() * scale, (3, 2))
        return scores.gather(-1, (neighbours(x) + 3).expand(2, -1, -1))

    assert rewritten_like_eager(function, *pair(), torch.tensor(0.7)).kinds == ["band"]


@pytest.mark.parametrize("join", [torch.vstack, torch.hstack, torch.dstack, torch.column_stack])
@pytest.mark.parametrize("keepdim", [False, True])
def test_other_joins(join, keepdim):
    def function(x, y):
        return join([(x[0] * y[0].roll(k, 0)).sum(-1, keepdim=keepdim) for k in OFFSETS])

    end_to_end = join is (torch.vstack if keepdim else torch.hstack)
    assert ("band" in rewritten_like_eager(function, *pair()).kinds) != end_to_end


@pytest.mark.parametrize(
    "hide", [lambda scores, off: scores * ~off, lambda scores, off: scores.masked_fill(off, 0)]
)
def test_any_row_may_stand_in_where_the_result_is_masked(hide):
    def unmasked(x, y):
        return einsum("bid,biwd->biw", x, y[:, neighbours(x).masked_fill(off_ends(x), 0)])

    assert rewritten_like_eager(lambda x, y: hide(unmasked(x, y), off_ends(x)), *pair()).kinds == ["band"]
    assert "band" not in rewritten_like_eager(unmasked, *pair()).kinds

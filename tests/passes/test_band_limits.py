"""Near misses, and the code around a band."""

import pytest
import torch
import torch.nn.functional as F
from torch import einsum, randn
from torch.utils.checkpoint import checkpoint

import fxfuse
from tests.passes.bands import calls, clamped, dots, neighbours, pair, sliced_dots, windows
from tests.passes.harness import Rewritten, assert_like_eager, assert_reason, rewritten_like_eager
from tests.passes.test_band_apply import triangles, unfold_matmul
from tests.passes.test_band_scores import full_gathered, loop_into_buffer, loop_of_slices, unfold_einsum

INDEX = clamped(randn(13, 3))
MASK = torch.ones(13, 13).tril(1).triu(-1).bool()


def product_read_twice(x, y):
    full = x @ y.mT
    return full.gather(2, clamped(x).expand(2, -1, -1)), full.amax(1)


def two_fills(x, y):
    columns = (sliced_dots(x, y, k) for k in (-1, 0, 1))
    return torch.stack([F.pad(column, pad, value=pad[0]) for column, pad in columns], -1)


def keys_change_in_the_loop(x, y):
    y = y * 1
    return torch.stack([dots(x, y.add_(1).roll(k, 1)) for k in range(3)], -1)


def one_stray_entry(x, y):
    mask = torch.ones(13, 13).tril(1).triu(-1)
    mask[3, 9] = 1
    return (x @ y.mT * mask) @ y


NEAR_MISSES = {
    "rows by data": (lambda x, y: einsum("bid,biwd->biw", x, y[:, INDEX]), "arrive as data"),
    "columns by data": (lambda x, y: (x @ y.mT).gather(2, INDEX.expand(2, -1, -1)), "arrive as data"),
    "mask by data": (lambda x, y: (x @ y.mT * MASK) @ y, "arrive as data"),
    "read twice": (product_read_twice, "also read by amax"),
    "clamped short": (lambda x, y: einsum("bid,biwd->biw", x, y[:, neighbours(x).clamp(0, 11)]), "edge"),
    "wrapped short": (lambda x, y: einsum("bid,biwd->biw", x, y[:, neighbours(x) % 12]), "edge"),
    "two fills": (two_fills, None),
    "keys change": (keys_change_in_the_loop, None),
    "stray entry": (one_stray_entry, None),
    "scales differ": (lambda x, y: torch.stack([dots(x, y.roll(k, 1)) * k for k in (2, 3)], -1), None),
    "strided windows": (lambda x, y: einsum("bid,bidw->biw", x[:, :6], y.unfold(1, 3, 2)), None),
    "convolution": (lambda x, y: einsum("bwd,bidw->bid", x[:, :6], windows(y)), None),
    "only causal": (lambda x, y: (x @ y.mT).tril() @ y, None),
    "not zero outside": (lambda x, y: (x @ y.mT).tril(1).triu(-1).exp() @ y, None),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    function, reason = NEAR_MISSES[name]
    rewritten = rewritten_like_eager(function, *pair())
    assert "band" not in rewritten.kinds
    assert_reason(rewritten, "band", reason)


def test_a_write_after_the_band_stays():
    def function(x, y):
        out = loop_into_buffer(x, y)
        out[:, 4] = 7
        return out.mul_(2)

    assert rewritten_like_eager(function, *pair()).kinds == ["band"]


def test_keys_are_read_as_they_were():
    def function(x, y):
        seen = windows(y)
        y.zero_()
        return einsum("bid,bidw->biw", x, seen)

    assert rewritten_like_eager(function, *pair(), gradients=False).kinds == ["band"]


def test_keys_taken_under_no_grad_get_no_gradient():
    def function(x, y):
        with torch.no_grad():
            seen = windows(y)
        return einsum("bid,bidw->biw", x, seen)

    rewritten_like_eager(function, *pair())


@pytest.mark.parametrize("spelling", [unfold_einsum, full_gathered, triangles])
def test_autocast(spelling):
    function = torch.autocast("cpu", torch.bfloat16)(spelling)
    assert rewritten_like_eager(function, *pair(), gradients=False).kinds == ["band"]


def test_fp16_is_scaled_before_it_can_overflow():
    def function(x, y):
        return (windows(y) * x[..., None]).mean(-2)

    x = torch.full((1, 9, 8), 200, dtype=torch.float16)
    assert rewritten_like_eager(function, x, x.clone(), gradients=False).kinds == ["band"]


def test_a_checkpointed_band():
    def function(p, v):
        return checkpoint(unfold_matmul, p, v, use_reentrant=False)

    assert rewritten_like_eager(function, randn(2, 9, 6), randn(2, 9, 4)).kinds == ["band"]


def test_every_size_may_be_symbolic():
    rewritten = Rewritten(unfold_matmul, dynamic=True)
    for batch, length, depth in ((2, 9, 4), (3, 20, 5)):
        assert_like_eager(unfold_matmul, rewritten, randn(batch, length, 6), randn(batch, length, depth))
    assert rewritten.kinds == ["band"]


def test_a_long_loop_leaves_a_few_nodes():
    rewritten = rewritten_like_eager(
        lambda x, y: loop_of_slices(x, y, range(-20, 21)), *pair(30), force=False
    )
    assert rewritten.kinds == ["band"]
    assert len(calls(rewritten)) < 5


def test_without_force_a_rewrite_must_gain():
    small = rewritten_like_eager(full_gathered, *pair(), force=False)
    assert not small.kinds and "no clear gain" in small.reasons("band")
    large = rewritten_like_eager(full_gathered, *pair(1200), force=False)
    assert large.kinds == ["band"] and large.largest_tensor() <= 2 * 1200 * 6


@pytest.mark.parametrize("target", ["cpu", "sm_90"])
def test_windows_that_a_whole_batch_shares_stay_a_matmul(target):
    def relative(q, table):
        steps = torch.arange(64)
        return torch.einsum("bhwc,hkc->bhwk", q, table[steps[:, None] - steps + 63])

    inputs = torch.empty(12, 64, 64, 64, device="meta"), torch.empty(127, 64, device="meta")
    report = fxfuse.explain(relative, inputs, target=target)
    assert not report.rewrites and "no clear gain" in report.declined[0].reason


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_values_beyond_the_last_window_may_be_nan(kernels, device):
    def function(p, v):
        return einsum("biw,bidw->bid", p, v[:, : 13 + 8].unfold(1, 9, 1))

    p, v = randn(2, 13, 9, device=device), randn(2, 40, 3, device=device)
    v[:, 21:] = torch.nan
    assert rewritten_like_eager(function, p, v, kernels=kernels).kinds == ["band"]


@pytest.mark.parametrize("unread", [0, -1])
def test_a_step_on_the_keys_skips_rows_that_no_window_reaches(unread):
    def function(x, y):
        return torch.stack([dots(x, y[:, k : k + 9].sqrt()) for k in (1, 2, 3)], -1)

    x, y = randn(2, 9, 3), torch.rand(2, 13, 3) + 1
    y[:, unread] = 0
    assert rewritten_like_eager(function, x, y).kinds == ["band"]


def test_a_step_on_a_row_with_no_key_stays_in_training():
    def function(x, y):
        return torch.stack([F.pad(dots(x[:, :-k].sqrt(), y[:, k:]), (0, k)) for k in (1, 2, 3)], -1)

    x, y = torch.rand(2, 2, 13, 3) + 1
    x[:, -1] = 0
    assert "band" not in rewritten_like_eager(function, x, y).kinds
    assert "band" in rewritten_like_eager(function, x, y, gradients=False).kinds


@pytest.mark.parametrize("nan, fires", [(0.0, True), (0.5, False)])
def test_nan_to_num_may_fill_what_lies_off_the_band(nan, fires):
    def function(x, y):
        return ((x @ y.mT).tril(1).triu(-1) * (1 / x.norm(dim=-1, keepdim=True))).nan_to_num(nan) @ y

    x, y = pair()
    x[:, 4] = 0
    assert ("band" in rewritten_like_eager(function, x, y, gradients=False).kinds) == fires


def test_a_number_that_is_assigned_to_a_slice_of_the_weights():
    def function(x, y):
        weights = (x @ y.mT).exp()
        weights = weights * 2
        weights[..., :1] = 2
        return weights.tril(1).triu(-2) @ y

    assert rewritten_like_eager(function, *pair()).kinds == ["band"]

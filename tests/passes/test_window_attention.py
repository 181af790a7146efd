import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.passes.harness import (
    Rewritten,
    assert_close,
    assert_like_eager,
    rewritten_as_accurately,
    rewritten_like_eager,
)

KIND = "window_attention"
N = 24
INF, LOWEST = math.inf, torch.finfo(torch.float32).min
sdpa = F.scaled_dot_product_attention


def qkv(n=N, keys=None, key_heads=4, dtype=torch.float32):
    shapes = (2, 4, n, 4), (2, key_heads, keys or n, 4), (2, key_heads, keys or n, 3)
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def padding(n=N):
    """Some queries of the second sequence see no key."""
    return torch.arange(n) < torch.tensor([[n], [n - 7]])


def distance(q, k):
    return torch.arange(k.shape[-2]) - torch.arange(q.shape[-2])[:, None]


def near(q, k, reach=2):
    return distance(q, k).abs() <= reach


def ones(q, k, **options):
    return torch.ones(q.shape[-2], k.shape[-2], **options)


def attend(q, k, v, visible, fill=-INF):
    return (q @ k.mT / 2).masked_fill(~visible, fill).softmax(-1) @ v


def additive(visible, fill=-INF, dtype=torch.float32):
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, fill)


def assert_fused(function, *inputs, count=1, **options):
    rewritten = rewritten_like_eager(function, *inputs, **options)
    assert rewritten.kinds == [KIND] * count, rewritten.reasons(KIND)
    assert rewritten.graphs[-1].code.count("fxfuse.window_attention") == count
    assert not has_dense_tensor(rewritten, inputs[0].shape[-2], inputs[1].shape[-2])
    return rewritten


def has_dense_tensor(rewritten, queries=N, keys=N):
    fakes = (node.meta.get("example_value") for node in rewritten.graphs[-1].graph.nodes)
    tensors = (x for x in fakes if isinstance(x, torch.Tensor) and x.ndim > 1 and any(x.stride()))
    return any(tuple(x.shape[-2:]) == (queries, keys) for x in tensors)


def assert_declined(function, *inputs, reason, **options):
    rewritten = rewritten_like_eager(function, *inputs, **options)
    assert "fxfuse.window_attention" not in rewritten.graphs[-1].code
    assert reason in rewritten.reasons(KIND)


BANDS = {
    "from i-2 to i+2": near,
    "from i-5 to i+1": lambda q, k: ones(q, k, dtype=torch.bool).tril(1).triu(-5),
    "from i-3 to i": lambda q, k: (ones(q, k).tril() - ones(q, k).tril(-4)) > 0,
    "from i-1 to i+3": lambda q, k: ~(ones(q, k).triu(4) + ones(q, k).tril(-2)).bool(),
    "from i-4 to i": lambda q, k: ones(q, k).bool().tril() ^ ones(q, k).bool().tril(-5),
    "from i+2 to i+5": lambda q, k: (2 * distance(q, k) > 3) & (distance(q, k) <= 5),
    "from i-6 to i+6, 3 apart": lambda q, k: near(q, k, 7) & (distance(q, k) % 3 == 0),
    "from i-10 to i+10, 5 apart": lambda q, k: near(q, k, 12) & (distance(q, k).abs() % 5 == 0),
    "from i-3 to i+3, 2 apart": lambda q, k: near(q, k, 4) & (distance(q, k) % 2 == 1),
    "up to i": lambda q, k: distance(q, k) <= 0,
    "from i-1": lambda q, k: distance(q, k) >= -1,
    "from i-2 to i+2, less padding": lambda q, k: near(q, k) & (torch.arange(k.shape[-2]) < 15),
}


@pytest.mark.parametrize("keys", BANDS)
def test_bands(keys):
    rewritten = assert_fused(lambda q, k, v: attend(q, k, v, BANDS[keys](q, k), LOWEST), *qkv())
    assert rewritten.findings.rewrites[0].summary == f"attention to the keys {keys}"


def in_place(q, k, v, visible):
    scores = q @ k.mT
    scores *= 0.5
    scores.masked_fill_(~visible, LOWEST)
    return scores.softmax(-1) @ v


def by_baddbmm(q, k, v, visible):
    mask = additive(visible, LOWEST).expand(2, 4, N, N).flatten(0, 1)
    scores = torch.baddbmm(mask, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=0.3)
    return torch.bmm(scores.softmax(2), v.flatten(0, 1))


def keys_first(q, k, v, visible):
    scores = torch.einsum("bhid,bhjd->bjih", q * 0.7, k * 0.7)
    weights = scores.masked_fill(~visible.permute(0, 3, 2, 1), LOWEST).softmax(1)
    return torch.einsum("bhje,bjih->bihe", v, F.dropout(weights, 0.5, training=False))


def inverted_twice(q, k, v, visible):
    inverted = 1.0 - visible.float()
    return (q @ k.mT + inverted.masked_fill(inverted.bool(), LOWEST)).softmax(-1) @ v


def less_the_maximum(q, k, v, visible):
    scores = (q @ k.mT).masked_fill(~visible, LOWEST)
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


SPELLINGS = {
    "filled_minimum": lambda q, k, v, m: attend(q, k, v, m, LOWEST),
    "filled_inf": attend,
    "added_minimum": lambda q, k, v, m: (q @ k.mT * 0.3 + additive(m, LOWEST)).softmax(-1) @ v,
    "added_inf": lambda q, k, v, m: (additive(m) + q @ k.mT).softmax(-1) @ v,
    "where": lambda q, k, v, m: torch.where(m, q @ k.mT, torch.tensor(LOWEST)).softmax(-1) @ v,
    "subtracted": lambda q, k, v, m: (q @ k.mT - (1 - m.float()) * -LOWEST).softmax(-1) @ v,
    "scaled_after": lambda q, k, v, m: ((q @ k.mT).masked_fill(m == 0, LOWEST) / 3).softmax(-1) @ v,
    "multiply_and_sum": lambda q, k, v, m: (
        (q[..., None, :] * k[..., None, :, :]).sum(-1).masked_fill(~m, LOWEST).softmax(-1) @ v
    ),
    "zeroed": lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -INF).softmax(-1).masked_fill(~m, 0) @ v,
    "nan_to_num": lambda q, k, v, m: (q @ k.mT).masked_fill(~m, -INF).softmax(-1).nan_to_num() @ v,
    "sdpa_boolean": lambda q, k, v, m: sdpa(q, k, v, m, scale=0.3),
    "sdpa_inf": lambda q, k, v, m: sdpa(q, k, v, additive(m)),
    **{f.__name__: f for f in (in_place, by_baddbmm, keys_first, inverted_twice, less_the_maximum)},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_with_queries_that_see_no_key(spelling):
    def function(q, k, v, keep):
        return SPELLINGS[spelling](q, k, v, near(q, k) & keep[:, None, None])

    assert_fused(function, *qkv(), padding())


@pytest.mark.parametrize(
    "make",
    [
        lambda x, n: x.repeat_interleave(n, 1),
        lambda x, n: x.repeat(1, n, 1, 1),
        lambda x, n: x[:, :, None].expand(-1, -1, n, -1, -1).flatten(1, 2),
    ],
)
def test_repeated_key_heads_are_not_copied(make):
    rewritten = assert_fused(lambda q, k, v: attend(q, make(k, 2), make(v, 2), near(q, k)), *qkv(key_heads=2))
    (call,) = (node for node in rewritten.graphs[-1].graph.nodes if "fxfuse.window" in str(node.target))
    assert [x.meta["example_value"].shape[1] for x in call.args[:3]] == [4, 2, 2]


def test_grouped_and_broadcast_heads_without_repeats():
    assert_fused(lambda q, k, v: sdpa(q, k, v, near(q, k), enable_gqa=True), *qkv(key_heads=2))
    assert_fused(lambda q, k, v: attend(q, k, v, near(q, k)), *qkv(key_heads=1))
    assert_fused(lambda q, k, v: attend(q, k, v, near(q, k)), *(x[0, 0] for x in qkv()))


def test_padding_from_lengths_and_two_tensors():
    def function(q, k, v, lengths, tokens):
        hidden = (torch.arange(N) >= lengths[:, None])[:, None, None].expand(-1, 4, N, -1)
        scores = (q @ k.mT).masked_fill(hidden, LOWEST).masked_fill(tokens[:, :, None] == 0, LOWEST)
        return scores.masked_fill(~near(q, k), LOWEST).softmax(-1) @ v

    assert_fused(function, *qkv(), torch.tensor([N, 11]), torch.randint(3, (2, 4, N)))


def test_a_learned_scale_for_each_head():
    def function(q, k, v, temperature):
        return (q @ k.mT / temperature).masked_fill(~near(q, k), -INF).softmax(-1) @ v

    assert_fused(function, *qkv(), torch.rand(4, 1, 1) + 0.5)


def test_one_mask_for_many_layers_and_a_write_to_its_padding():
    def function(q, k, v, keep):
        with torch.no_grad():
            mask = additive(near(q, k) & keep[:, None, None], LOWEST)
        keep.logical_not_()
        for _ in range(3):
            q = (q @ k.mT + mask).softmax(-1) @ k
        return q

    assert_fused(function, *qkv(), padding(), count=3)


def test_a_mask_with_another_reader_stays():
    def function(q, k, v):
        visible = near(q, k)
        return attend(q, k, v, visible), visible

    assert rewritten_like_eager(function, *qkv()).kinds == [KIND]


def test_in_a_checkpoint():
    def function(q, k, v):
        return checkpoint(lambda *xs: attend(*xs, near(*xs[:2])), q, k, v, use_reentrant=False)

    assert rewritten_like_eager(function, *qkv()).kinds == [KIND]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes(dtype):
    def function(q, k, v):
        scores = q @ k.mT + additive(near(q, k), torch.finfo(dtype).min, dtype)
        return scores.softmax(-1, dtype=torch.promote_types(dtype, torch.float32)).to(dtype) @ v

    assert_fused(function, *qkv(dtype=dtype))


@pytest.mark.parametrize("spelling", ["added_minimum", "sdpa"])
def test_autocast(spelling):
    """It rounds fp32's minimum to -inf for SDPA, but not for a sum."""
    ending = SPELLINGS.get(spelling, lambda q, k, v, m: sdpa(q, k, v, additive(m, LOWEST)))

    def function(q, k, v, keep):
        with torch.autocast("cpu", torch.bfloat16):
            return ending(q, k, v, near(q, k) & keep[:, None, None])

    assert_fused(function, *qkv(), padding(), gradients=False)


def test_twenty_lengths_with_a_cache():
    def function(q, k, v, keep):
        behind = k.shape[-2] - q.shape[-2] - distance(q, k)
        visible = (behind >= 0) & (behind < 4) & keep[:, None, None]
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, LOWEST).softmax(-1) @ v

    rewritten = Rewritten(function)
    for n in range(8, 28):
        inputs = *qkv(n, n + 2 + n % 5), padding(n + 2 + n % 5)
        assert_close(rewritten(*inputs), function(*inputs))
    assert rewritten.kinds == [KIND] * len(rewritten.graphs) and len(rewritten.graphs) <= 2


def test_every_size_and_the_reach_symbolic():
    def function(q, k, v, reach, scale):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = (q @ k.mT * scale).masked_fill(~near(q, k, reach), -INF)
        return (scores / math.sqrt(q.shape[-1])).softmax(-1) @ v

    rewritten = Rewritten(function, dynamic=True)
    for n, reach in (24, 5), (17, 6), (9, 30):
        assert_like_eager(function, rewritten, *qkv(n, key_heads=2), reach, 0.7)
    assert rewritten.kinds == [KIND] * len(rewritten.graphs) and len(rewritten.graphs) == 1


NOT_BANDS = {
    "two_bands": (lambda q, k, keep: near(q, k, 1) | (distance(q, k) == 9), "not one evenly spaced band"),
    "sinks": (lambda q, k, keep: near(q, k) | (torch.arange(N) < 2), "not one evenly spaced band"),
    "global": (lambda q, k, keep: near(q, k) | ~keep[1], "not one evenly spaced band"),
    "blocks": (
        lambda q, k, keep: torch.arange(N) // 5 == torch.arange(N)[:, None] // 5,
        "more than the distance",
    ),
    "slanted": (lambda q, k, keep: torch.arange(N) <= 2 * torch.arange(N)[:, None], "more than the distance"),
    "mirrored": (lambda q, k, keep: near(q, k).flip(0), "more than the distance"),
    "by_head": (lambda q, k, keep: near(q, k, torch.arange(4)[:, None, None]), "more than the distance"),
    "queries": (lambda q, k, keep: near(q, k) & keep[1, :, None], "differ from query to query"),
}


@pytest.mark.parametrize("name", NOT_BANDS)
def test_masks_that_are_no_band(name):
    mask, reason = NOT_BANDS[name]
    assert_declined(
        lambda q, k, v, keep: attend(q, k, v, mask(q, k, keep), LOWEST), *qkv(), padding(), reason=reason
    )


def test_a_mask_from_values_is_no_near_miss():
    rewritten = rewritten_like_eager(
        lambda q, k, v: attend(q, k, v, q[..., :1] > k[..., None, :, 0], LOWEST), *qkv(), attention=True
    )
    assert rewritten.kinds == ["attention"] and not rewritten.reasons(KIND)


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_the_result_is_stored_as_the_queries_are_and_is_not_copied(kernels):
    def layer(q, k, v):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, near(q, k)).transpose(1, 2).flatten(2).sin()

    inputs = [torch.randn(2, N, 4, 16) for _ in "qkv"]
    rewritten = rewritten_like_eager(layer, *inputs, kernels=kernels)
    (call,) = (x for x in rewritten.graphs[-1].graph.nodes if "window_attention" in str(x.target))
    assert call.args[-2:] == (False, True) and call.meta["example_value"][0].transpose(1, 2).is_contiguous()


def two_masks(q, k, v, keep):
    scores = q @ k.mT + additive(near(q, k), LOWEST) + additive(keep, LOWEST)
    return scores.softmax(-1) @ v


def returns_scores(q, k, v, keep):
    scores = q @ k.mT
    return scores.masked_fill(~near(q, k), -INF).softmax(-1) @ v, scores


NEAR_MISSES = {
    "-10000 may not hide a key": lambda q, k, v, keep: attend(q * 1e4, k, v, near(q, k), -1e4),
    "masked otherwise": lambda q, k, v, keep: weights_of(q, k, near(q, k)).masked_fill(~keep, 0) @ v,
    "hidden in several ways": two_masks,
    "also reads the scores": returns_scores,
    "SDPA's kernels differ": lambda q, k, v, keep: sdpa(q, k, v, additive(near(q, k) & keep, LOWEST)),
    "SDPA itself gives its random numbers": lambda q, k, v, keep: sdpa(q, k, v, near(q, k), dropout_p=0.3),
    "padded or rearranged": lambda q, k, v, keep: attend(q, k, v, near(q, k) & F.pad(keep[..., :-1], (1, 0))),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses(reason):
    assert_declined(NEAR_MISSES[reason], *qkv(), padding()[:, None, None], reason=reason)


def test_fp16_minimum_does_not_absorb_scores():
    def function(q, k, v, keep):
        mask = additive(near(q, k) & keep[:, None, None], torch.finfo(q.dtype).min, q.dtype)
        return (q @ k.mT * 16 + mask).softmax(-1) @ v

    assert_declined(function, *qkv(dtype=torch.float16), padding(), reason="fp16's minimum", gradients=False)


def test_deliberate_rounding_stays():
    def function(q, k, v):
        return (q @ k.mT).bfloat16().float().masked_fill(~near(q, k), -INF).softmax(-1) @ v

    assert KIND not in rewritten_like_eager(function, *qkv()).kinds


def test_a_softmax_over_the_queries_is_not_one_over_the_keys():
    def function(q, k, v):
        return (q @ k.mT).masked_fill(~BANDS["from i-5 to i+1"](q, k), -INF).softmax(-2) @ v

    assert "fxfuse.window_attention" not in rewritten_like_eager(function, *qkv()).graphs[-1].code


def assert_banded(function, *inputs, ops, note, **options):
    rewritten = rewritten_like_eager(function, *inputs, **options)
    assert set(rewritten.kinds) == {KIND}, rewritten.reasons(KIND)
    assert [op for op in ("band_scores", "band_apply") if op in rewritten.graphs[-1].code] == ops
    assert note in rewritten.findings.rewrites[-1].notes[0]
    return rewritten


def weights_of(q, k, visible, fill=LOWEST):
    return (q @ k.mT).masked_fill(~visible, fill).softmax(-1)


def test_dropout_draws_the_same_numbers():
    def function(q, k, v):
        return F.dropout(weights_of(q, k, BANDS["from i-6 to i+6, 3 apart"](q, k)), 0.3) @ v

    assert_banded(function, *qkv(), ops=["band_scores", "band_apply"], note="dropout is active")


def test_weights_that_the_caller_reads():
    def function(q, k, v, keep):
        weights = weights_of(q, k, near(q, k) & keep[:, None, None])
        return weights @ v, weights

    rewritten = assert_banded(function, *qkv(), padding(), ops=["band_scores"], note="reads the weights")
    assert_like_eager(function, rewritten, *qkv(17), padding(17))  # with a symbolic length
    assert "band_scores" in rewritten.graphs[-1].code


@pytest.mark.parametrize("adds", [False, True])
def test_capped_scores(adds):
    def function(q, k, v, keep):
        scores, visible = (q @ k.mT / 3).tanh() * 2, near(q, k) & keep[:, None, None]
        scores = scores + additive(visible, LOWEST) if adds else scores.masked_fill(~visible, LOWEST)
        return scores.softmax(-1) @ v

    inputs = *qkv(key_heads=1), padding()
    both = ["band_scores", "band_apply"]
    assert not has_dense_tensor(assert_banded(function, *inputs, ops=both, note="tanh", gradients=not adds))
    if adds:
        assert_declined(function, *inputs, reason="would send gradients to every key")


def test_a_bias():
    def function(q, k, v, bias):
        return (q @ k.mT + (bias / -2).masked_fill(~near(q, k), -INF)).softmax(-1) @ v

    def finite(q, k, v, bias):
        return (q @ k.mT + bias).masked_fill(~near(q, k), LOWEST).softmax(-1) @ v

    inputs = *qkv(), torch.randn(4, N, N)
    assert_banded(function, *inputs, ops=["band_scores", "band_apply"], note="a bias")
    assert_declined(finite, *inputs, reason="may outweigh a finite mask")


def test_without_force_only_long_sequences_gain():
    def function(q, k, v):
        return attend(q, k, v, near(q, k))

    assert_declined(function, *qkv(), reason="no clear gain", force=False)
    assert_fused(function, *qkv(512), force=False, gradients=False)


def test_a_mask_of_many_regions_is_declined_before_its_conditions_multiply():
    def swin(q, k, v):
        regions, cuts = torch.zeros(4, 6), (slice(0, -3), slice(-3, -1), slice(-1, None))
        for number, (rows, columns) in enumerate((rows, columns) for rows in cuts for columns in cuts):
            regions[rows, columns] = number
        apart = regions.view(N, 1) - regions.view(1, N)
        mask = apart.masked_fill(apart != 0, -100.0).masked_fill(apart == 0, 0.0)
        return (q @ k.mT + mask + mask).softmax(-1) @ v

    assert "too many regions" in rewritten_like_eager(swin, *qkv()).reasons(KIND)


def test_weights_that_are_truncated_to_integers():
    def function(q, k, v):
        return weights_of(q, k, near(q, k)).long() @ (v * 9).long()

    assert "fxfuse.window_attention" not in rewritten_like_eager(function, *qkv()).graphs[-1].code


def row_by_row(hidden=False, visible=True, step=1, lead=()):
    mask = torch.full((*lead, N, N), hidden)
    for row in range(N):
        mask[..., row, max(row - 2 * step, row % step) : row + step + 1 : step] = visible
    return mask


def by_diagonals():
    mask = torch.zeros(N, N)
    for offset in range(-2, 2):
        mask.diagonal(offset).fill_(1)
    return mask


def scattered():
    columns = (torch.arange(N)[:, None] + torch.arange(-2, 2)).clamp(0, N - 1)
    return torch.zeros(N, N).scatter_(1, columns, 1.0)


CONSTANT_MASKS = {
    "rows": lambda q, k, v: attend(q, k, v, row_by_row()),
    "rows_dilated": lambda q, k, v: sdpa(q, k, v, row_by_row(step=3, lead=(2, 1))),
    "rows_added": lambda q, k, v: (q @ k.mT + row_by_row(-INF, 0.0)).softmax(-1) @ v,
    "rows_of_numbers": lambda q, k, v: attend(q, k, v, row_by_row(0, 1)[None] != 0),
    "diagonals": lambda q, k, v: attend(q, k, v, by_diagonals() > 0),
    "scattered": lambda q, k, v: attend(q, k, v, scattered().bool()),
    "squared": lambda q, k, v: attend(q, k, v, distance(q, k) ** 2 <= 4),
}


@pytest.mark.parametrize("name", CONSTANT_MASKS)
def test_a_constant_mask_is_read_off_its_values(name):
    assert "setitem" not in assert_fused(CONSTANT_MASKS[name], *qkv()).graphs[-1].code


@pytest.mark.parametrize("change", ["one_entry", "one_sequence", "an_input", "random"])
def test_a_filled_mask_that_is_no_constant_band(change):
    def function(q, k, v):
        mask = row_by_row(lead=(2, 1))
        if change == "one_entry":
            mask[..., 9, 20] = True
        elif change == "one_sequence":
            mask[1, 0].diagonal(5).fill_(True)
        else:
            mask[0, 0].diagonal(1).copy_(
                (q[0, 0, 1:, 0] if change == "an_input" else torch.randn(N - 1)) > -9
            )
        return attend(q, k, v, mask)

    assert KIND not in rewritten_like_eager(function, *qkv()).kinds


def test_a_filled_mask_is_read_as_it_is_at_each_use():
    def function(q, k, v):
        mask = row_by_row()
        first = sdpa(q, k, v, mask)
        mask.diagonal(2).fill_(True)
        return first, sdpa(q, k, v, mask)

    assert_fused(function, *qkv(), count=2)


@pytest.mark.parametrize(
    "mask",
    [
        lambda q, k: additive(near(q, k, 5 / 2)),
        lambda q, k: additive((distance(q, k).float() > -3.5) & (distance(q, k) < 0.5)),
        lambda q, k: ones(q, k).tril().triu(-3).log(),
    ],
)
def test_fractions_and_logarithms_hold_for_every_length(mask):
    def function(q, k, v):
        return (q @ k.mT + mask(q, k)).softmax(-1) @ v

    rewritten = Rewritten(function)
    for n in 24, 17, 9:
        assert_like_eager(function, rewritten, *qkv(n))
    assert rewritten.kinds == [KIND] * 2


def test_the_maximum_may_be_subtracted_before_the_mask():
    def shifted(scores):
        return scores - scores.amax(-1, keepdim=True).detach()

    def function(q, k, v, keep):
        return shifted(q @ k.mT).masked_fill(~(near(q, k) & keep), LOWEST).softmax(-1) @ v

    def capped(q, k, v, keep):
        return shifted(q @ k.mT).tanh().masked_fill(~near(q, k), LOWEST).softmax(-1) @ v

    def between_masks(q, k, v, keep):
        scores = shifted((q @ k.mT).masked_fill(~keep, LOWEST))
        return scores.masked_fill(~near(q, k), LOWEST).softmax(-1) @ v

    inputs = *qkv(), (padding() & torch.tensor([[True], [False]]))[:, None, None]
    assert_fused(function, *inputs)
    assert not any(KIND in rewritten_like_eager(each, *inputs).kinds for each in (capped, between_masks))


def test_float8_keys_and_weights():
    def function(q, k, v):
        return attend(q, k.to(torch.float8_e4m3fn).float(), v, near(q, k))

    def rounded_weights(q, k, v):
        return weights_of(q, k, near(q, k)).to(torch.float8_e4m3fn).float() @ v

    assert_fused(function, *qkv(), gradients=False)
    rewritten = rewritten_like_eager(rounded_weights, *qkv(), gradients=False)
    assert "fxfuse.window_attention" not in rewritten.graphs[-1].code


@pytest.mark.parametrize(
    ("lower", "trains", "calls_sdpa"),
    [("inductor", True, True), ("eager", False, True), ("eager", True, False)],
)
def test_plain_causal_attention_becomes_torchs_own(lower, trains, calls_sdpa):
    """Eager lowering keeps the op for training, since SDPA has no second derivative."""

    def causal(q, k, v):
        i = torch.arange(q.shape[-2])
        return (q @ k.mT / 3).masked_fill(i[:, None] < i, -torch.inf).softmax(-1) @ v

    rewritten = rewritten_like_eager(
        causal, *(torch.randn(2, 3, 20, 8) for _ in range(3)), gradients=trains, lower=lower
    )
    assert [x.implementation for x in rewritten.findings.rewrites] == ["causal SDPA (PyTorch)"]
    assert ("fxfuse" not in rewritten.graphs[-1].code) == calls_sdpa


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize(
    "hidden", [lambda gap: gap < -30, lambda gap: gap > 30, lambda gap: (gap < -30) | (gap % 2 == 1)]
)
def test_an_open_window_holds_on_both_sides_of_its_bound(hidden, dynamic):
    def function(q, k, v):
        return attend(q, k, v, ~hidden(distance(q, k)))

    rewritten = Rewritten(function, dynamic=dynamic)
    for length in (50, 31, 12, 5):
        assert_like_eager(function, rewritten, *qkv(length))
    assert rewritten.kinds[0] == KIND and len(rewritten.graphs) == (1 if dynamic else 4)


def test_an_open_window_may_have_a_symbolic_bound():
    def function(q, k, v, bound):
        return attend(q, k, v, distance(q, k) <= bound, torch.finfo(q.dtype).min)

    rewritten = Rewritten(function, dynamic=True)
    for length, bound in ((N, 3), (6, 40), (N, -3), (7, -30), (N, 0)):
        assert_like_eager(function, rewritten, *qkv(length), bound)
    assert rewritten.kinds == [KIND] * len(rewritten.graphs)


@pytest.mark.parametrize("reads_weights", [False, True])
def test_nan_to_num_clears_a_row_that_a_bias_hides(reads_weights):
    def function(q, k, v, bias):
        weights = (q @ k.mT + bias[:, None, None]).masked_fill(~near(q, k), -INF).softmax(-1)
        return weights.nan_to_num(0.0) @ v, weights if reads_weights else None

    assert KIND in rewritten_like_eager(function, *qkv(), padding().float().log(), gradients=False).kinds


@pytest.mark.parametrize("visible", [near, BANDS["up to i"]])
def test_nan_to_num_clears_a_query_of_nan_but_no_value(visible):
    def function(q, k, v):
        return SPELLINGS["nan_to_num"](q, k, v, visible(q, k))

    q, k, v = qkv()
    q[0, 1, 5] = math.nan
    assert_fused(function, q, k, v, gradients=False)
    v[1, 2, 3, 0] = math.nan
    assert Rewritten(function)(q, k, v)[1, 2, 3, 0].isnan()


@pytest.mark.parametrize("kernels", ["torch", "triton"])
@pytest.mark.parametrize("depth", [3, 4])
def test_a_hidden_key_may_be_nan(depth, kernels, device):
    def function(q, k, v, real):
        k = k / k.norm(dim=-1, keepdim=True)
        return attend(q, k, v, near(q, k).to(device) & real[:, None, None], LOWEST)

    q, k, _ = qkv()
    inputs = q, k * padding()[:, None, :, None], torch.randn(2, 4, N, depth), padding()
    assert_fused(function, *(x.to(device) for x in inputs), gradients={2}, kernels=kernels)


def test_a_cap_over_a_divisor_that_may_be_zero_stays():
    def function(q, k, v, by):
        return (q @ k.mT / by).tanh().masked_fill(~near(q, k), -INF).softmax(-1) @ v

    assert (
        KIND
        not in rewritten_like_eager(function, *qkv(), torch.arange(N)[:, None] % 2, gradients=False).kinds
    )


@pytest.mark.parametrize("decay", [lambda gap, bias: gap * -0.3, lambda gap, bias: bias + gap])
def test_a_bias_from_a_difference_of_large_times_does_not_cancel(decay):
    def function(q, k, v, times, bias):
        scores = q @ k.mT + decay(times[:, None] - times, bias)
        return scores.masked_fill(~near(q, k), -INF).softmax(-1) @ v

    rewritten = rewritten_as_accurately(function, *qkv(), 1e4 + torch.randn(N), torch.randn(N))
    assert rewritten.kinds == [KIND]

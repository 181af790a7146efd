import einops
import einx
import pytest
import torch
import torch.nn.functional as F
from torch import einsum

from tests.passes.harness import Rewritten, assert_like_eager, rewritten_like_eager

N, J, M, C, E, Z = 7, 6, 3, 5, 4, 2


def inputs(dtype=torch.float64, n=N):
    shapes = (2, n, M, C), (2, J, M, E), (Z, C * E), (Z,)
    return *(torch.randn(shape, dtype=dtype) for shape in shapes), torch.rand(2, n, J, 1, dtype=dtype) + 1


def outer(a, b):
    return einsum("...imc,...jme->...ijce", a, b)


def flat(a, b):
    return outer(a, b).flatten(-2)


def by_matmul(a, b):
    product = a.transpose(2, 3).flatten(1, 2) @ b.transpose(1, 2).flatten(2)
    return product.unflatten(1, (-1, C)).unflatten(-1, (J, E)).transpose(2, 3).flatten(-2)


def scaled_in_place(a, b, w, bias, count):
    product = flat(a, b)
    product /= count.detach()
    return F.linear(product, w, bias)


def channel_chunks(a, b, w, bias, count, size=2):
    total = 0
    for at in range(0, C, size):
        total = total + (flat(a[..., at : at + size], b) / count) @ w[:, at * E : (at + size) * E].T
    return total + bias


def accumulated(a, b, w, bias, count):
    total = a.new_zeros(2, N, J, Z)
    for channel in range(C):
        total += einsum("bim,bjme->bije", a[..., channel], b) @ w.view(Z, C, E)[:, channel].T
    return total


def row_chunks(a, b, w, bias, count, size=3):
    rows = [slice(at, at + size) for at in range(0, N, size)]
    return torch.cat([F.linear(by_matmul(a[:, r], b), w, bias) / count[:, r] for r in rows], 1)


def filled(a, b, w, bias, count, starts=(0, 3, 6), size=3):
    """As OpenFold's `chunk_layer` does."""
    out = None
    for at in starts:
        chunk = F.linear(flat(a[:, at : at + size], b), w, bias)
        out = chunk.new_zeros(2, N, J, Z) if out is None else out
        out[:, at : at + size] = chunk
    return out


def filled_by_columns(a, b, w, bias, count):
    out = torch.empty(2, N, J, Z, dtype=a.dtype)
    for j in reversed(range(J)):
        out[:, :, j] = F.linear(einsum("bimc,bme->bice", a, b[:, j]).flatten(2), w)
    return out


def by_einx(a, b, w, bias, count):
    product = einx.divide("b i j c e, b i j", outer(a, b), count[..., 0])
    return F.linear(einx.multiply("b i j k, b i", product.flatten(-2), count[:, :, 0, 0]), w, bias)


SPELLINGS = {
    "filled": filled,
    "filled_then_divided": lambda *inputs: filled(*inputs).view(2, 1, N, J, Z) / inputs[-1][:, None],
    "filled_by_columns": filled_by_columns,
    "einx": by_einx,
    "flatten": lambda a, b, w, bias, n: F.linear(flat(a, b), w, bias),
    "swapped": lambda a, b, w, bias, n: F.linear(einsum("xqsv,xpsu->xpquv", b, a).flatten(3), w),
    "channels_swapped": lambda a, b, w, bias, n: F.linear(outer(a, b).mT.reshape(2, N, J, -1), w, bias),
    "pairs_swapped": lambda a, b, w, bias, n: F.linear(flat(a, b).transpose(1, 2), w, bias),
    "einops": lambda a, b, w, bias, n: F.linear(einops.rearrange(outer(a, b), "... c e -> ... (c e)"), w),
    "matmul": lambda a, b, w, bias, n: by_matmul(a, b) @ w.T + bias,
    "addmm": lambda a, b, w, bias, n: torch.addmm(bias, flat(a, b).reshape(-1, C * E), w.T),
    "second_einsum": lambda a, b, w, bias, n: einsum("bijce,zce->bijz", outer(a, b), w.view(Z, C, E)),
    "one_einsum": lambda a, b, w, bias, n: einsum("bimc,bjme,zce->bijz", a, b, w.view(Z, C, E)),
    "tensordot": lambda a, b, w, bias, n: torch.tensordot(outer(a, b), w.T.reshape(C, E, Z)),
    "divided_before": lambda a, b, w, bias, n: F.linear(flat(a, b) / (n + 1e-3), w, bias),
    "divided_after": lambda a, b, w, bias, n: F.linear(flat(a, b), w, bias) / n,
    "divided_by_number": lambda a, b, w, bias, n: F.linear(flat(a, b) / M, w, bias),
    "masked": lambda a, b, w, bias, n: F.linear(flat(a, b) * (n > 1.5) / n, w, bias),
    "scaled_in_place": scaled_in_place,
    "multiply_and_sum": lambda a, b, w, bias, n: F.linear(
        (a[:, :, None, :, :, None] * b[:, None, :, :, None, :]).sum(3).flatten(-2), w, bias
    ),
    "flatten_then_mean": lambda a, b, w, bias, n: F.linear(
        (a[:, :, None, :, :, None] * b[:, None, :, :, None, :]).flatten(-2).mean(3), w, bias
    ),
    "no_depth": lambda a, b, w, bias, n: F.linear(
        (a[:, :, None, 0, :, None] * b[:, None, :, 0, None, :]).flatten(-2), w, bias
    ),
    "one_output": lambda a, b, w, bias, n: F.linear(flat(a, b), w[:1], bias[:1]),
    "row_chunks": row_chunks,
    "single_rows": lambda a, b, w, bias, n: torch.stack(
        [F.linear(einsum("bmc,bjme->bjce", row, b).flatten(2), w, bias) for row in a.unbind(1)], 1
    ),
    "column_chunks": lambda a, b, w, bias, n: torch.cat(
        [F.linear(flat(a, part), w, bias) for part in b.split(4, 1)], 2
    ),
    "rows_joined_first": lambda a, b, w, bias, n: F.linear(
        torch.cat([flat(part, b) for part in a.split(3, 1)], 1) / n, w, bias
    ),
    "channels_joined_first": lambda a, b, w, bias, n: F.linear(
        torch.cat([flat(part, b) for part in a.split(2, -1)], -1), w, bias
    ),
    "channel_chunks": channel_chunks,
    "accumulated": accumulated,
    "depth_chunks": lambda a, b, w, bias, n: F.linear(
        sum(flat(x, y) for x, y in zip(a.split(2, 2), b.split(2, 2))) / n, w, bias
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_call(name):
    rewritten = rewritten_like_eager(SPELLINGS[name], *inputs())
    assert rewritten.kinds == ["outer_linear"]
    assert rewritten.largest_tensor() < 2 * N * J * C * E / 4


def written_through_a_view(a, b, w, bias, n):
    product = flat(a, b)
    product[..., :5].clamp_(min=0)
    return F.linear(product, w)


def read_twice(a, b, w, bias, n):
    product = outer(a, b)
    return F.linear(product.flatten(-2), w), product.amax((-1, -2))


@pytest.mark.parametrize(
    "function, reason",
    [
        (lambda a, b, w, bias, n: F.linear(F.layer_norm(flat(a, b), [C * E]), w), "layer_norm lies between"),
        (lambda a, b, w, bias, n: F.linear(F.dropout(flat(a, b), 0.5), w), "dropout lies between"),
        (lambda a, b, w, bias, n: F.linear(flat(a, b).float().double(), w), "rounds the outer product"),
        (written_through_a_view, "clamp lies between"),
        (read_twice, "also read by amax"),
    ],
)
def test_a_near_miss_is_declined_with_its_reason(function, reason):
    rewritten = rewritten_like_eager(function, *inputs())
    assert "outer_linear" not in rewritten.kinds
    assert reason in rewritten.reasons("outer_linear")


@pytest.mark.parametrize(
    "chunk",
    [
        lambda a, b, w, bias, k: F.linear(flat(a, b * (k + 1)), w, bias),
        lambda a, b, w, bias, k: F.linear(flat(a, b), w.roll(k, 0), bias),
        lambda a, b, w, bias, k: F.linear(flat(a, b), w, bias * (k + 1)),
        lambda a, b, w, bias, k: F.linear(flat(a, b), w, bias if k else None),
    ],
)
def test_chunks_that_differ_stay_separate_calls(chunk):
    def function(a, b, w, bias, n):
        return torch.cat([chunk(part, b, w, bias, k) for k, part in enumerate(a.split(4, 1))], 1)

    assert rewritten_like_eager(function, *inputs()).kinds == ["outer_linear"] * 2


@pytest.mark.parametrize(("starts", "size"), [((0, 4), 3), ((0, 2, 6), 3), ((0, 0, 6), 3), ((0, 3, 3), 4)])
def test_slices_with_a_gap_or_an_overlap_stay_separate_calls(starts, size):
    rewritten = rewritten_like_eager(lambda *x: filled(*x, starts, size), *inputs())
    assert len(rewritten.kinds) == len(starts) and "outer_linear" in rewritten.kinds


def test_a_read_between_the_slices_keeps_them_apart():
    def function(a, b, w, bias, n):
        out = a.new_zeros(2, N, J, Z)
        out[:, :4] = F.linear(flat(a[:, :4], b), w)
        so_far = out.sum()
        out[:, 4:] = F.linear(flat(a[:, 4:], b), w)
        return out, so_far

    assert rewritten_like_eager(function, *inputs()).kinds == ["outer_linear"] * 2


def test_a_write_between_chunks_keeps_them_apart():
    def function(a, b, w, bias, n):
        first = F.linear(flat(a[:, :4], b), w)
        b.mul_(2)
        return torch.cat([first, F.linear(flat(a[:, 4:], b), w)], 1)

    assert rewritten_like_eager(function, *inputs(), gradients=False).kinds == ["outer_linear"] * 2


def test_a_kronecker_weight_is_left_to_the_planner():
    function = lambda x, left, right: F.linear(x, torch.kron(left, right))  # noqa: E731
    rewritten = rewritten_like_eager(function, torch.randn(3, 20), torch.randn(6, 5), torch.randn(7, 4))
    assert rewritten.kinds == ["contraction"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_product_in_fp32_may_return_to_the_operands_dtype(dtype):
    def function(a, b, w, bias, n):
        return F.linear((flat(a.float(), b.float()) / n).to(a.dtype), w, bias)

    assert rewritten_like_eager(function, *inputs(dtype)).kinds == ["outer_linear"]


def test_a_mean_in_fp16_does_not_overflow():
    def function(a, b, w):
        return F.linear((a[:, None, :, :, None] * b[None, :, :, None, :]).mean(2).flatten(-2), w)

    a = torch.full((3, 600, 2), 30.0, dtype=torch.float16)
    rewritten = rewritten_like_eager(function, a, a.clone(), torch.rand(2, 4).half(), gradients=False)
    assert rewritten.kinds == ["outer_linear"]


def test_autocast():
    def function(a, b, w, bias, n):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(flat(a, b) / n, w, bias).float().sum(0).bfloat16()

    arguments = inputs(torch.float32)
    assert rewritten_like_eager(function, *arguments, gradients=False).kinds == ["outer_linear"]


def test_sizes_stay_symbolic():
    function = SPELLINGS["divided_before"]
    rewritten = Rewritten(function, dynamic=True)
    for n in (7, 9, 12):
        assert_like_eager(function, rewritten, *inputs(n=n))
    assert rewritten.kinds == ["outer_linear"]


def test_without_force_only_a_gain_is_taken():
    function = SPELLINGS["flatten"]
    small = rewritten_like_eager(function, *inputs(torch.float32), force=False)
    assert "outer_linear" not in small.kinds and "no clear gain" in small.reasons("outer_linear")
    a, weight = torch.randn(64, 2, 32), torch.randn(16, 1024)
    large = rewritten_like_eager(function, a, a.clone(), weight, None, None, force=False, gradients=False)
    assert large.kinds == ["outer_linear"]


@pytest.mark.parametrize("clean, fires", [(torch.positive, True), (torch.nan_to_num, False)])
def test_a_zero_divisor_before_the_layer_gives_nan(clean, fires):
    def function(a, b, w, bias, count):
        return clean(F.linear(flat(a, b) / count.floor(), w, bias))

    *operands, count = inputs()
    rewritten = rewritten_like_eager(function, *operands, count - 0.5, gradients=False)
    assert ("outer_linear" in rewritten.kinds) == fires
    assert ("may be zero" in rewritten.reasons("outer_linear")) != fires


def test_a_symbolic_scale_may_become_zero():
    def function(a, b, w, bias, count, scale):
        return F.linear(flat(a, b) / count * scale, w, bias)

    rewritten = Rewritten(function)
    for scale in (2.0, 3.0, 0.0):
        assert_like_eager(function, rewritten, *inputs(), scale)
    assert rewritten.kinds == ["outer_linear"] * 2

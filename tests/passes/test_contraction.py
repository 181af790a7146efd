import functools
import math
import re

import einops
import opt_einsum
import pytest
import torch
import torch.nn.functional as F
from torch import einsum

import fxfuse
from fxfuse.device.meters import peak_bytes
from fxfuse.errors import MemoryBudgetError
from tests.passes.harness import Rewritten, assert_like_eager, rewritten_as_accurately, rewritten_like_eager

N, D = 24, 3


def randn(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def thin(dtype=torch.float64, n=N):
    return randn((n, D), (n, D), (n, D), dtype=dtype)


def scaled_in_place(q, k, v):
    scores = q @ k.T
    scores *= 0.5
    return scores @ v


# Each builds an N x N temporary from thin operands.
SPELLINGS = {
    "operator": lambda q, k, v: (q @ k.mT / N) @ v,
    "mm": lambda q, k, v: torch.mm(q.mm(k.t()), v),
    "bmm": lambda q, k, v: torch.bmm(torch.bmm(q[None], k.T[None]), v[None]),
    "mv": lambda q, k, v: torch.mv(q @ k.T, v[:, 0]),
    "dot": lambda q, k, v: torch.dot((q @ k.T).flatten(), (v @ q.T).flatten()),
    "inner": lambda q, k, v: torch.inner(torch.inner(q, k), v.T),
    "outer": lambda q, k, v: torch.outer(q[:, 0], k[:, 1]) @ v,
    "addmm": lambda q, k, v: torch.addmm(v, q @ k.T, v, beta=0.5, alpha=-2),
    "baddbmm": lambda q, k, v: torch.baddbmm(v[None], (q @ k.T)[None], v[None]),
    "tensordot": lambda q, k, v: torch.tensordot(torch.tensordot(q, k, ([1], [1])), v, 1),
    "multi_dot": lambda q, k, v: torch.linalg.multi_dot([q, k.T]) @ v,
    "trace": lambda q, k, v: torch.trace(q @ k.T),
    "diagonal": lambda q, k, v: (q @ k.T).diagonal().exp(),
    "sum": lambda q, k, v: (q @ k.T).sum(1),
    "multiply_and_mean": lambda q, k, v: ((q[:, None] * k).sum(-1)[..., None] * v).mean(1),
    "sublist": lambda q, k, v: einsum(einsum(q, [0, 1], k, [2, 1], [0, 2]), [0, 2], v, [2, 3]),
    "einops": lambda q, k, v: einops.einsum(einops.einsum(q, k, "i d, j d -> i j"), v, "i j, j e -> i e"),
    "split_axes": lambda q, k, v: einsum("iab,abe->ie", (q @ k.T).view(N, 4, 6), v.view(4, 6, D)),
    "row_factor": lambda q, k, v: ((q @ k.T) * v[:, :1] / (k[:, 0].abs() + 1)) @ v,
    "low_rank_weight": lambda q, k, v: F.linear(v.T, q @ k.T, q[:, 0]),
    "kron_weight": lambda q, k, v: F.linear(v.T, torch.kron(q[:12].reshape(6, 6), k[:8, :2].reshape(4, 4))),
    "sum_of_products": lambda q, k, v: (q @ k.T + v @ q.T) @ v,
    "in_place": scaled_in_place,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_loses_its_temporary(name):
    rewritten = rewritten_like_eager(SPELLINGS[name], *thin(), lower="eager")
    assert "contraction" in rewritten.kinds
    assert rewritten.largest_tensor() < N * N


def test_opt_einsum_contract():
    function = lambda q, k, v: opt_einsum.contract("id,jd->ij", q, k) @ v  # noqa: E731
    assert [x.kind for x in fxfuse.explain(function, thin(), force=True).rewrites] == ["contraction"]
    assert_like_eager(function, fxfuse.optimize(function, force=True, lower="eager"), *thin())


def test_bilinear():
    rewritten = rewritten_like_eager(F.bilinear, *randn((5, 3), (5, 4), (2, 3, 4), (2,)))
    assert rewritten.kinds == ["contraction"]


def shared(q, k, v):
    scores = q @ k.T
    return scores @ v, scores.amax()


def written_between(q, k, v):
    scores = q @ k.T
    scores[0] = 1
    return scores @ v


@pytest.mark.parametrize(
    "function",
    [
        shared,
        written_between,
        lambda q, k, v: q @ k.T,
        lambda q, k, v: (q @ k.T).relu() @ v,
        lambda q, k, v: (1 / (q @ k.T)) @ v,
        lambda q, k, v: (q @ k.T).float().double() @ v,
        lambda q, k, v: (q @ k.T).detach() @ v,
        lambda q, k, v: (q @ k.T).div(2, rounding_mode="floor") @ v,
    ],
)
def test_a_near_miss_keeps_its_temporary(function):
    assert rewritten_like_eager(function, *thin()).largest_tensor() == N * N


def test_an_operand_that_is_written_later_is_read_as_it_was():
    def function(q, k, v):
        scores = q @ k.T
        k.zero_()
        return scores @ v

    assert rewritten_like_eager(function, *thin(), gradients=False).kinds == ["contraction"]


def test_a_layer_over_broadcast_pieces_is_applied_to_each():
    def function(q, k, weight, bias):
        rows, columns = q[:, None].expand(N, N, -1), k[None].expand(N, N, -1)
        return F.linear(torch.cat([rows, columns, rows - columns], -1), weight, bias)

    rewritten = rewritten_like_eager(function, *randn((N, 8), (N, 8), (2, 24), (2,), dtype=torch.float32))
    assert rewritten.kinds == ["contraction"]
    assert rewritten.largest_tensor() == N * N * 2


@pytest.mark.parametrize(
    "look_up", [lambda table, at: F.embedding(at + 2, table), lambda table, at: table[at]]
)
def test_a_small_table_is_contracted_before_its_lookup(look_up):
    def function(q, table):
        distance = (torch.arange(N)[:, None] - torch.arange(N)).clamp(-2, 2)
        return einsum("bld,lrd->blr", q, look_up(table, distance))

    rewritten = rewritten_like_eager(function, *randn((2, N, 8), (5, 8)))
    assert rewritten.kinds == ["contraction"]
    assert rewritten.largest_tensor() == 2 * N * N


@pytest.mark.parametrize("rows, builds_weight", [(2, False), (4096, True)])
def test_a_factored_weight_is_built_only_for_a_large_batch(rows, builds_weight):
    as_factors = lambda x, a, b: (x @ a) @ b  # noqa: E731
    as_weight = lambda x, a, b: x @ (a @ b)  # noqa: E731
    tensors = randn((rows, 256), (256, 512), (512, 256), dtype=torch.float32)
    fired = [
        bool(rewritten_like_eager(function, *tensors, force=False, gradients=False).kinds)
        for function in (as_factors, as_weight)
    ]
    assert fired == [builds_weight, not builds_weight]


def test_fp16_is_reordered_in_fp32():
    q, k, v = (torch.full((N, D), x, dtype=torch.float16) for x in (1e-3, 200.0, 200.0))
    rewritten = rewritten_like_eager(lambda q, k, v: (q @ k.T) @ v, q, k, v, gradients=False)
    assert rewritten.kinds == ["contraction"]


def test_integers_stay_exact():
    q, k, v = (torch.randint(-(2**18), 2**18, (N, D)) for _ in range(3))
    assert rewritten_like_eager(lambda q, k, v: (q @ k.T) @ v, q, k, v).kinds == ["contraction"]


def test_complex_numbers():
    assert rewritten_like_eager(SPELLINGS["operator"], *thin(torch.complex128)).kinds == ["contraction"]


def test_sizes_stay_symbolic():
    function = lambda q, k, v: (q @ k.T / q.shape[0]) @ v  # noqa: E731
    rewritten = Rewritten(function, dynamic=True)
    for n in (24, 31, 5):
        assert_like_eager(function, rewritten, *thin(n=n))
    assert rewritten.kinds == ["contraction"]


def test_a_chain_of_200_products_is_one_rewrite():
    def function(matrices, vector):
        return functools.reduce(torch.matmul, matrices) @ vector

    matrices = [torch.linalg.qr(x).Q for x in randn(*[(8, 8)] * 200)]
    rewritten = rewritten_like_eager(function, matrices, *randn((8, 1)), gradients=False)
    (rewrite,) = rewritten.findings.rewrites
    assert rewrite.flops_after < rewrite.flops_before / 6


def ring(a, b, c, d):
    return einsum("ijkl,ijkl->", einsum("ija,kla->ijkl", a, b), einsum("ikb,jlb->ijkl", c, d))


def test_a_budget_holds_in_both_passes():
    tensors, budget = randn(*[(16, 16, 16)] * 4), 100_000
    rewritten = rewritten_like_eager(ring, *tensors, force=False, memory_budget=budget)
    (rewrite,) = rewritten.findings.rewrites
    assert "blocks" in rewrite.implementation and rewrite.flops_after <= 2 * rewrite.flops_before
    leaves = [x.requires_grad_() for x in tensors]
    gradients = sum(x.nbytes for x in leaves)
    assert peak_bytes(lambda: ring(*leaves).backward(), leaves[0].device) > 10 * budget
    assert (
        peak_bytes(lambda: torch.autograd.grad(rewritten(*leaves), leaves), leaves[0].device)
        <= budget + gradients
    )


def test_an_unmet_budget_gives_the_least_that_can_be_met():
    tensors = randn(*[(8, 8, 8)] * 4)
    with pytest.raises(Exception, match="memory_budget is 8 bytes") as caught:
        rewritten_like_eager(ring, *tensors, memory_budget=8)
    assert isinstance(caught.value.inner_exception, MemoryBudgetError)
    least = int(re.search(r"can meet is (\d+) bytes", str(caught.value))[1])
    assert least < math.prod((8, 8, 8, 8))
    assert rewritten_like_eager(ring, *tensors, memory_budget=least, gradients=True).kinds == ["contraction"]


def test_the_sliced_op_passes_opcheck():
    operands = [x.requires_grad_() for x in randn((6, 3), (3, 7), (7, 2))]
    labels = [0, 1, 1, 2, 2, 3, 0, 3]
    arguments = operands, labels, torch.float64, torch.float64, 200
    assert set(torch.library.opcheck(torch.ops.fxfuse.contract, arguments).values()) == {"SUCCESS"}
    assert torch.autograd.gradgradcheck(
        lambda *x: torch.ops.fxfuse.contract(list(x), *arguments[1:]), operands
    )


def test_projections_with_biases_stay_ahead_of_the_scores():
    def scores(x, wq, bq, wk, bk):
        q, k = (F.linear(x, w, b).view(8, 128, 12, 64).transpose(1, 2) for w, b in ((wq, bq), (wk, bk)))
        return (q @ k.mT * 0.125).softmax(-1)

    shapes = [8, 128, 768], *[[768, 768], [768]] * 2
    assert not fxfuse.explain(scores, [torch.empty(shape, device="meta") for shape in shapes]).rewrites


def test_a_gated_layer_on_one_token_keeps_its_matrix_vector_products():
    def gated(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = [1, 4096], [11008, 4096], [11008, 4096], [4096, 11008]
    assert not fxfuse.explain(gated, [torch.empty(shape, device="meta") for shape in shapes]).rewrites


def small_integers():
    return [torch.randint(-9, 9, (N, D)) for _ in range(3)]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (q.float() @ k.float().T / 4).long() @ v,
        lambda q, k, v: ((q * 0.3).long() @ k.T) @ v,
        lambda q, k, v: ((q / 4) @ k.float().T).sum(1, dtype=torch.int64),
    ],
)
def test_a_truncation_to_integers_stays(function):
    rewritten_like_eager(function, *small_integers())


def test_a_write_under_no_grad_keeps_the_gradient():
    def function(q, k, v):
        scores = (q @ k.T) @ v
        with torch.no_grad():
            scores *= 2
        return scores

    assert rewritten_like_eager(function, *thin()).kinds == ["contraction"]


def test_an_ignored_addend_keeps_its_zero_gradient():
    rewritten_like_eager(lambda q, k, v, w: torch.addmm(w, q @ k.T, v, beta=0), *thin(), thin()[0])


def test_take_along_dim_wraps_negative_indices():
    def function(q, table, at):
        return torch.take_along_dim(table, at, 0) @ q.T

    rewritten = rewritten_like_eager(function, *randn((2, D), (4, D)), torch.randint(-4, 4, (N, 1)))
    assert rewritten.kinds == ["contraction"]


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_layer_over_broadcast_tensors(is_whole):
    def function(q, k, weight):
        return F.linear(torch.cat(torch.broadcast_tensors(q[:, None], k), -1), weight)

    rewritten = rewritten_like_eager(function, *randn((N, 8), (N if is_whole else 1, N, 8), (2, 16)))
    assert rewritten.kinds == ["contraction"]
    assert rewritten.largest_tensor() <= N * N * (8 if is_whole else 2)


@pytest.mark.parametrize("rows, offset", [(slice(3, None), 0), (slice(2, None), 7), (slice(3), None)])
def test_as_strided_reads_beyond_a_slice(rows, offset):
    def function(q, k, v):
        return (q @ k.T @ v)[rows].flatten().as_strided((5, D), (D, 1), offset).exp()

    assert rewritten_like_eager(function, *thin()).kinds == ["contraction"]


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_a_quantised_operand_is_read_after_its_cast(dtype):
    def function(q, k, v):
        return q @ (k.detach().abs().to(dtype).T.float() * 0.5) @ v

    def rounded_between(q, k, v):
        return (q @ k.T).abs().to(dtype).float() @ v

    assert rewritten_like_eager(function, *thin(torch.float32)).kinds == ["contraction"]
    assert not rewritten_like_eager(rounded_between, *thin(torch.float32), gradients=False).kinds


def pairs(p):
    return p[:, None] - p


def far_points(dtype=torch.float32):
    return (1000 + 4 * torch.randn(64, 8)).to(dtype)


# Each takes points far from zero, and a weight.
SPREAD_OVER_A_SUM = {
    "difference": lambda p, w: F.linear(pairs(p), w),
    "negation": lambda p, w: F.linear(p[:, None] + -p, w),
    "centred": lambda p, w: F.linear((p - p.mean(0)).expand(9, -1, -1), w),
    "in a cat": lambda p, w: F.linear(torch.cat([pairs(p), -pairs(p)], -1), torch.cat([w, w.flip(0)], 1)),
    "residual": lambda p, w: (
        (p.flip(0).repeat(1, 8) - p @ torch.eye(8, dtype=p.dtype).repeat(1, 8)) @ w.repeat(4, 1)
    ),
}


@pytest.mark.parametrize(
    "dtype, autocast", [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
@pytest.mark.parametrize("name", SPREAD_OVER_A_SUM)
def test_a_map_that_is_spread_over_a_sum_does_not_cancel(name, dtype, autocast):
    function, inputs = SPREAD_OVER_A_SUM[name], (far_points(dtype), torch.randn(16, 8, dtype=dtype))
    assert rewritten_as_accurately(function, *inputs, autocast=autocast).kinds == ["contraction"]


def test_the_pieces_of_a_cat_are_added_before_they_are_rounded():
    def function(p, w):
        return F.linear(torch.cat(torch.broadcast_tensors(p[:, None], p), -1), torch.cat([w, -w], 1))

    inputs = far_points(torch.bfloat16), torch.randn(16, 8).bfloat16()
    assert rewritten_as_accurately(function, *inputs).kinds == ["contraction"]


@pytest.mark.parametrize(
    "function",
    [
        lambda p: (pairs(p) * pairs(p)).sum(-1),
        lambda p: einsum("ijd,ijd->ij", pairs(p), pairs(p.flip(1))),
        lambda p: (p.repeat(1, 4) - 1000).T @ (p.repeat(1, 4) - p.repeat(1, 4).mean(0)),
    ],
)
def test_a_product_of_two_sums_is_not_multiplied_out(function):
    rewritten = rewritten_as_accurately(function, far_points() * 30)
    assert all(x.implementation.count("] + [") <= 1 for x in rewritten.findings.rewrites)


def test_fp64_has_nothing_wider_to_spread_a_difference_in():
    assert not rewritten_like_eager(SPREAD_OVER_A_SUM["difference"], *randn((N, 8), (2, 8))).kinds


def test_a_low_rank_update_is_applied_without_widening():
    def function(x, weight, a, b):
        return F.linear(x, weight + b @ a)

    shapes = (2, 512), (512, 512), (8, 512), (512, 8)
    rewritten = rewritten_like_eager(function, *randn(*shapes, dtype=torch.float32), force=False)
    assert rewritten.kinds == ["contraction"] and "float64" not in rewritten.graphs[0].code


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_row_that_no_index_picks_reaches_no_gradient(is_batched):
    def function(q, table, at):
        table = (table / table.norm(dim=-1, keepdim=True)).detach()
        rows = (
            table.take_along_dim(at.flatten(1)[..., None], 1).view(2, N, N, -1)
            if is_batched
            else table[0][at - 5]
        )
        return einsum("bid,bijd->bij", q, rows)

    q, table = randn((2, N, 8), (2, 5, 8))
    at = torch.randint(1, 4, (2, N, N))
    at[1] += is_batched
    table[:, 0], table[0, 4], table[1, 1] = 0, 0, 0
    assert rewritten_like_eager(function, q, table, at).kinds == ["contraction"]


DIVISIONS = {
    "rows": lambda q, k, v, count: (q @ k.T / count) @ v,
    "columns": lambda q, k, v, count: (q @ k.T / count.T) @ v,
    "reciprocal": lambda q, k, v, count: (q @ k.T * (1 / count)) @ v,
    "last": lambda q, k, v, count: (q @ k.T) * (1 / count),
    "rsqrt": lambda q, k, v, count: (q @ k.T * count.rsqrt()) @ v,
}


@pytest.mark.parametrize("offset", [0, 10])
@pytest.mark.parametrize(
    "clean", [torch.nan_to_num, torch.tanh, lambda x: 1 / (x + 1), lambda x: x.where(x == x, 0)]
)
@pytest.mark.parametrize("name", DIVISIONS)
def test_a_zero_divisor_stays_where_later_code_tells_inf_from_nan(name, clean, offset):
    def function(*inputs):
        return clean(DIVISIONS[name](*inputs))

    count = torch.arange(N).double()[:, None] % (N if name == "columns" else 3)
    rewritten = rewritten_like_eager(function, *(x + offset for x in thin()), count, gradients=False)
    assert rewritten.largest_tensor() == N * N and "may be zero" in rewritten.reasons("contraction")


@pytest.mark.parametrize("clean, fires", [(torch.nan_to_num, False), (torch.sin, True)])
def test_any_factor_may_be_infinite_where_the_code_expects_that(clean, fires):
    def function(q, k, v, count):
        return clean((q @ k.T * count.log()) @ v)

    rewritten = rewritten_like_eager(
        function, *thin(), torch.arange(N).double()[:, None] % 3, gradients=False
    )
    assert (rewritten.largest_tensor() < N * N) == fires
    assert ("may be infinite" in rewritten.reasons("contraction")) != fires


def test_a_bias_that_centres_a_layer_does_not_cancel():
    def function(x, first, bias, second):
        return F.linear(F.linear(x, first, bias), second)

    first = torch.randn(512, 8)
    inputs = far_points(), first, -1000 * first.sum(1), torch.randn(4, 512)
    assert rewritten_as_accurately(function, *inputs).kinds == ["contraction"]


def test_a_reciprocal_under_autocast_is_a_divisor_too():
    function = torch.autocast("cpu")(lambda *inputs: DIVISIONS["reciprocal"](*inputs).nan_to_num(0, 1, 1))
    inputs = *thin(torch.float32), torch.arange(N).float()[:, None] % 3
    assert "may be zero" in rewritten_like_eager(function, *inputs, gradients=False).reasons("contraction")


@pytest.mark.parametrize("name", ["rows", "reciprocal", "rsqrt"])
def test_a_zero_divisor_that_moves_gives_nan(name):
    count = torch.arange(N).double()[:, None] % 3
    assert rewritten_like_eager(DIVISIONS[name], *thin(), count, gradients=False).kinds == ["contraction"]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, count: (q @ k.T / count.clamp(min=1)) @ v,
        lambda q, k, v, count: (q @ k.T * ((count > 0).sum(1, keepdim=True) + 0.1).rsqrt()) @ v,
        lambda q, k, v, count: (q @ k.T * (count.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt()) @ v,
        lambda q, k, v, count: (q @ k.T) @ v / count,
    ],
)
def test_a_divisor_that_is_never_zero_or_does_not_move_is_no_obstacle(function):
    count = torch.arange(N).double()[:, None] % 3
    rewritten = rewritten_like_eager(lambda *x: function(*x).tanh(), *thin(), count, gradients=False)
    assert rewritten.kinds == ["contraction"] and rewritten.largest_tensor() < N * N


@pytest.mark.parametrize("kind", [float, int])
@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, nan, by: torch.addmm(nan, q @ k.T, v, beta=by),
        lambda q, k, v, nan, by: torch.addmm(q, q @ k.T, v * nan, alpha=by),
        lambda q, k, v, nan, by: ((q @ k.T / by) @ v).nan_to_num(),
    ],
)
def test_a_symbolic_scalar_may_become_zero(function, kind):
    rewritten = Rewritten(function)
    for by, fill in ((2, 1.0), (3, 1.0), (-4, 1.0), (5, 1.0), (0, math.nan)):
        assert_like_eager(
            function, rewritten, *thin(), torch.full((N, D), fill).double(), kind(by), gradients=False
        )
    assert "contraction" in rewritten.kinds and len(rewritten.graphs) < 5


def test_a_lookup_by_a_list_stays():
    rewritten = rewritten_like_eager(
        lambda q, table: table[[0, 2, 1, 1, 0, 2, 2]] @ q.T, *randn((2, D), (3, D))
    )
    assert not rewritten.kinds

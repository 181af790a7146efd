"""Products with a diagonal, a one-hot or a looked-up factor, a copied operand, or several readers."""

import pytest
import torch
import torch.nn.functional as F
from torch import einsum

import fxfuse
from tests.passes.harness import rewritten_as_accurately, rewritten_like_eager

N, D, CLASSES = 24, 3, 17


def randn(*shapes, dtype=torch.float64):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def eye(n=N):
    return torch.eye(n, dtype=torch.float64)


def two_readers(w, x):
    dense = torch.diag(w.exp())
    return dense @ x, dense @ w


DIAGONALS = {
    "rows": lambda w, x: torch.diag(w) @ x,
    "columns": lambda w, x: x.T @ w.diag(),
    "both_sides": lambda w, x: w.diag() @ w.exp().diag() @ x,
    "weighted_gram": lambda w, x: x.T @ torch.diag(w) @ x,
    "batched": lambda w, x: torch.diag_embed(x.T) @ x,
    "scaled_eye": lambda w, x: (eye() * w) @ x,
    "eye_alone": lambda w, x: eye() @ x,
    "compared_positions": lambda w, x: (torch.arange(N)[:, None] == torch.arange(N)).double() @ x * w[0],
    "trace": lambda w, x: torch.trace(torch.diag(w) @ (x @ x.flip(0).T)),
    "blocks_by_kron": lambda w, x: torch.kron(eye(6), w[:16].view(4, 4)) @ x,
    "linear": lambda w, x: F.linear(x.T, torch.diag(w), w),
    "two_readers": two_readers,
}


@pytest.mark.parametrize("name", DIAGONALS)
def test_a_diagonal_matrix_is_never_built(name):
    rewritten = rewritten_like_eager(DIAGONALS[name], *randn((N,), (N, D)))
    assert set(rewritten.kinds) == {"contraction"} and rewritten.largest_tensor() < N * N


@pytest.mark.parametrize(
    "function",
    [
        lambda w, x: torch.diag(w).exp() @ x,
        lambda w, x: torch.eye(N + 1, N, dtype=torch.float64) @ x,
        lambda w, x: torch.diag(w).fill_diagonal_(2) @ x,
        lambda w, x: torch.diag(w).float().double() @ x,
    ],
)
def test_a_matrix_that_is_no_plain_diagonal_stays(function):
    assert "contraction" not in rewritten_like_eager(function, *randn((N,), (N, D))).kinds


@pytest.mark.parametrize("offsets", [(-1, 0, 1), (2,), (-3, 4)])
def test_a_sum_of_diagonals_is_a_band_with_one_gather(offsets):
    def product(a, b):
        return sum(torch.diag_embed(a.diagonal(k, -2, -1), k) for k in offsets) @ b

    rewritten = rewritten_like_eager(product, *randn((2, N, N), (2, N, D)))
    assert rewritten.kinds == ["band"] and rewritten.largest_tensor(but_inputs=True) < N * N
    assert sum("index" in str(node.target) for node in rewritten.graphs[-1].graph.nodes) <= 1


ONE_HOTS = {
    "one_hot": lambda labels: F.one_hot(labels, CLASSES).double(),
    "compared": lambda labels: (labels[:, None] - 2 == torch.arange(1, CLASSES + 1)).double(),
    "rows_of_eye": lambda labels: eye(CLASSES)[labels - 3],
    "scattered": lambda labels: torch.zeros(N, CLASSES).double().scatter_(1, labels[:, None], 1.0),
    "sliced": lambda labels: F.one_hot(labels, CLASSES + 2)[:, 2:].double(),
}
USES = {
    "lookup": lambda hot, table, x: hot @ table,
    "sums_by_class": lambda hot, table, x: hot.T @ x,
    "weighted_sums": lambda hot, table, x: einsum("nc,n,nd->cd", hot, x[:, 0], x),
    "picked_scores": lambda hot, table, x: (hot * table[:, 0] * x[:, :1]).sum(),
}


@pytest.mark.parametrize("spelling", ONE_HOTS)
@pytest.mark.parametrize("use", USES)
def test_a_one_hot_matrix_is_never_built(spelling, use):
    def function(labels, table, x):
        return USES[use](ONE_HOTS[spelling](labels), table, x)

    rewritten = rewritten_like_eager(function, torch.randint(CLASSES, (N,)), *randn((CLASSES, D), (N, D)))
    assert rewritten.kinds == ["contraction"] and rewritten.largest_tensor() < N * CLASSES


@pytest.mark.parametrize(
    "matrix",
    [
        lambda labels: (labels[:, None] >= torch.arange(CLASSES)).double(),
        lambda labels: (labels[:, None] / 2 == torch.arange(CLASSES)).double(),
        lambda labels: torch.ones(N, CLASSES).double().scatter_(1, labels[:, None], 1.0),
        lambda labels: torch.zeros(N, CLASSES).double().scatter_(1, labels.view(-1, 2).repeat(2, 1), 1.0),
    ],
)
def test_a_matrix_that_is_not_one_hot_stays(matrix):
    labels, (table,) = torch.randint(CLASSES, (N,)), randn((CLASSES, D))
    assert not rewritten_like_eager(lambda labels, table: matrix(labels) @ table, labels, table).kinds


def looked_up_values(weights, slots, table):
    return einsum("bhij,bijd->bhid", weights, table[slots])


@pytest.mark.parametrize("dynamic", [False, True])
def test_weights_are_summed_by_slot_and_an_unused_row_is_not_read(dynamic):
    weights, table = randn((2, 3, 11, 13), (6, 8))
    table[4] = torch.nan
    slots = torch.tensor([0, 1, 2, -3, -1])[torch.randint(5, (2, 11, 13))]
    rewritten = rewritten_like_eager(looked_up_values, weights, slots, table, dynamic=dynamic)
    assert rewritten.kinds == ["contraction"]
    assert dynamic or rewritten.largest_tensor() < slots.numel() * 8


def test_one_lookup_serves_keys_and_values():
    def attend(q, slots, table):
        pairs = F.embedding(slots, table)
        return einsum("ij,ijd->id", einsum("id,ijd->ij", q, pairs).softmax(-1), pairs)

    rewritten = rewritten_like_eager(attend, *randn((N, 16)), torch.randint(5, (N, N)), *randn((5, 16)))
    assert rewritten.kinds == ["contraction"] * 2 and rewritten.largest_tensor() < N * N * 16


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_sum_by_class_is_as_accurate_as_a_matmul(dtype):
    labels = torch.randint(3, (20000,))
    (x,) = randn((len(labels), 8), dtype=dtype)
    assert rewritten_as_accurately(lambda x: F.one_hot(labels, 3).to(x.dtype).T @ x, x + 1000).kinds


@pytest.mark.parametrize(
    "function",
    [
        lambda rows, matrices: rows @ matrices,
        lambda rows, matrices: matrices[None] @ rows.mT,
        lambda rows, matrices: rows @ matrices.expand(len(rows), -1, -1, -1),
    ],
)
def test_a_matmul_does_not_copy_its_broadcast_operand(function):
    rows, matrices = (torch.empty(shape, device="meta") for shape in ((256, 64, 4, 64), (64, 64, 64)))
    report = fxfuse.explain(function, (rows, matrices), target="cpu")
    assert [x.kind for x in report.rewrites] == ["contraction"]
    assert rewritten_like_eager(function, *randn((9, 6, 4, 6), (6, 6, 6))).kinds == ["contraction"]


def test_a_matmul_that_copies_nothing_stays():
    assert not rewritten_like_eager(lambda a, b: a @ b, *randn((9, 6, 4, 6), (1, 1, 6, 6))).kinds


@pytest.mark.parametrize("readers", [1, 2])
def test_a_product_is_merged_into_each_reader_ahead_of_outer_linear(readers):
    def hit(symbol, ray, other, *sides):
        crossed = einsum("xyz,ry,tz->rtx", symbol, ray, other)
        return [einsum("rtx,tx->rt", crossed, side) for side in sides]

    inputs = randn((3, 3, 3), (4096, 3), *[(2048, 3)] * (1 + readers), dtype=torch.float32)
    report = fxfuse.explain(hit, inputs, target="cpu")
    assert [x.kind for x in report.rewrites] == ["contraction"] * readers


def test_a_shared_product_goes_once_each_reader_has_merged_it():
    def function(q, k, v):
        scores = q @ k.T / 8
        return scores @ v, scores.sum(0), scores.T @ q

    rewritten = rewritten_like_eager(function, *randn(*[(8 * N, D)] * 3))
    assert rewritten.kinds == ["contraction"] * 3 and rewritten.largest_tensor() < N * N * 8

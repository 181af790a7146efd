import itertools

import pytest
import torch
from torch import Tensor

import fxfuse
from tests.integration.compare import assert_all_close, watching_compiles


@torch.library.custom_op("fxfuse_tests::by_expert", mutates_args=())
def by_expert(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    return torch.cat([rows @ weight for rows, weight in zip(x.split(counts.tolist()), weights)])


def backward(ctx, grad):
    x, weights, counts = ctx.saved_tensors
    of_x, of_weights = torch.zeros_like(x), torch.zeros_like(weights)
    for n, (start, stop) in enumerate(itertools.pairwise([0, *counts.cumsum(0).tolist()])):
        if start < stop:
            of_x[start:stop], of_weights[n] = (
                grad[start:stop] @ weights[n].T,
                x[start:stop].T @ grad[start:stop],
            )
    return of_x, of_weights, None


by_expert.register_fake(lambda x, weights, counts: torch.empty_like(x))
by_expert.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


@torch.library.custom_op("fxfuse_tests::thinned", mutates_args=())
def thinned(x: Tensor) -> Tensor:
    return x * (torch.rand_like(x) > 0.5)


thinned.register_fake(lambda x: torch.empty_like(x))
thinned.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0] if grad.any() else grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


@pytest.mark.slow
def test_an_op_that_draws_numbers_draws_the_same_again():
    x, y = torch.ones(100, requires_grad=True), torch.randn(9, 4)
    with watching_compiles() as compiles:
        kept, _ = fxfuse.optimize(lambda x, y: (thinned(x), (y @ y.T) @ y), force=True)(x, y)
    assert compiles == [{"contraction"}] and torch.equal(torch.autograd.grad(kept.sum(), x)[0], kept)


@pytest.mark.slow
def test_a_backward_that_reads_its_data_does_not_cost_the_graph_its_rewrites():
    def model(x, weights, counts):
        y = by_expert(x, weights, counts)
        return (y @ y.T) @ x

    leaves = torch.randn(9, 4, requires_grad=True), torch.randn(3, 4, 4, requires_grad=True)
    fast = fxfuse.optimize(model, force=True, fullgraph=True)
    with watching_compiles() as compiles:
        for counts in torch.tensor([[2, 0, 7], [3, 3, 3]]):
            got, want = (torch.autograd.grad(each(*leaves, counts).sum(), leaves) for each in (fast, model))
            assert_all_close(got, want)
    assert compiles == [{"contraction"}]

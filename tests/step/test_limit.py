import pickle

import pytest
import torch
import torch._inductor.select_algorithm
from torch import nn
from torch.testing import assert_close

import fxfuse
from fxfuse.device.meters import peak_bytes
from fxfuse.errors import MemoryLimitError
from tests.step.helpers import CPU, Stack, least_limit, peak_of, step

LOWERINGS = ["eager", pytest.param("inductor", marks=pytest.mark.slow)]


def rows(count=2048):
    return torch.randn(count, 32, requires_grad=True)


@pytest.mark.parametrize("lower", LOWERINGS)
def test_half_of_eagers_peak_is_met_with_the_same_gradients(lower):
    model, x = Stack(), rows()
    limit = peak_of(model, model, x) // 2
    fast = fxfuse.optimize(model, memory_limit=limit, lower=lower)
    assert_close(step(fast, model, x), step(model, model, x), rtol=1e-4, atol=1e-3)
    assert 0.7 * limit < peak_of(fast, model, x) <= limit


def test_an_unmet_limit_names_the_least_one_and_its_lines_and_that_one_is_met():
    model, x = Stack(depth=2), rows()
    with pytest.raises(MemoryLimitError, match=r"(?s)is 488 KiB.*least.*layers\..*helpers\.py:\d+") as caught:
        fxfuse.optimize(model, memory_limit="0.5 MB", lower="eager")(x)
    least = pickle.loads(pickle.dumps(caught.value)).least_bytes
    assert peak_of(fxfuse.optimize(model, memory_limit=least, lower="eager"), model, x) <= least


def test_a_generous_limit_recomputes_nothing_and_a_tighter_one_more():
    model, x = Stack(), rows()
    peak = fxfuse.explain(model, (x,), lower="eager").peak_bytes_after
    limits = "1GiB", int(0.8 * peak), int(0.55 * peak)
    reports = [fxfuse.explain(model, (x,), lower="eager", memory_limit=limit) for limit in limits]
    none, some, more = (report.memory_after.recomputing_share for report in reports)
    assert none == 0 < some < more


def test_a_limit_streams_what_recomputing_cannot_remove():
    def nearest(x, y):
        return (x @ y.T).tanh().amax(1)

    x, y = torch.randn(1024, 8), torch.randn(1024, 8)
    assert not fxfuse.explain(nearest, (x, y), lower="eager").rewrites
    fast = fxfuse.optimize(nearest, memory_limit="1MiB", lower="eager")
    assert_close(fast(x, y), nearest(x, y))
    assert peak_bytes(lambda: fast(x, y), CPU) <= 2**20
    assert [x.kind for x in fxfuse.report_of(fast).rewrites] == ["stream"]


def test_dropout_is_not_drawn_again():
    model, x = Stack(depth=3, dropout=0.5), rows()
    fast = fxfuse.optimize(model, memory_limit=int(0.65 * peak_of(model, model, x)), lower="eager")
    assert_close(step(fast, model, x), step(model, model, x))


def test_the_caller_may_still_write_inputs_and_results_before_the_backward():
    class Shifted(Stack):
        def forward(self, x):
            hidden = x + 1
            return hidden, super().forward(hidden * 2)

    model, x = Shifted(depth=2), torch.randn(2048, 32)
    options = {"lower": "eager", "disable": "stream"}
    found = []
    for run in (model, fxfuse.optimize(model, memory_limit=least_limit(model, x, **options), **options)):
        given = x.clone()
        hidden, result = run(given)
        given.zero_()
        hidden.zero_()
        found.append(torch.autograd.grad(result.square().sum(), list(model.parameters())))
    assert_close(*found)


def test_running_statistics_are_updated_once():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(
            *(x for _ in range(3) for x in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU()))
        )

    model, twin, x = build(), build(), rows()
    options = {"lower": "eager", "disable": "stream"}
    fast = fxfuse.optimize(twin, memory_limit=least_limit(twin, x, **options), **options)
    assert_close(step(fast, twin, x), step(model, model, x))
    assert_close(twin.state_dict(), model.state_dict())


def test_the_limit_is_for_all_graphs_of_a_broken_call():
    model, x = Stack(depth=6, between=torch.compiler.disable(lambda: None)), rows()
    limit = peak_of(model, model, x) // 2
    fast = fxfuse.optimize(model, memory_limit=limit, lower="eager", disable="stream")
    assert_close(step(fast, model, x), step(model, model, x))
    assert peak_of(fast, model, x) <= limit
    model.layers.extend(model.layers[0] for _ in range(30))
    with pytest.raises(MemoryLimitError, match="up to a graph break"):
        fast(x)


def test_symbolic_sizes_are_planned_again_only_when_they_outgrow_the_limit():
    model = Stack(depth=2)
    limit = peak_of(model, model, rows(1000))
    fast = fxfuse.optimize(model, memory_limit=limit, lower="eager", dynamic=True, disable="stream")
    for count, graphs in ((200, 1), (500, 1), (1200, 2), (100, 2)):
        x = rows(count)
        assert_close(step(fast, model, x), step(model, model, x))
        assert peak_of(fast, model, x) <= limit
        assert len(fxfuse.report_of(fast).graphs) == graphs
    with pytest.raises(MemoryLimitError):
        fast(rows(10_000))


@pytest.mark.slow
def test_a_triangle_update_under_inductor_multiplies_whole_matrices_within_the_limit(monkeypatch):
    class Triangle(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

        def forward(self, z):
            update = torch.einsum("ikc,jkc->ijc", self.left(z).sigmoid(), self.right(z).tanh())
            return (update.tanh() @ self.left.weight @ self.right.weight).sum(0)

    model, z, strides = Triangle(), torch.randn(128, 128, 64, requires_grad=True), []
    options = {"disable": "stream", "memory_limit": "30MiB"}
    fast, multiply = fxfuse.optimize(model, **options), torch.bmm

    def recording(*operands, **out):
        strides.extend(x.stride(0) for x in operands)
        return multiply(*operands, **out)

    monkeypatch.setattr(torch._inductor.select_algorithm.extern_kernels, "bmm", recording)
    for got, want in zip(step(fast, model, z)[1], step(model, model, z)[1], strict=True):
        assert (got - want).norm() < 1e-4 * want.norm()
    assert set(strides) == {128 * 128} and peak_of(fast, model, z) <= 30 * 2**20


def test_rewrite_refuses_a_limit_that_it_cannot_keep():
    with pytest.raises(ValueError, match="give memory_limit to"):
        fxfuse.rewrite(torch.fx.symbolic_trace(nn.ReLU()), rows(2), memory_limit="1GiB")

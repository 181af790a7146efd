"""Where a region ends, when it is streamed, and what the report says."""

import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.planner.machine import fixed_machine
from fxfuse.units import MIB
from tests.passes.harness import Rewritten, assert_like_eager, assert_reason, rewritten_like_eager
from tests.passes.stream.helpers import ALONE, D, M, N, points, programs_of, streamed


def report_for(function, *shapes, trains=False, **options):
    inputs = [torch.empty(shape, device="meta", requires_grad=trains) for shape in shapes]
    with torch.set_grad_enabled(trains):
        return fxfuse.explain(function, inputs, **{"target": "cpu", **options})


def streams_in(report):
    return [x for x in report.rewrites if x.kind == "stream"]


def best_match(x, y):
    return (x @ y.T).softmax(-1).amax(-1)


@pytest.mark.parametrize("trains", [False, True])
def test_a_huge_temporary_is_streamed_and_a_small_one_is_not(trains):
    (rewrite,) = streams_in(report_for(best_match, (8192, 64), (8192, 64), trains=trains))
    assert rewrite.bytes_before >= 256 * MIB and rewrite.bytes_after <= 40 * MIB
    assert not streams_in(report_for(best_match, (1024, 64), (1024, 64), trains=trains))


def test_what_inductor_fuses_is_left_to_it():
    def fused(x, y):
        return (x[:, None] - y).abs().sqrt().sum(-1)

    report = report_for(fused, (16384,), (16384,))
    assert not report.rewrites and not report.declined
    assert streams_in(report_for(fused, (16384,), (16384,), lower="eager"))


def test_time_is_paid_for_memory_only_if_that_is_preferred():
    def wide(x, w):
        return (x @ w).relu() @ w.T

    shapes = (65536, 4096), (4096, 16384)
    (rewrite,) = streams_in(report_for(wide, *shapes, trains=True, target="sm_90"))
    assert "at a price in time" in " ".join(rewrite.notes)
    (decline,) = report_for(wide, *shapes, trains=True, target="sm_90", prefer="time").declined
    assert decline.kind == "stream" and 'prefer="memory"' in decline.reason


@pytest.mark.parametrize("trains", [False, True])
def test_a_gpus_blocks_are_aligned(trains):
    report = report_for(best_match, (50257, 64), (30011, 64), trains=trains, target="sm_90")
    (rewrite,) = streams_in(report)
    cuts = re.findall(r"(\d+) in (\d+)", rewrite.implementation)
    assert cuts and all(int(step) % 8 == 0 for step, size in cuts if step != size)


def test_a_budget_bounds_the_scratch_and_one_that_cannot_be_met_does_not_raise():
    (rewrite,) = streams_in(report_for(best_match, (2048, 64), (2048, 64), memory_budget="1MiB"))
    assert rewrite.bytes_after <= MIB
    (rewrite,) = streams_in(report_for(best_match, (8192, 64), (8192, 64), memory_budget=100))
    assert "no blocks meet memory_budget" in " ".join(rewrite.notes)


@pytest.mark.parametrize("budget", [20, 24, 28])
def test_a_block_that_reads_a_large_weight_is_as_long_as_the_budget_allows(budget):
    (rewrite,) = streams_in(report_for(best_match, (4096, 256), (65536, 256), memory_budget=budget * MIB))
    assert 0.9 * budget * MIB < rewrite.bytes_after <= budget * MIB


def test_an_unknown_op_ends_a_region_and_is_named():
    def spectrum(x, y):
        return torch.fft.rfft(x @ y.T).abs().amax(-1)

    rewritten = rewritten_like_eager(spectrum, *points(), **ALONE)
    assert not rewritten.kinds
    assert_reason(rewritten, "stream", "fft_rfft cannot run a block at a time")
    (decline,) = report_for(spectrum, (8192, 64), (8192, 64)).declined
    assert "fft_rfft" in decline.reason and "256 MiB" in decline.reason


def test_an_op_that_needs_all_elements_at_once_is_declined():
    def least(x, y):
        return (x @ y.T).flatten().sort().values[:5].sum()

    assert not rewritten_like_eager(least, *points(), **ALONE).kinds
    report = report_for(least, (8192, 64), (8192, 64))
    assert not streams_in(report) and "no axis to cut in common" in report.declined[0].reason


def test_a_hook_on_the_large_tensor_sees_its_whole_gradient():
    def hooked(x, y):
        s = x @ y.T
        s.register_hook(lambda grad: grad * 3)
        return s.softmax(-1).amax(-1)

    inputs = [x.requires_grad_() for x in points()]
    want, got = (torch.autograd.grad(f(*inputs).sum(), inputs) for f in (hooked, Rewritten(hooked, **ALONE)))
    torch.testing.assert_close(got, want)


def test_without_inductor_a_returned_tensor_keeps_its_place_in_the_graph():
    def both(x, y):
        s = x @ y.T
        return s.softmax(-1).amax(-1).sum(), s

    inputs = [x.requires_grad_() for x in points()]
    want, got = (torch.autograd.grad(*f(*inputs)) for f in (both, Rewritten(both, lower="eager", **ALONE)))
    torch.testing.assert_close(got, want)


def test_inputs_are_read_as_they_were():
    def overwriting(x, y):
        s = x @ y.T
        first = s.amax(-1)
        x.mul_(2)
        y.zero_()
        return first, (s + x[:, :1]).logsumexp(-1)

    streamed(overwriting, *points(), gradients=False)


def test_a_result_that_is_read_early_gets_its_own_loop():
    def early(x, y):
        s = (x @ y.T).tanh()
        scale = s.sum(0).cumsum(0)
        return (s * scale).amax(-1)

    assert len(programs_of(streamed(early, *points()))) == 2


def test_what_is_the_same_for_all_blocks_is_made_once():
    (program,) = programs_of(
        streamed(lambda x, y: (x @ F.normalize(y.exp()).T).softmax(-1).amax(-1), *points())
    )
    assert "exp" not in str(program) and "softmax" in str(program)


def test_a_weight_that_only_picks_gets_no_gradient():
    def picked(x, y, z):
        return (x @ y.T).gather(1, (x @ z.T).argmax(-1, keepdim=True))

    streamed(picked, *points(), torch.randn(M, D))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.LayerNorm(D), nn.Linear(D, M), nn.GELU(), nn.Linear(M, D))

    def forward(self, x):
        return x + self.net(x)


def test_like_layers_share_one_program():
    first, *others = programs_of(streamed(nn.Sequential(*(Layer() for _ in range(4))), torch.randn(N, D)))
    assert len(others) == 3 and all(program is first for program in others)


def test_a_mask_that_layers_share_does_not_join_them():
    def layers(x):
        hidden = torch.arange(M)[:, None] < torch.arange(M)
        for _ in range(3):
            x = x + (x @ x.T).masked_fill(hidden, -torch.inf).softmax(-1) @ x
        return x

    assert len(programs_of(streamed(layers, torch.randn(M, D)))) == 3


@pytest.mark.parametrize("in_place", [False, True])
def test_dropout_draws_eagers_numbers_without_inductor(in_place):
    def noisy(x, y):
        before = torch.rand(N)
        kept = F.dropout((x @ y.T).softmax(-1) + 0, 0.3, inplace=in_place)
        return before + torch.rand(N), kept @ y, kept.sum(0)

    rewritten = streamed(noisy, *points(), lower="eager", leaves=N * M)
    assert "dropout" in str(programs_of(rewritten)[0])


def test_under_inductor_dropout_is_fair_repeatable_and_the_same_in_the_backward():
    rewritten = Rewritten(lambda x, y: (s := F.dropout(x @ y.T, 0.25)).sum(-1) + 0 * s.amax(-1), **ALONE)
    x, y = torch.ones(301, 1, requires_grad=True), torch.ones(400, 1, requires_grad=True)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(rewritten(x, y))
    assert rewritten.largest_tensor() < 1000
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])
    by_row, by_column = (grad.flatten() for grad in torch.autograd.grad(runs[0].sum(), (x, y)))
    torch.testing.assert_close(by_row, runs[0])
    for sums, count in ((by_row, 400), (by_column, 301)):  # each is binomial
        scores = (sums * 0.75 - count * 0.75) / (count * 0.75 * 0.25) ** 0.5
        assert abs(scores.mean()) < 0.2 and 0.85 < scores.std() < 1.15


@pytest.mark.slow
def test_a_dtensor_is_left_alone(tmp_path):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh, (x, y) = init_device_mesh("cpu", (1,)), points()
        inputs = distribute_tensor(x, mesh, [Shard(0)]), distribute_tensor(y, mesh, [Replicate()])
        rewritten = Rewritten(best_match, **ALONE)
        torch.testing.assert_close(rewritten(*inputs).full_tensor(), best_match(x, y))
        assert rewritten.graphs and not rewritten.kinds
    finally:
        torch.distributed.destroy_process_group()


def test_a_view_that_was_taken_without_gradients_passes_none():
    def function(x, y):
        s, h = x @ y.T, x.clone().mul_(2)
        with torch.no_grad():
            shifted = s - h[:, :1]
        return s.sum(0), shifted.sum(0)

    streamed(function, *points())


def test_a_returned_view_is_named_as_what_keeps_a_tensor():
    (decline,) = report_for(lambda x, y: (x @ y.T).sort(1)[0][:, :5], (8192, 64), (8192, 64)).declined
    assert "return a clone" in decline.reason


def test_a_checkpoint_draws_the_same_mask_again_without_inductor():
    def noisy(x, y):
        return torch.utils.checkpoint.checkpoint(
            lambda: F.dropout(x @ y.T, 0.5).tanh().sum(1), use_reentrant=False
        )

    assert_like_eager(noisy, fxfuse.optimize(noisy, force=True, lower="eager"), *points())


def test_a_gated_layer_is_streamed_as_written_however_slow_page_faults_are(monkeypatch):
    def gated(x, up, gate, down):
        return F.linear(F.linear(x, up) * F.silu(F.linear(x, gate)), down)

    machine = replace(fixed_machine("cpu"), fault_bandwidth=0.5e9)
    monkeypatch.setattr("fxfuse.planner.machine.fixed_machine", lambda _: machine)
    shapes = (2**17, 64), (256, 64), (256, 64), (64, 256)
    report = fxfuse.explain(gated, tuple(torch.empty(x, device="meta") for x in shapes), target="cpu")
    assert [x.kind for x in report.rewrites] == ["stream"]


def test_a_gated_projection_that_stays_whole_is_made_without_its_two_factors():
    def gated(x, up, gate):
        return torch.fft.rfft((x @ up) * (x @ gate).sigmoid())

    def plain(x, up, _):
        return torch.fft.rfft((x @ up).sigmoid())

    shapes = (2**16, 64), (64, 256), (64, 256)
    (rewrite,) = streams_in(report_for(gated, *shapes))
    assert rewrite.bytes_after <= rewrite.bytes_before / 4
    assert not streams_in(report_for(plain, *shapes))
    inputs, options = (
        (torch.randn(512, 8), *torch.randn(2, 8, 64)),
        {"memory_budget": "32KiB", "force": False},
    )
    assert rewritten_like_eager(gated, *inputs, **ALONE | options).kinds == ["stream"]


def test_a_strided_view_is_read_and_never_taken_of_a_block():
    def windows(x, weights):
        frames = x.tanh().as_strided((N, M, D), (M + D, 1, 1))
        return (frames @ weights).exp().amax(-1).sum(1)

    assert streamed(windows, torch.randn(N, M + D), torch.randn(D, 9), leaves=N * M * D).kinds == ["stream"]

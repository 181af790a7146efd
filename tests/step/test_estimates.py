import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.device.meters import memory_changes, peak_bytes
from fxfuse.render.data import analysis_json
from fxfuse.units import MIB
from tests.step.helpers import CPU, Stack, peak_of


def meta(*shape):
    return torch.empty(shape, device="meta", requires_grad=True)


@pytest.mark.parametrize("between", [lambda: None, torch.compiler.disable(lambda: None)])
def test_the_peak_and_the_saved_bytes_are_eagers(between):
    model, x = Stack(between=between), torch.randn(2048, 32, requires_grad=True)
    report, kept = fxfuse.explain(model, (x,), lower="eager"), []
    saved = sum(memory_changes(lambda: kept.append(model(x)))) - x.nbytes
    assert report.peak_bytes_before == report.peak_bytes_after == pytest.approx(peak_of(model, model, x), 0.1)
    assert report.saved_bytes_before == pytest.approx(saved, 0.1)
    assert sum(row.total_bytes for row in report.memory_after.at_peak) == report.peak_bytes_after


def test_it_counts_what_a_loss_allocates_inside():
    x, weight, labels = torch.randn(256, 8), torch.randn(1024, 8), torch.randint(1024, (256,))

    def loss(x, weight, labels):
        return F.cross_entropy(x @ weight.T, labels)

    measured = peak_bytes(lambda: loss(x, weight, labels), CPU)
    assert fxfuse.explain(loss, (x, weight, labels), lower="eager").peak_bytes_before == pytest.approx(
        measured, 0.05
    )


def test_it_leaves_out_what_inductor_fuses_away():
    def distances(x, y):
        return (x[:, None] - y).abs().sum(-1)

    inputs = torch.empty(256, 64), torch.empty(256, 64)
    assert fxfuse.explain(distances, inputs).peak_bytes_before == 256 * 256 * 4
    assert fxfuse.explain(distances, inputs, lower="eager").peak_bytes_before == 2 * 256 * 256 * 64 * 4


def test_like_layers_share_a_row_that_names_their_module_and_line():
    report = fxfuse.explain(Stack(), (meta(64, 32),), lower="eager")
    row = next(row for row in report.memory_after.at_peak if row.module == "layers.*.up")
    assert (row.count, row.why, row.shape) == (4, "saved for the backward", (64, 32))
    assert row.file.endswith("helpers.py")
    fields = json.loads(analysis_json(report))
    assert fields["peak_bytes_after"] == fields["memory_after"]["peak_bytes"] == report.peak_bytes_after


def test_a_rewrite_in_a_models_own_linear_names_the_module_and_the_line_that_calls_it():
    class Linear(nn.Linear):
        def forward(self, x):
            return F.linear(x, self.weight, self.bias)

    class Transition(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide, self.narrow = Linear(8, 512), Linear(512, 8)

        def forward(self, x):
            return self.narrow(self.wide(x).relu())

    (rewrite,) = fxfuse.explain(nn.Sequential(Transition()), (torch.empty(2**17, 8),)).rewrites
    assert rewrite.module == "0.wide"
    assert rewrite.called_from == (__file__, Transition.forward.__code__.co_firstlineno + 1)


def test_a_large_step_is_recomputed_by_default_where_that_is_cheap():
    model, x = Stack(), meta(2**17, 32)
    report = fxfuse.explain(model, (x,))
    assert report.peak_bytes_after < report.peak_bytes_before - 64 * MIB
    assert 0 < report.memory_after.recomputing_share <= 0.05 and "Made again" in str(report)
    for options in ({"prefer": "time"}, {"disable": "recompute"}):
        assert not fxfuse.explain(model, (x,), **options).memory_after.recomputed


def test_a_small_step_is_left_to_inductor():
    report = fxfuse.explain(Stack(depth=2), (meta(1024, 32),))
    assert report.memory_after == report.memory_before


def test_symbolic_floats_and_sizes_give_one_graph_with_its_estimate():
    report = fxfuse.explain(Stack(depth=1, dropout=0.1), (meta(64, 32),), dynamic=True)
    assert len(report.graphs) == 1 and report.peak_bytes_after and not report.fixed_sizes

import copy
import random

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxfuse
from tests.front.models import Outer, outer_inputs, source_line


class Normed(Outer):
    def forward(self, a, b):
        outer = torch.einsum("bac,dae->bdce", a, b).flatten(-2)
        return self.out(nn.functional.layer_norm(outer, (16,)))


def test_a_rewrite_has_its_line_and_its_costs():
    (rewrite,) = fxfuse.explain(Outer(16), outer_inputs(512, 4, 16)).rewrites
    assert rewrite.kind == "outer_linear" and rewrite.file.endswith("models.py")
    assert "outer" in source_line(rewrite)
    assert rewrite.bytes_after < 512 * 512 * 256 * 4 <= rewrite.bytes_before
    assert rewrite.flops_after < rewrite.flops_before


def test_a_near_miss_has_its_line_and_its_reason():
    report = fxfuse.explain(Normed(), outer_inputs(), force=True)
    (declined,) = (each for each in report.declined if each.kind == "outer_linear")
    assert declined.file == __file__ and declined.reason in str(report)


def test_meta_inputs_of_any_size_show_where_the_memory_goes():
    def gram(x):
        scores = x @ x.T
        return scores.softmax(-1)[:, :2].exp().amax()

    report = fxfuse.explain(gram, (torch.empty(10**6, 8, device="meta"),), disable="stream")
    assert [(x.op, x.bytes) for x in report.temporaries] == [("matmul", 4 * 10**12), ("softmax", 4 * 10**12)]
    assert source_line(report.temporaries[0]) == "scores = x @ x.T"
    assert "3.64 TiB" in str(report)


def test_views_inputs_results_and_idle_dropout_are_not_temporaries():
    assert fxfuse.explain(nn.Sequential(nn.Dropout(), nn.ReLU()).eval(), torch.ones(4)).temporaries == []
    assert fxfuse.explain(lambda x: x.T[1:].exp().view(3, 4, 1), torch.ones(4, 4)).temporaries == []


def test_a_size_that_depends_on_data_is_not_made_up():
    report = fxfuse.explain(lambda x: x.nonzero().sum(), torch.ones(2), fullgraph=True)
    assert (None, 1) in [step.shape for step in report.graphs[0].after.steps]
    assert report.temporaries == []


class Stateful(nn.Module):
    def __init__(self, has_break):
        super().__init__()
        self.norm, self.seen, self.calls, self.has_break = nn.BatchNorm1d(3), [], 0, has_break

    def forward(self, x, log):
        self.calls += 1
        y = self.norm(x.mul_(2) + torch.rand(3))
        if self.has_break and y.abs().sum() > random.random():
            self.last = y
        self.seen.append(y)
        log["y"] = y
        return y.sin()


@pytest.mark.parametrize("has_break", [False, True])
def test_model_inputs_and_random_state_stay_as_they_were(has_break):
    model, x, log = Stateful(has_break), torch.randn(4, 3), {}
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    python_random = random.getstate()
    report = fxfuse.explain(model, (x,), {"log": log})
    assert len(report.graph_breaks) == has_break
    assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert (model.seen, model.calls, log, hasattr(model, "last")) == ([], 0, {}, False)
    assert random.getstate() == python_random


def test_a_model_may_hold_a_container_with_odd_methods():
    class Unsized(tuple):
        def __len__(self):
            raise NotImplementedError

    model = nn.ReLU()
    model.setting = Unsized((1, 2))
    assert len(fxfuse.explain(model, torch.ones(2)).graphs) == 1


def test_lazy_parameters_are_not_created():
    model = nn.LazyLinear(2)
    with pytest.raises(ValueError, match="lazy parameters"):
        fxfuse.explain(model, (torch.ones(1, 3),))
    assert model.has_uninitialized_params()


class Branching(Outer):
    def forward(self, a, b):
        a = a.sin()
        if a.sum() > 0:
            a = -a
        return super().forward(a, b)


def test_rewrites_after_a_graph_break_are_found_each_time():
    model = Branching()
    for _ in range(10):
        report = fxfuse.explain(model, outer_inputs(), force=True)
        assert [source_line(each) for each in report.graph_breaks] == ["if a.sum() > 0:"]
        assert [each.kind for each in report.rewrites] == ["outer_linear"]
        assert report.stopped_at is None


def test_meta_inputs_stop_at_the_line_that_needs_values():
    report = fxfuse.explain(Branching(), outer_inputs(device="meta"))
    assert source_line(report.stopped_at) == "if a.sum() > 0:"
    assert len(report.graphs) == 1


def loop_over_items(packed, weights, lengths):
    start = 0
    for index in range(len(weights)):
        length = lengths[index].item()
        packed[start : start + length] *= weights[index]
        start += length
    return packed


def loop_over_a_list(packed, weights, lengths):
    pieces = packed.split(lengths.tolist())
    return torch.cat([piece / weight for piece, weight in zip(pieces, weights)])


def no_segments(packed, weights, lengths):
    return packed[: lengths.max().item()] + weights[0]


@pytest.mark.parametrize(
    ("model", "hinted"), [(loop_over_items, True), (loop_over_a_list, True), (no_segments, False)]
)
def test_a_loop_over_segments_is_pointed_to_segment_mul(model, hinted):
    report = fxfuse.explain(model, (torch.ones(7, 2), torch.randn(2), torch.tensor([3, 4])))
    assert "lengths" in source_line(report.graph_breaks[0])
    assert ("fxfuse.ops.segment_mul" in str(report)) == hinted


def test_the_loop_that_fixes_a_size_is_named():
    def chunked(x):
        pieces = []
        for start in range(0, x.shape[0], 4):
            pieces.append(x[start : start + 4].sin() * x.shape[1])
        return torch.cat(pieces)

    report = fxfuse.explain(chunked, (torch.ones(12, 3),), dynamic=True)
    assert [source_line(each) for each in report.fixed_sizes] == ["for start in range(0, x.shape[0], 4):"]


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [({"a": 1}, None, "tuple of positional arguments"), (torch.ones(1), torch.ones(1), "in one tuple")],
)
def test_inputs_in_the_wrong_form_are_refused(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        fxfuse.explain(Outer(), args, kwargs)


def test_the_graph_names_the_inputs_as_the_model_does_and_has_no_idle_reshapes():
    a, b = (x[None] for x in outer_inputs())
    steps = fxfuse.explain(Outer().requires_grad_(False), (a,), {"b": b}, force=True).graphs[0].after.steps
    (call,) = (step for step in steps if step.op == "fxfuse.outer_linear")
    assert call.inputs == ("a", "b", "out_weight", "out_bias")
    assert not any(step.op in ("reshape", "flatten") for step in steps)


def test_a_temporary_under_vmap_counts_the_whole_batch():
    report = fxfuse.explain(lambda x: torch.vmap(lambda row: row.outer(row).sum())(x), torch.randn(3, 5))
    assert (report.temporaries[0].shape, report.temporaries[0].bytes) == ((3, 5, 5), 300)


def test_a_view_of_a_rewritten_value_takes_no_memory():
    model = Outer().requires_grad_(False)
    steps = fxfuse.explain(lambda a, b: model(a, b).transpose(0, 1), outer_inputs(), force=True).graphs[0]
    assert [step.role for step in steps.after.steps if step.bytes and step.role != "input"] == ["result"]


def test_a_model_on_the_meta_device_is_planned_like_a_real_one_and_left_there():
    class Masked(Outer):
        def forward(self, a, b):
            return torch.where(self.mask, super().forward(a, b), torch.tensor(0.0, device=a.device))

    with torch.device("meta"):
        model, inputs = Masked(16), outer_inputs(512, 4, 16)
        model.register_buffer("mask", torch.ones(3, dtype=torch.bool))
    (rewrite,) = fxfuse.explain(model, inputs).rewrites
    assert rewrite.kind == "outer_linear" and "Triton" not in rewrite.implementation
    assert [type(x) for x in (model.out.weight, model.mask)] == [nn.Parameter, torch.Tensor]
    assert all(x.is_meta for x in model.state_dict().values())

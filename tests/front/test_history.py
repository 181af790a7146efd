"""What the user can learn of calls that were made, with no second trace."""

import gc
import logging
import pickle
import weakref

import pytest
import torch

import fxfuse
from tests.front.models import Outer, outer_inputs, source_line


class Branching(Outer):
    def forward(self, a, b):
        if a.sin().sum() > 100:
            a = -a
        return super().forward(a, b)


def with_optimize(model, **options):
    fast = fxfuse.optimize(model, lower="eager", force=True, **options)
    return fast, fast


def with_backend(model, **options):
    backend = fxfuse.Backend(lower="eager", force=True)
    return torch.compile(model, backend=backend, **options), backend


@pytest.mark.parametrize("way", [with_optimize, with_backend])
def test_the_report_is_of_the_calls_so_far(way, compiled_graphs):
    model, inputs = Branching(), outer_inputs()
    fast, subject = way(model)
    assert "nothing has been compiled" in str(fxfuse.report_of(subject))
    fast(*inputs), fast(*inputs)
    report, traced = fxfuse.report_of(subject), fxfuse.explain(model, inputs, lower="eager", force=True)
    assert (report.rewrites, report.graph_breaks) == (traced.rewrites, traced.graph_breaks)
    assert len(report.graphs) == len(compiled_graphs) == 2 and "Runs eagerly" not in str(report)


@pytest.mark.parametrize("way", [with_optimize, with_backend])
def test_a_function_at_the_recompile_limit_is_named(way):
    def sine(x):
        return x.sin()

    fast, subject = way(sine, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=2):
        fast(torch.ones(2))
        assert fxfuse.report_of(subject).fallbacks == []
        fast(torch.ones(3)), fast(torch.ones(4))
    report = fxfuse.report_of(subject)
    assert [source_line(each) for each in report.fallbacks] == ["def sine(x):"]
    assert "0 rewrites" in str(report) and "runs eagerly" in str(report)


def test_the_report_holds_no_tensor():
    fast, inputs = with_optimize(Outer())[0], outer_inputs()
    fast(*inputs)
    report, given = fxfuse.report_of(fast), weakref.ref(inputs[0])
    assert report.rewrites and b"_rebuild_tensor" not in pickle.dumps(report)
    del inputs
    gc.collect()
    assert given() is None


def test_the_named_backend_logs_a_line_for_each_graph(monkeypatch):
    logger, records = logging.getLogger("fxfuse"), []
    monkeypatch.setattr(logger, "handle", records.append)
    logger.setLevel(logging.INFO)
    try:
        torch.compile(Branching(), backend="fxfuse", options={"lower": "eager", "force": True})(
            *outer_inputs()
        )
    finally:
        logger.setLevel(logging.NOTSET)
    first, second = (record.getMessage() for record in records)
    assert "0 rewrites" in first and "branches on a tensor's value" in first
    assert "1 rewrite (outer_linear)" in second and "models.py" in second


def test_a_model_that_is_not_optimised_is_refused():
    model = Outer()
    fxfuse.optimize(model)
    with pytest.raises(TypeError, match="what fxfuse.optimize returned"):
        fxfuse.report_of(model)

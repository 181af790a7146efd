import pytest
import torch

import fxfuse
from fxfuse.options import CompileOptions, Options, parse_options


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ({}, Options()),
        ({"lower": " Eager "}, Options(lower="eager")),
        ({"prefer": "Time "}, Options(prefer="time")),
        ({"target": "SM90"}, Options(target="sm_90")),
        ({"memory_budget": "256MiB"}, Options(memory_budget=2**28)),
        ({"memory_budget": " 1.5 gb"}, Options(memory_budget=1_500_000_000)),
        ({"memory_budget": 1e6}, Options(memory_budget=10**6)),
        ({"disable": "band"}, Options(disable=frozenset({"band"}))),
        ({"disable": "Outer-Linear, band,"}, Options(disable=frozenset({"outer_linear", "band"}))),
        ({"disable": ["rel pos"]}, Options(disable=frozenset({"rel_pos"}))),
    ],
)
def test_options_as_typed_give_the_clean_form(typed, clean):
    assert parse_options(typed) == (clean, CompileOptions())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"memory_buget": 1}, TypeError, "did you mean 'memory_budget'"),
        ({"lower": "tvm"}, ValueError, "one of inductor, eager, not 'tvm'"),
        ({"force": "false"}, ValueError, "force must be True or False"),
        ({"memory_budget": 0}, ValueError, "positive number of bytes"),
        ({"memory_budget": True}, ValueError, "positive number of bytes"),
        ({"memory_budget": float("nan")}, ValueError, "positive number of bytes"),
        ({"memory_budget": "12 parsecs"}, ValueError, "not '12 parsecs'"),
        ({"disable": ["bands"]}, ValueError, "not 'bands'"),
        ({"disable": 3}, ValueError, "list of kinds"),
        ({"prefer": "speed"}, ValueError, "one of memory, time"),
        ({"options": {"max_autotun": True}}, TypeError, "did you mean 'max_autotune'"),
        ({"options": {"max_autotune": "False"}}, ValueError, "must be True or False"),
        ({"options": ["force"]}, ValueError, "must be a dict"),
        ({"force": True, "options": {"force": False}}, ValueError, "given twice"),
        ({"mode": "fast"}, ValueError, "reduce-overhead"),
    ],
)
def test_every_way_in_refuses_a_bad_option_at_once(options, error, message):
    model, inputs = torch.nn.ReLU(), (torch.ones(2),)
    for way_in in (
        lambda: fxfuse.optimize(model, **options),
        lambda: fxfuse.Backend(**options),
        lambda: fxfuse.explain(model, inputs, **options),
    ):
        with pytest.raises(error, match=message):
            way_in()

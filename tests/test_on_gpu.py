"""Every workload and model of the benchmarks, rewritten on the card. The ops have their own tests there."""

import dataclasses

import pytest
import torch

import fxfuse
from benchmarks import kernels, models
from benchmarks.case import Setting
from fxfuse.measure.step import Step
from tests.accuracy import assert_as_accurate_as_eager
from tests.passes.harness import rewritten_like_eager

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TINY = Setting("tiny", "cpu")  # in fp32
WORKLOADS = {case.name: case for case in kernels.cases(TINY) if not case.training}
MODELS = {case.name: case for case in models.cases(TINY) if not case.training}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload(name, device):
    subject = WORKLOADS[name].build(device)
    rewritten = rewritten_like_eager(subject.model, *subject.args, gradients=not subject.writes_inputs)
    assert kernels.ROWS[name].kind in rewritten.kinds


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", WORKLOADS)
def test_half_precision_against_fp64(name, dtype, device):
    subject = dataclasses.replace(WORKLOADS[name], dtype=dtype).build(device)

    def result(function, dtype):
        out = function(*(x.to(dtype, copy=True) if x.is_floating_point() else x for x in subject.args))
        return out.flatten()

    ours = fxfuse.optimize(subject.model, force=True, lower="eager")
    exact = result(subject.model, torch.float64)
    assert_as_accurate_as_eager(result(ours, dtype), result(subject.model, dtype), exact)


@pytest.mark.parametrize("name", [name for name in WORKLOADS if kernels.ROWS[name].trains])
def test_a_cuda_graph_replays_both_passes_on_new_values(name, device):
    subject = WORKLOADS[name].build(device)
    step = Step(subject.args, {}, [], backward=True)
    ours = fxfuse.optimize(subject.model, force=True, mode="reduce-overhead")
    for _ in range(4):  # warm-up, recording and replays
        step.args[0].data.normal_()
        wanted = [x.detach() for x in step(subject.model)]
        torch.compiler.cudagraph_mark_step_begin()
        torch.testing.assert_close(step(ours), wanted, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name, device):
    subject = MODELS[name].build(device)
    rewritten = rewritten_like_eager(subject.model.eval(), *subject.args)
    assert set(rewritten.kinds) & set(models.MODELS[name].kinds)

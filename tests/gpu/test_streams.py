import pytest
import torch

import fxfuse
from benchmarks import streams
from benchmarks.case import Setting
from fxfuse.device.error import largest_error
from fxfuse.measure.step import Step
from tests.accuracy import rms_error
from tests.gpu.cases import needs_gpu
from tests.gpu.test_cuda_graphs import assert_replays_on_new_values
from tests.integration.compare import watching_compiles

CASES = {case.name: case for case in streams.cases(Setting("tiny", "cpu")) if case.training}
ALONE = {"force": True, "disable": "contraction,attention"}


@pytest.mark.parametrize("name", CASES)
def test_a_benchmark_is_streamed_and_matches_eager(name, device):
    subject = CASES[name].build(device)
    step = Step(subject.args, {}, [], backward=True)
    with watching_compiles() as compiles:
        got = step(fxfuse.optimize(subject.model, lower="eager", **ALONE))
    assert compiles == [{"stream"}] and largest_error(got, step(subject.model)) < 1e-4


@needs_gpu
@pytest.mark.parametrize("lower", ["eager", "inductor"])
@pytest.mark.parametrize("name", ["token_loss", "contrastive", "neighbours", "edge_messages"])
def test_in_a_cuda_graph(name, lower, device):
    subject = CASES[name].build(device)
    assert_replays_on_new_values(fxfuse.optimize(subject.model, lower=lower, **ALONE), subject)


@needs_gpu
@pytest.mark.parametrize("name", ["token_loss", "contrastive"])
def test_with_inductors_own_cuda_graphs(name, device):
    subject = CASES[name].build(device)
    step, fast = (
        Step(subject.args, {}, [], True),
        fxfuse.optimize(subject.model, mode="reduce-overhead", **ALONE),
    )
    for _ in range(4):
        step.args[0].data.normal_()
        assert largest_error(step(fast), step(subject.model)) < 1e-4


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["token_loss", "token_log_probs", "transition"])
def test_autocast_is_as_accurate_as_eagers(name, dtype, device):
    subject = CASES[name].build(device)

    def gradients(model, autocast=True):
        leaves = [x.detach().requires_grad_() if x.is_floating_point() else x for x in subject.args]
        with torch.autocast(device, dtype, enabled=autocast):
            out = model(*leaves)
        return torch.autograd.grad(out.sum() * 8, leaves[:2])

    exact, eager = gradients(subject.model, False), gradients(subject.model)
    for mine, theirs, want in zip(gradients(fxfuse.optimize(subject.model, **ALONE)), eager, exact):
        assert rms_error(mine, want.double()) <= 2 * rms_error(theirs, want.double())

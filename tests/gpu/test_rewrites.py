import pytest

from benchmarks import kernels, models
from tests.gpu.cases import MODELS, WORKLOADS, needs_gpu
from tests.passes.harness import rewritten_like_eager

pytestmark = needs_gpu


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload(name, device):
    subject = WORKLOADS[name].build(device)
    rewritten = rewritten_like_eager(subject.model, *subject.args, gradients=not subject.writes_inputs)
    assert kernels.ROWS[name].kind in rewritten.kinds


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name, device):
    subject = MODELS[name].build(device)
    rewritten = rewritten_like_eager(subject.model.eval(), *subject.args)
    assert set(rewritten.kinds) & set(models.MODELS[name].kinds)

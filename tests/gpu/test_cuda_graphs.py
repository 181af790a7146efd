import pytest
import torch

import fxfuse
from benchmarks.kernels import ROWS
from fxfuse.device.error import largest_error
from fxfuse.measure.step import Step
from fxfuse.ops import segment_mul
from tests.gpu.cases import WORKLOADS, needs_gpu

pytestmark = needs_gpu


def assert_replays_on_new_values(ours, subject):
    """Both passes. Capture fails if either waits for the host."""
    step, graph, stream = (
        Step(subject.args, {}, [], backward=True),
        torch.cuda.CUDAGraph(),
        torch.cuda.Stream(),
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(ours)
    with torch.cuda.graph(graph, stream=stream):
        results = step(ours)
    step.args[0].data.normal_()
    graph.replay()
    assert largest_error(results, step(subject.model)) < 1e-4


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row.kind != "segment"])
def test_a_rewritten_workload(name, device):
    subject = WORKLOADS[name].build(device)
    assert_replays_on_new_values(fxfuse.optimize(subject.model, force=True, lower="eager"), subject)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("name", ["segment_rows", "segment_flat"])
def test_segments(name, on_host, device):
    subject = WORKLOADS[name].build(device)
    listed = subject.args[2].tolist()

    def ours(packed, weights, lengths):
        return segment_mul(packed, weights, lengths=listed if on_host else lengths)

    assert_replays_on_new_values(ours, subject)

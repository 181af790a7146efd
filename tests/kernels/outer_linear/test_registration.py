import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.units import MIB
from tests.kernels.helpers import each_path
from tests.kernels.outer_linear.cases import (
    DEEP,
    both_passes,
    make,
)


@each_path
def test_opcheck(kernels, device):
    inputs = make((1, 3, 4, 5, 3, 2, 3), torch.float32, device)
    torch.library.opcheck(torch.ops.fxfuse.outer_linear, (*inputs, kernels, None))


def test_one_compiled_graph_serves_every_length(device):
    compiled = torch.compile(outer_linear, backend="aot_eager", dynamic=True, fullgraph=True)
    for count, sizes in enumerate([(2, 8, 9, 10, 3, 4, 5), (6, 11, 7, 2 * 7, 3, 4, 5)]):
        inputs = make(sizes, torch.float32, device)
        with torch.compiler.set_stance("fail_on_recompile" if count else "default"):
            got = both_passes(compiled, inputs, memory_budget=MIB)
        torch.testing.assert_close(got, both_passes(outer_linear, inputs, memory_budget=MIB))


def test_autocast_does_not_narrow_the_op(device):
    inputs = make(DEEP, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        got = both_passes(outer_linear, inputs)
    torch.testing.assert_close(got, both_passes(outer_linear, inputs), rtol=0, atol=0)


def test_double_backward(device):
    a, _, *rest = make((1, 2, 2, 3, 2, 2, 2), torch.float64, device)
    assert torch.autograd.gradgradcheck(lambda a, *rest: outer_linear(a, a, *rest), (a, *rest))


def test_vmap(device):
    a, b, weight, *_ = (x.detach() for x in make(DEEP, torch.float32, device))
    mapped = torch.vmap(outer_linear, (0, 0, None))(a, b, weight)
    torch.testing.assert_close(mapped, outer_linear(a, b, weight), rtol=1e-4, atol=1e-4)


def test_forward_mode_is_refused(device):
    a, b, weight, *_ = (x.detach() for x in make(DEEP, torch.float32, device))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        outer_linear(forward_ad.make_dual(a, a), b, weight)


def test_export_survives_saving(device):
    class Model(torch.nn.Module):
        def forward(self, a, b, weight):
            return outer_linear(a, b, weight)

    inputs = tuple(x.detach() for x in make(DEEP, torch.float32, device)[:3])
    free = {1: torch.export.Dim("i")}, {1: torch.export.Dim("j")}, None
    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), inputs, dynamic_shapes=free), file)
    longer = make((2, 11, 9, *DEEP[3:]), torch.float32, device)[:3]
    assert torch.equal(torch.export.load(file).module()(*longer), outer_linear(*longer))


def test_threads_in_inference_mode(device):
    cases = [make(DEEP, torch.float32, device) for _ in range(8)]
    run = torch.inference_mode()(lambda inputs: outer_linear(*inputs))
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(run, cases)), [outer_linear(*inputs) for inputs in cases])

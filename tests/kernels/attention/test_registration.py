"""The ops under the rest of torch."""

import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fxfuse.kernels.rel_pos.op import rel_pos_attention, rel_pos_bias
from fxfuse.kernels.window_attention.op import window_attention
from tests.kernels.attention.compare import assert_same, normal
from tests.kernels.helpers import with_gradients


def window(x):
    visible = torch.arange(x.shape[-2], device=x.device) > 2
    return window_attention(x[..., 1:, :], x, x * 2, 1, 0, shift=1, key_padding=visible, blind="mean")


def attention(x):
    return rel_pos_attention(x, x[..., :4, :], x[..., 1:5, :], x[..., :2], x[..., 2:4])


def bias(x):
    return rel_pos_bias(x, x[..., :2], x[..., 2:5])


def bias_in_place(x):
    return rel_pos_bias(x * 2, x[..., :2], x[..., 2:5], inplace=True)


@pytest.fixture(params=[window, attention, bias, bias_in_place])
def function(request):
    return request.param


@pytest.fixture
def x(device):
    return torch.randn(2, 7, 6, device=device)


def test_opcheck(device):
    ops = torch.ops.fxfuse
    q, k, v, rows, columns, log_sum = normal(device, *[(2, 6, 6)] * 3, (2, 6, 2), (2, 6, 3), (2, 6, 1))
    settings = (None, 1, 2, 1, 0, None, "zero", "auto")
    torch.library.opcheck(ops.window_attention_backward, (q, q, k, v, q, log_sum, *settings))
    torch.library.opcheck(
        ops.rel_pos_attention_backward, (q, [q, k, v, rows, columns], q, log_sum, None, "auto")
    )
    torch.library.opcheck(ops.rel_pos_bias_backward, (q, 2, 3, "auto"))
    torch.library.opcheck(ops.rel_pos_bias_, (q, rows, columns, "auto"))
    for each in (q, k, v, rows, columns):
        each.requires_grad_()
    torch.library.opcheck(ops.window_attention, (q, k, v, *settings))
    torch.library.opcheck(ops.rel_pos_attention, (q, k, v, rows, columns, None, "auto"))
    torch.library.opcheck(ops.rel_pos_bias, (q, rows, columns, "auto"))


def test_one_graph_serves_every_length(function, device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(function, backend=counter, fullgraph=True, dynamic=True)
    for length in (9, 16, 70):
        assert_same(compiled, function, normal(device, (2, length, 6)))
    assert counter.frame_count == 1


def test_export_save_and_load(function, x):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    file = io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x,)), file)
    torch.testing.assert_close(torch.export.load(file).module()(x), function(x))


def test_autocast_and_inference_mode_change_nothing(function, x):
    wanted = with_gradients(function, [x], grad := torch.randn_like(function(x)))
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.testing.assert_close(with_gradients(function, [x], grad), wanted, rtol=0, atol=0)
    with torch.inference_mode():
        assert torch.equal(function(x), wanted[0])


def test_the_caller_may_write_to_the_result(function, x):
    assert_same(lambda x: function(x).mul_(2), lambda x: function(x) * 2, [x])


def test_threads(function, x):
    inputs = [x * factor for factor in range(8)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(function, inputs)), list(map(function, inputs)))


def test_first_and_second_derivatives(function, x):
    x = x.double().requires_grad_()
    assert torch.autograd.gradcheck(function, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


@pytest.mark.parametrize("function", [window, attention, bias])
def test_vmap(function, x):
    torch.testing.assert_close(torch.vmap(function)(x), function(x))


def test_forward_mode_raises(function, x):
    with pytest.raises((NotImplementedError, RuntimeError), match="forward-mode"):
        torch.func.jvp(function, (x,), (x,))

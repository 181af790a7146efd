"""The band ops under autograd, function transforms and the compilers."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from fxfuse.kernels.band.op import band_apply, band_scores

OFFSETS = [*range(-4, 5), 11]


class Attention(torch.nn.Module):
    def forward(self, q, k, v):
        scores = band_scores(q, k, 5, 3, dilation=[1, 2], fill=float("-inf"))
        return band_apply(scores.softmax(-1), v, 5, 3, dilation=[1, 2])


def heads(length, **kwargs):
    return tuple(torch.randn(2, length, 4, **kwargs) for _ in "qkv")


@pytest.mark.parametrize("op, columns", [(band_scores, 3), (band_apply, len(OFFSETS))])
@pytest.mark.parametrize("edge", [{"fill": 0.5}, {"edge": "clamp"}, {"edge": "wrap"}], ids=str)
def test_second_derivatives(op, columns, edge):
    inputs = [torch.randn(shape, dtype=torch.double, requires_grad=True) for shape in ((12, columns), (9, 3))]
    assert torch.autograd.gradgradcheck(partial(op, offsets=OFFSETS, **edge), inputs, fast_mode=True)


@pytest.mark.parametrize("trained", range(3))
def test_frozen_operands(trained):
    inputs = heads(12, requires_grad=True)
    want = torch.autograd.grad(Attention()(*inputs).square().sum(), inputs[trained])
    inputs = [x if index == trained else x.detach() for index, x in enumerate(inputs)]
    torch.testing.assert_close(
        torch.autograd.grad(Attention()(*inputs).square().sum(), inputs[trained]), want
    )


@pytest.mark.parametrize("name, keys", [("band_scores", ()), ("band_apply", ()), ("band_spread", (7,))])
def test_opcheck(name, keys, device):
    a, b = (torch.randn(9, 12, device=device).T.requires_grad_() for _ in range(2))
    torch.library.opcheck(
        getattr(torch.ops.fxfuse, name).default, (a, b, *keys, [-4, 1, 9], [1], "fill", 0.0, "auto")
    )


def test_forward_mode_is_refused():
    x = torch.ones(5, 2)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        band_scores(forward_ad.make_dual(x, x), x, 1, 1)


def test_vmap():
    (_, k, v), q = heads(12), torch.randn(2, 3, 12, 4)
    got = torch.vmap(Attention(), (1, None, None))(q, k, v)
    torch.testing.assert_close(got, Attention()(q.transpose(0, 1), k, v))


def test_autocast_inference_mode_and_threads_change_nothing():
    inputs = heads(40)

    def run(_):
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            return Attention()(*inputs)

    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(got, Attention()(*inputs)) for got in pool.map(run, range(8)))


def test_new_lengths_do_not_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(Attention(), backend=counter, fullgraph=True, dynamic=True)
    for length in (7, 40, 101):
        inputs = heads(length, requires_grad=True)
        got, want = (torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (compiled, Attention()))
        torch.testing.assert_close(got, want)
    assert counter.frame_count == 1


def test_reach_may_be_a_symbolic_size():
    def local_sum(p, v):
        return band_apply(p, v, p.shape[-1] - 1, 0)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(local_sum, backend=counter, fullgraph=True, dynamic=True)
    for width in (5, 12):
        p, v = torch.randn(20, width), torch.randn(20, 3)
        assert torch.equal(compiled(p, v), local_sum(p, v))
    assert counter.frame_count == 1


def test_export_keeps_the_length_free():
    shapes = [{1: torch.export.Dim("length", min=2)}] * 3
    saved = io.BytesIO()
    torch.export.save(torch.export.export(Attention(), heads(12), dynamic_shapes=shapes), saved)
    inputs = heads(50)
    assert torch.equal(torch.export.load(saved).module()(*inputs), Attention()(*inputs))

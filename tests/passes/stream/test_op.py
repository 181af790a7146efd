"""The op: its blocks, its compiled body, its backward and its stored form."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.device.meters import peak_bytes
from fxfuse.internals.onednn import has_onednn
from fxfuse.ir.program import Program, Schedule
from fxfuse.kernels import graph_matmul
from fxfuse.kernels.stream import body, loop
from fxfuse.kernels.stream.design import steps_for
from fxfuse.units import MIB
from tests.passes.harness import Rewritten, assert_close, assert_like_eager
from tests.passes.stream.helpers import ALONE, D, M, N, points, programs_of, streamed

CPU = torch.device("cpu")


def token_loss(x, y, labels):
    return F.cross_entropy(F.linear(x, y).float(), labels)


def tokens(rows=N, words=M, depth=D):
    return torch.randn(rows, depth), torch.randn(words, depth), torch.randint(words, (rows,))


@pytest.fixture
def traced():
    with mock.patch.object(body, "_bodies", {}), mock.patch.object(body, "_made", wraps=body._made) as made:
        yield made


@pytest.mark.parametrize("size", [5, 7, 8, 9, 12, 37, 100, 1024])
def test_forced_blocks_are_at_least_three_and_the_last_is_shorter(size):
    (step,) = steps_for(Schedule((size,), (1,), (), MIB, True, False), [size])
    assert size > 2 * step and size % step


def test_one_body_serves_every_length_and_number_of_blocks(traced):
    rewritten = Rewritten(token_loss, dynamic=True, **ALONE)
    for rows in (23, 101, 302):
        assert_like_eager(token_loss, rewritten, *tokens(rows))
    lengths = [call.args[0].fixed_sizes[0] for call in traced.call_args_list]
    assert len(rewritten.graphs) == 1 and lengths.count(None) == 1 and set(lengths) <= {None, 1}


def test_scratch_stays_the_same_at_ten_times_the_length():
    fast = fxfuse.optimize(token_loss, lower="eager", dynamic=True, memory_budget="1MiB")

    def scratch(rows, words):
        x, y, labels = tokens(rows, words, 8)
        leaves = x.requires_grad_(), y.requires_grad_()
        torch.autograd.grad(fast(x, y, labels), leaves)
        return peak_bytes(lambda: torch.autograd.grad(fast(x, y, labels), leaves), CPU) - 2 * (
            x.nbytes + y.nbytes
        )

    assert max(scratch(500, 2000), scratch(5000, 2000), scratch(500, 20000)) < 1.5 * MIB


@pytest.mark.slow
def test_a_compiled_block_of_a_permuted_einsum_keeps_to_its_budget():
    def best_matches(queries, documents):
        return torch.einsum("aid,bjd->abij", queries, documents).amax(-1)

    # Only the reduced axis is long enough to cut.
    leaves = torch.randn(4, 4, 2, requires_grad=True), torch.randn(4, 60001, 2, requires_grad=True)
    fast = fxfuse.optimize(best_matches, memory_budget="2MiB")
    assert_like_eager(best_matches, fast, *leaves)
    peak = peak_bytes(lambda: torch.autograd.grad(fast(*leaves).sum(), leaves), CPU)
    assert peak < leaves[1].nbytes + 2.5 * MIB


def test_a_scalar_loss_makes_each_block_once():
    rewritten = streamed(lambda *xs: token_loss(*xs) * 3, *tokens())
    assert "made in the forward" in " ".join(rewritten.findings.rewrites[0].notes)
    x, y, labels = tokens()
    with mock.patch.object(loop, "backward", side_effect=AssertionError):
        loss = rewritten(x.requires_grad_(), y.requires_grad_(), labels)
        first, second = (torch.autograd.grad(loss, y, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_loss_that_is_written_out_is_followed_to_its_scalar():
    def loss(x, y, labels):
        picked = F.linear(x, y).log_softmax(-1).gather(-1, labels[:, None]).squeeze(-1)
        return -(picked * (labels > 3)).sum() / (labels > 3).sum()

    inputs = [x.to("meta") for x in tokens(4096, 32000, 256)]
    (rewrite,) = fxfuse.explain(
        loss, [inputs[0], inputs[1].requires_grad_(), inputs[2]], target="cpu"
    ).rewrites
    assert "made in the forward" in " ".join(rewrite.notes)
    streamed(loss, *tokens())


def test_small_gradients_survive_fp16_loss_scaling():
    def gradient(function, dtype):
        x, y = (z.detach().to(dtype).requires_grad_() for z in inputs[:2])
        return torch.autograd.grad((function(x, y, inputs[2]) * 1e-4).double() * 2**24, y)[0].double()

    inputs = tokens(64, 4001, 4)
    rewritten, exact = Rewritten(token_loss, **ALONE), gradient(token_loss, torch.float64)
    ours, eager = ((gradient(f, torch.float16) - exact).norm() for f in (rewritten, token_loss))
    assert rewritten.kinds == ["stream"] and ours <= 2 * eager


def test_the_backward_saves_no_more_than_the_inputs():
    rewritten, saved = Rewritten(lambda x, y: (x @ y.T).tanh().softmax(-1) @ y, **ALONE), []
    inputs = [x.requires_grad_() for x in points()]
    rewritten(*inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
        rewritten(*inputs)
    assert saved and max(saved) == M * D


def test_an_unused_result_gives_its_inputs_no_gradient():
    def two(x, y, z):
        s = x @ y.T
        return s.amax(-1), (s * z).sum(-1)

    inputs = [x.requires_grad_() for x in (*points(), torch.randn(M))]
    rewritten = Rewritten(two, lower="eager", **ALONE)
    assert torch.autograd.grad(rewritten(*inputs)[0].sum(), inputs, allow_unused=True)[2] is None
    assert len(programs_of(rewritten)) == 1


def test_opcheck():
    rewritten = streamed(lambda x, y: ((x @ y.T).softmax(-1).amax(-1), (x @ y.T).logsumexp(0)), *points())
    calls = []
    with mock.patch.object(
        loop, "forward", side_effect=lambda *args, real=loop.forward: calls.append(args) or real(*args)
    ):
        rewritten(*(x.requires_grad_() for x in points()))
    program, inputs, sizes, *_ = calls[0]
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    assert set(
        torch.library.opcheck(torch.ops.fxfuse.stream, (inputs, sizes, program.to_text(), [])).values()
    ) == {"SUCCESS"}


# As version 1 stores `(x @ y.T).amax(-1)`. It must load in every later release.
STORED = (
    '{"version":1,"program":{"Program":[[{"Read":[0,[[{"Part":[{"Count":[5,[]]},0,{"Count":[0,[]]}]}],'
    '[{"Part":[{"Count":[3,[]]},null,{"Count":[0,[]]}]}]]]},{"Read":[1,[[{"Part":[{"Count":[3,[]]},null,'
    '{"Count":[0,[]]}]}],[{"Part":[{"Count":[7,[]]},null,{"Count":[0,[]]}]}]]]}],[{"Step":["aten::matmul.default",'
    '{"names":{"self":{"Ref":[0,null]},"other":{"Ref":[1,null]}}},null,true]},{"Step":["aten::amax.default",'
    '{"names":{"self":{"Ref":[2,null]},"dim":[-1],"keepdim":false}},null,true]}],[{"Result":["sum",{"Ref":[3,null]},'
    '[[{"Part":[{"Count":[5,[]]},0,{"Count":[0,[]]}]}]],[{"dtype":"torch.float32"}],[0],{"names":{}},true]}],'
    '{"Schedule":[[2],[1],[],1000,false,false]}]}}'
)  # fmt: skip


def test_a_program_of_version_1_runs():
    x, y = torch.randn(5, 3), torch.randn(3, 7)
    assert_close(torch.ops.fxfuse.stream([x, y], [5], STORED, [])[0], (x @ y).amax(-1))
    stored = json.loads(STORED)
    stored["program"]["Program"].append(None)  # it is no attention
    assert json.loads(Program.from_text(STORED).to_text()) == stored


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version":1', '"version":99', "has version 99"),
        ('{"Schedule"', '{"eval"', "is damaged"),
        ("]}}", "]}", "is damaged"),
        ("aten::amax.default", "builtins::print.default", "no op that it may call"),
        ("aten::amax.default", "aten::zero_.default", "no op that it may call"),
        ("aten::amax.default", "aten::from_file.default", "no op that it may call"),
    ],
)
def test_a_program_is_data_and_a_bad_one_is_refused(old, new, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.fxfuse.stream([torch.randn(5, 3), torch.randn(3, 7)], [5], STORED.replace(old, new), [])


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Linear(D, M)

    def forward(self, x, labels):
        return F.cross_entropy(self.out(x).tanh(), labels)


@pytest.mark.slow
def test_an_exported_stream_trains_at_another_length_in_a_new_process(tmp_path):
    model, example, other = Head(), tokens()[::2], tokens(50)[::2]
    sizes = [{0: torch.export.Dim.DYNAMIC}] * 2
    graph = fxfuse.rewrite(
        torch.export.export(model, example, dynamic_shapes=sizes).module(), example, force=True
    )
    program = torch.export.export(graph, example, dynamic_shapes=sizes)
    assert "fxfuse.stream" in program.graph_module.code
    torch.export.save(program, tmp_path / "head.pt2")
    loss = model(*other)
    torch.save((other, loss, torch.autograd.grad(loss, model.out.weight)), tmp_path / "data.pt")
    script = """if True:
        import torch, fxfuse
        model, (inputs, loss, grads) = torch.export.load("head.pt2").module(), torch.load("data.pt")
        got = model(*inputs)
        torch.testing.assert_close((got, torch.autograd.grad(got, model.out.weight)), (loss, grads))
    """
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.slow
def test_compiled_bodies(traced):
    """Narrow points, a label's score, rows that are looked up and two combiners."""

    def loss(x, y, table, ids):
        s = -(x[:, None] + F.embedding(ids, table)[:, None] - y).square().sum(-1)
        return s.log_softmax(-1).gather(1, ids[:, None]), s.amax(0), s.logsumexp(0)

    streamed(loss, *points(), torch.randn(5, D), torch.randint(5, (N,)), compiles=True)
    assert {call.args[0].compiles for call in traced.call_args_list} == {True}


def test_batched_gradients_and_a_second_derivative_of_sdpa():
    def attend(x, y):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            wide = (x @ y.T)[:, None, None].expand(-1, 1, 2, -1)
            return F.scaled_dot_product_attention(wide, wide, wide).sum((1, 2, 3))

    def derivatives(function):
        out = function(x, y)
        (rows,) = torch.autograd.grad(out, y, torch.eye(N), retain_graph=True, is_grads_batched=True)
        (first,) = torch.autograd.grad(out.square().sum(), x, create_graph=True)
        return rows, *torch.autograd.grad(first.square().sum(), y)

    x, y = (z.requires_grad_() for z in points())
    rewritten = Rewritten(attend, lower="eager", **ALONE)
    for mine, theirs in zip(derivatives(rewritten), derivatives(attend), strict=True):
        assert_close(mine, theirs)
    assert rewritten.kinds == ["stream"]


def test_a_traced_graph_of_layers_scripts_and_takes_vmap():
    model = nn.Sequential(nn.LayerNorm(D), nn.Linear(D, M), nn.GELU(), nn.Linear(M, D))
    graph, x = (
        fxfuse.rewrite(torch.fx.symbolic_trace(model), torch.randn(N, D), force=True),
        torch.randn(2, 9, D),
    )
    assert "fxfuse.stream" in graph.code
    assert_close(torch.jit.script(graph)(x[0]), model(x[0]))
    assert_close(torch.vmap(graph)(x), model(x))


@pytest.mark.slow
def test_a_compiled_maximum_in_bf16_has_a_finite_gradient():
    x, y = (z.requires_grad_() for z in points())
    rewritten = Rewritten(
        lambda x, y: ((x @ y.T).bfloat16() * 1.37 + y[:, 0].bfloat16()).amax(1), compiles=True, **ALONE
    )
    assert torch.autograd.grad(rewritten(x, y).sum(), x)[0].isfinite().all() and rewritten.kinds == ["stream"]


@pytest.mark.slow
@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
def test_few_rows_by_a_large_weight_go_to_onednn():
    with mock.patch.object(graph_matmul, "onednn_matmul", wraps=graph_matmul.onednn_matmul) as product:
        streamed(
            lambda x, y, _: F.linear(x, y).softmax(-1).amax(-1),
            *tokens(7, 2**16, 64),
            compiles=True,
            leaves=2**22,
        )
    # The layer's weight lies by rows, and for the input's gradient by columns.
    assert {call.args[1].is_contiguous() for call in product.call_args_list} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("fallback_random", [False, True])
def test_compiled_dropout_has_one_mask_for_both_passes(fallback_random):
    def noisy(x, y):
        return F.dropout(x @ y.T, 0.25).sum(-1)

    x, y = torch.ones(N, 1, requires_grad=True), torch.ones(M, 1)
    with torch._inductor.config.patch(fallback_random=fallback_random):
        rewritten, sums = Rewritten(noisy, compiles=True, **ALONE), []
        for function in (rewritten, noisy if fallback_random else rewritten):
            torch.manual_seed(3)
            sums.append(function(x, y))
        assert_close(torch.autograd.grad(sums[0].sum(), x)[0].flatten(), sums[1])
    assert rewritten.kinds == ["stream"] and sums[0].std() > 1

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.fx import symbolic_trace
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fxfuse
from fxfuse.errors import MemoryBudgetError, ShapeError
from tests.front.models import Outer, from_dynamo, outer_inputs
from tests.passes.harness import assert_like_eager

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
OTHER_INPUTS = "rewrote this graph for other inputs"


class LinearAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.out = nn.LayerNorm(4), nn.Linear(4, 3)

    def forward(self, q, k, v):
        return self.out(self.norm((q @ k.transpose(-1, -2)) @ v))


def qkv(batch=2, length=256, **where):
    return tuple(torch.randn(batch, length, 4, **where) for _ in range(3))


def flops(function, *inputs):
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    return counter.get_total_flops()


def exported(model, inputs):
    sizes = {0: Dim("batch"), 1: Dim("length")}
    return torch.export.export(model, inputs, dynamic_shapes=[sizes] * len(inputs)).module()


def saved_and_loaded(scripted):
    return torch.jit.load(io.BytesIO(scripted.save_to_buffer()))


@pytest.mark.parametrize("capture", [lambda model, _: symbolic_trace(model), exported], ids=["fx", "export"])
def test_the_result_is_cheaper_takes_other_sizes_and_leaves_the_input_alone(capture):
    gm = capture(LinearAttention(), qkv())
    code, metas = gm.code, [set(node.meta) for node in gm.graph.nodes]
    new = fxfuse.rewrite(gm, qkv())
    assert (gm.code, str(gm.graph.python_code("self").src)) == (code, code)
    assert [set(node.meta) for node in gm.graph.nodes] == metas
    assert all(new.get_parameter(name) is parameter for name, parameter in gm.named_parameters())
    assert list(new.state_dict()) == list(gm.state_dict())
    assert flops(new, *qkv()) < flops(gm, *qkv()) / 10
    for inputs in (qkv(), qkv(3, 7), qkv(1, 1), qkv(2, 0)):
        assert_like_eager(gm, new, *inputs)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_from_dynamo(dynamic):
    gm, inputs = from_dynamo(LinearAttention(), *qkv(), dynamic=dynamic)
    code = gm.code
    new = fxfuse.rewrite(gm, inputs)
    assert gm.code == code and flops(new, *inputs) < flops(gm, *inputs) / 10
    torch.testing.assert_close(new(*inputs), gm(*inputs), rtol=1e-4, atol=1e-4)


def test_it_serves_as_a_backend_and_reaches_into_a_checkpoint():
    model = LinearAttention()

    def step(*inputs):
        return checkpoint(model, *inputs, use_reentrant=False)

    compiled = torch.compile(step, backend=fxfuse.rewrite, dynamic=True)
    for inputs in (qkv(), qkv(3, 200)):
        assert_like_eager(step, compiled, *inputs)
    gm, inputs = from_dynamo(step, *qkv(), dynamic=False)
    assert flops(fxfuse.rewrite(gm, inputs), *inputs) < flops(gm, *inputs) / 10


@pytest.mark.parametrize(
    "kept",
    [
        lambda gm: saved_and_loaded(torch.jit.script(gm)),
        lambda gm: pickle.loads(pickle.dumps(gm)),
        copy.deepcopy,
        lambda gm: exported(gm, qkv()),
        lambda gm: torch.compile(gm, backend="aot_eager", fullgraph=True),
    ],
    ids=["script", "pickle", "deepcopy", "export", "compile"],
)
def test_the_result_scripts_saves_exports_and_compiles(kept):
    model = LinearAttention()
    new = fxfuse.rewrite(symbolic_trace(model), qkv())
    assert "fxfuse." not in new.code
    again, inputs = kept(new), qkv(3, 9)
    torch.testing.assert_close(again(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


def test_an_einsum_gets_its_order_written_out_since_torchscript_goes_from_left_to_right():
    gm = symbolic_trace(lambda q, k, v: torch.einsum("bic,bjc,bjd->bid", q, k, v))
    assert "einsum" not in fxfuse.rewrite(gm, qkv()).code


def test_trying_other_sizes_logs_no_traceback(monkeypatch):
    logged = []
    monkeypatch.setattr(torch._subclasses.fake_tensor.log, "callHandlers", logged.append)
    fxfuse.rewrite(symbolic_trace(Outer()), outer_inputs(), force=True)
    assert logged == []


def test_a_graph_with_one_of_the_ops_scripts_too():
    model = Outer()
    new = fxfuse.rewrite(symbolic_trace(model), outer_inputs(), force=True)
    assert "fxfuse.outer_linear" in new.code
    assert_like_eager(model, new, *outer_inputs(length=7, depth=3))
    inputs = outer_inputs(length=2)
    torch.testing.assert_close(saved_and_loaded(torch.jit.script(new))(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("inputs", "needed"),
    [
        ([x[0] for x in qkv()], r"q\.dim\(\) == 3"),
        (qkv(dtype=torch.bfloat16), "q to be fp32 or fp64"),
        ((qkv()[0], *qkv(batch=1)[1:]), r"size\(0\) == \w\.size\(0\)"),
    ],
)
def test_what_the_rewrite_relied_on_is_asserted(inputs, needed):
    new = fxfuse.rewrite(symbolic_trace(lambda q, k, v: (q @ k.mT) @ v), qkv())
    with pytest.raises(AssertionError, match=f"{OTHER_INPUTS}.*{needed}"):
        new(*inputs)
    with pytest.raises(torch.jit.Error, match=needed):
        torch.jit.script(new)(*inputs)


def test_autocast_must_be_as_it_was():
    gm = symbolic_trace(LinearAttention())
    plain = fxfuse.rewrite(gm, qkv())
    with torch.autocast("cpu", torch.bfloat16):
        cast = fxfuse.rewrite(gm, qkv(), force=True)
        assert_like_eager(gm, cast, *qkv(), gradients=False)
        with pytest.raises(AssertionError, match="autocast to be off"):
            plain(*qkv())
    with pytest.raises(AssertionError, match="autocast to be torch.bfloat16"):
        cast(*qkv())


def test_an_example_with_a_batch_of_one_gives_a_graph_for_any_batch():
    model = LinearAttention()
    new = fxfuse.rewrite(symbolic_trace(model), qkv(batch=1))
    assert flops(new, *qkv()) < flops(model, *qkv()) / 10
    assert_like_eager(model, new, *qkv(batch=5))


def test_a_size_that_broadcast_in_the_example_must_go_on_doing_so():
    gm = symbolic_trace(lambda a, b, c: (a[:, :, None] * b[None]).sum(1) @ c)
    example = torch.randn(30, 1), torch.randn(20, 10), torch.randn(10, 2)
    new = fxfuse.rewrite(gm, example, force=True)
    assert_like_eager(gm, new, *example)
    with pytest.raises(AssertionError, match=r"a\.size\(1\) == 1"):
        new(torch.randn(30, 20), *example[1:])


def test_a_number_among_the_inputs_is_read_at_run_time():
    gm = symbolic_trace(lambda q, k, v, scale, rows: ((q * scale) @ k.mT @ v)[:, :rows])
    new = fxfuse.rewrite(gm, (*qkv(), 0.5, 200))
    assert flops(new, *qkv(), 0.5, 200) < flops(gm, *qkv(), 0.5, 200) / 10
    assert_like_eager(gm, new, *qkv(), -3.0, 17)


def test_the_result_follows_its_inputs_to_another_device_and_to_fp64():
    def rewritten(extra):
        def function(q, k, v):
            scores = q @ k.mT
            return scores @ v + extra(scores)

        new = fxfuse.rewrite(symbolic_trace(function), qkv())
        assert flops(new, *qkv()) < flops(function, *qkv()) / 10
        return new

    assert rewritten(lambda scores: scores.new_ones(4))(*qkv(device="meta")).is_meta
    assert rewritten(lambda scores: scores.shape[1])(*qkv(dtype=torch.float64)).dtype == torch.float64


def test_dynamic_false_takes_the_examples_sizes_only():
    new = fxfuse.rewrite(symbolic_trace(LinearAttention()), qkv(), dynamic=False)
    assert new(*qkv()).shape == (2, 256, 3)
    with pytest.raises(AssertionError, match=r"q\.size\(1\) == 256"):
        new(*qkv(length=9))


def test_a_graph_with_nothing_to_rewrite_gains_no_assertions():
    gm = symbolic_trace(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    new = fxfuse.rewrite(gm, torch.randn(3, 4))
    assert new is not gm and new.code == gm.code


def test_a_layer_with_a_hook_stays_a_call():
    model, seen = Outer(), []
    model.out.register_forward_hook(lambda *_: seen.append("fired"))
    fxfuse.rewrite(symbolic_trace(model), outer_inputs(), force=True)(*outer_inputs())
    assert seen == ["fired"]


def test_meta_inputs_plan_for_sizes_that_would_not_fit():
    model = LinearAttention()
    new = fxfuse.rewrite(symbolic_trace(model), qkv(length=10**7, device="meta"))
    assert flops(new, *qkv()) < flops(model, *qkv()) / 10


def test_a_memory_budget_slices_or_says_what_it_needs():
    gm = symbolic_trace(lambda a, b, c: torch.einsum("ij,jk,ik->ik", a, b, c).sum(0))
    inputs = torch.randn(3, 128, 128).unbind()
    new = fxfuse.rewrite(gm, inputs, memory_budget="16KiB")
    assert "fxfuse.contract" in new.code
    assert_like_eager(gm, new, *inputs)
    with pytest.raises(MemoryBudgetError):
        fxfuse.rewrite(gm, inputs, memory_budget=1)


@pytest.mark.parametrize(
    ("graph", "inputs", "options", "error", "message"),
    [
        (lambda model: model, qkv(), {}, TypeError, "symbolic_trace"),
        (symbolic_trace, qkv()[:2], {}, TypeError, r"takes 3 inputs \(q, k, v\), but the example has 2"),
        (symbolic_trace, (*qkv()[:2], object()), {}, TypeError, "holds a.* object"),
        (symbolic_trace, (*qkv()[:2], torch.randn(5, 4)), {}, ShapeError, "matmul"),
        (symbolic_trace, qkv(), {"mode": "max-autotune"}, ValueError, "compiles nothing"),
        (symbolic_trace, qkv(), {"forse": True}, TypeError, "did you mean 'force'"),
    ],
)
def test_bad_arguments_are_named(graph, inputs, options, error, message):
    with pytest.raises(error, match=message):
        fxfuse.rewrite(graph(LinearAttention()), inputs, **options)


def test_e3nns_tensor_product_is_replanned_and_scripts():
    e3nn, o3 = pytest.importorskip("e3nn"), pytest.importorskip("e3nn.o3")
    defaults = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(jit_mode="eager", optimize_einsums=False)
    try:
        product = o3.FullyConnectedTensorProduct("8x0e+8x1o", "0e+1o", "8x0e+8x1o")
    finally:
        e3nn.set_optimization_defaults(**defaults)
    gm = product._compiled_main_left_right

    def inputs(batch):
        return torch.randn(batch, 32), torch.randn(batch, 4), product.weight.detach()

    new = fxfuse.rewrite(gm, inputs(64), force=True)
    assert new.code.count("einsum(") < gm.code.count("einsum(")
    for batch in (64, 3, 1):
        assert_like_eager(gm, saved_and_loaded(torch.jit.script(new)), *inputs(batch))

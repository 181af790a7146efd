import pickle
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.internals import compiler
from tests.front.models import Outer, outer_inputs

EAGER = {"lower": "eager", "force": True}

COMPILE_FX = "torch._inductor.compile_fx.compile_fx"


@pytest.mark.parametrize(
    "how",
    [{"backend": fxfuse.Backend(**EAGER)}, {"backend": "fxfuse", "options": EAGER}],
    ids=["object", "name"],
)
def test_torch_compile_takes_the_backend(how, compiled_graphs):
    model, inputs = Outer(), outer_inputs()
    assert_close(torch.compile(model, **how)(*inputs), model(*inputs))
    assert compiled_graphs == [["outer_linear"]]


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"mode": "reduce-overhead"}, {"triton.cudagraphs": True}),
        ({"options": {"force": True, "epilogue-fusion": False}}, {"epilogue_fusion": False}),
    ],
)
def test_inductor_gets_its_own_modes_and_options(how, expected, monkeypatch):
    received = {}
    monkeypatch.setattr(COMPILE_FX, lambda gm, _, **how: received.update(how["config_patches"]) or gm)
    torch.compile(nn.ReLU(), backend="fxfuse", **how)(torch.ones(2))
    assert expected.items() <= received.items() and "force" not in received


@pytest.mark.parametrize(
    "options",
    [{"options": {"epilogue-fusion": False, "force": True}}, {"epilogue_fusion": False, "force": True}],
)
def test_optimize_takes_inductors_options_and_keeps_them_in_a_pickle(options, monkeypatch, compiled_graphs):
    received = {}
    monkeypatch.setattr(COMPILE_FX, lambda gm, _, **how: received.update(how["config_patches"]) or gm)
    pickle.loads(pickle.dumps(fxfuse.optimize(Outer(), **options)))(*outer_inputs())
    assert received["epilogue_fusion"] is False and compiled_graphs == [["outer_linear"]]


def test_a_bad_option_of_torch_compile_keeps_its_class_and_message():
    with pytest.raises(TypeError, match=r"unknown option 'froce'; did you mean 'force'\?$"):
        torch.compile(nn.ReLU(), backend="fxfuse", options={"froce": True})(torch.ones(2))


def test_options_that_a_backend_cannot_honour_are_refused():
    with pytest.raises(ValueError, match="arguments of torch.compile"):
        fxfuse.Backend(dynamic=True)


def test_an_unmet_budget_is_a_value_error():
    with pytest.raises(ValueError, match="memory_budget"):
        fxfuse.optimize(Outer(), memory_budget=1, **EAGER)(*outer_inputs())


@pytest.mark.parametrize(("options", "reuses"), [({}, False), ({"allow_buffer_reuse": True}, True)])
def test_with_checkpoints_inductor_keeps_no_buffers_for_reuse_unless_asked(options, reuses):
    def model(x):
        return checkpoint(lambda x: (x @ x.T) @ x, x, use_reentrant=False)

    with mock.patch.object(compiler, "compile_with_inductor", side_effect=lambda gm, *_: gm.forward) as lower:
        fxfuse.optimize(model, force=True, options=options)(torch.randn(9, 2, requires_grad=True))
    assert lower.call_args.args[2]["allow_buffer_reuse"] == reuses


def test_the_compile_cache_serves_only_the_source_that_filled_it(monkeypatch):
    hits = []
    for digest in ("old", "old", "new"):
        monkeypatch.setattr("fxfuse.step.compile.source_digest", lambda digest=digest: digest)
        torch.compiler.reset()
        counters.clear()
        torch.compile(lambda x: x @ x, backend="fxfuse")(torch.ones(9, 9))
        hits.append(counters["aot_autograd"]["autograd_cache_hit"])
    assert hits == [0, 1, 0]


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


class TwoOuters(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Outer(out=4), Outer()

    def forward(self, a, b):
        pairs = self.first(a, b).tanh()
        return self.second(pairs, pairs)


def test_ddp_splits_the_graph_only_after_the_rewrites(process_group, compiled_graphs, monkeypatch):
    pieces = []
    monkeypatch.setattr(COMPILE_FX, lambda gm, _, **__: pieces.append(gm) or gm)
    monkeypatch.setattr(torch.distributed, "_DEFAULT_FIRST_BUCKET_BYTES", 1)
    model, inputs = TwoOuters(), outer_inputs()
    expected = torch.autograd.grad(model(*inputs).sum(), list(model.parameters()))
    ddp = nn.parallel.DistributedDataParallel(fxfuse.optimize(model, force=True), bucket_cap_mb=1e-5)
    ddp(*inputs).sum().backward()
    assert compiled_graphs == [["outer_linear"] * 2]
    assert len(pieces) > 1
    assert_close([x.grad for x in model.parameters()], list(expected))


def test_the_class_in_place_of_an_instance_is_named_and_does_no_lasting_harm():
    with pytest.raises(RuntimeError, match=r"pass backend=fxfuse.Backend\(\)"):
        torch.compile(torch.sin, backend=fxfuse.Backend)(torch.ones(2))
    torch.compiler.reset()

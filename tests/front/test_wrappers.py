"""Methods of an optimised module that hand the work to a submodule."""

import asyncio
import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxfuse
from tests.front.models import Outer, outer_inputs

FUSED = ["outer_linear"]


def optimize(model, **options):
    return fxfuse.optimize(model, lower="eager", force=True, **options)


class Predicting(Outer):
    def predict(self, a, b):
        return self(a, b)

    def inherited(self, a, b):
        return self(a, b)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Predicting()
        self.listed = nn.ModuleList([self.net])
        self.aliased = self.net.predict

    def __getattr__(self, name):
        return self.net.inherited if name == "inherited" else super().__getattr__(name)

    def forward(self, a, b):
        return {"scores": self.directly(a, b), "a": a}

    def directly(self, a, b):
        return self.net(a, b)

    def delegating(self, a, b):
        return self.net.predict(a, b)

    def indexing(self, a, b):
        return self.listed[0](a, b)

    def streaming(self, a, b):
        yield self.net(a, b)

    async def awaiting(self, a, b):
        return self.net(a, b)

    def checkpointed(self, a, b, use_reentrant):
        return checkpoint(self.net, a, b, use_reentrant=use_reentrant)


CALLS = {
    **{name: lambda x: x for name in ("directly", "delegating", "indexing", "aliased", "inherited")},
    "streaming": next,
    "awaiting": asyncio.run,
}


def test_every_way_to_delegate_is_optimised_and_the_original_stays_as_it_was(monkeypatch):
    model, inputs, runs = Wrapper(), outer_inputs(), []
    fast, attributes, expected = optimize(model), set(vars(model.net)), model.net(*inputs)
    monkeypatch.setattr(
        "fxfuse.step.prepare.run_as_it_is", lambda gm: lambda *xs: (runs.append(name), gm(*xs))[1]
    )
    for name, finish in CALLS.items():
        for each in (fast, model):
            assert_close(finish(getattr(each, name)(*inputs)), expected)
    assert runs == list(CALLS)
    assert [x.kind for x in fxfuse.report_of(fast).rewrites] == FUSED
    assert fast.net is model.net and set(vars(model.net)) == attributes


def test_only_forward_discards(compiled_graphs):
    fast, inputs = optimize(Wrapper(), discard="a"), outer_inputs()
    result = fast(*inputs)
    assert result["a"] is None
    assert_close(fast.directly(*inputs), result["scores"])
    assert compiled_graphs == [FUSED] * 2


def test_a_hook_added_later_takes_effect_and_sees_the_module_itself():
    model, inputs = Wrapper(), outer_inputs()
    fast, shifts = optimize(model), {model.net.out: 1}
    before = fast.directly(*inputs)
    with model.net.out.register_forward_hook(lambda module, _, result: result + shifts[module]):
        assert_close(fast.directly(*inputs), before + 1)
    assert_close(fast.directly(*inputs), before)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_runs_the_same_code_both_times(use_reentrant, compiled_graphs):
    model, inputs = Wrapper(), outer_inputs(requires_grad=True)
    optimize(model).checkpointed(*inputs, use_reentrant).sum().backward()
    assert_close(inputs[0].grad, torch.autograd.grad(model.net(*inputs).sum(), inputs[0])[0])
    assert compiled_graphs == []


def test_threads_share_one_compilation_and_leave_nothing_behind(compiled_graphs):
    model, inputs = Wrapper(), outer_inputs()
    model.net.out.register_forward_hook(lambda *_: None)
    fast, attributes = optimize(model), set(vars(model.net))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda each: each.delegating(*inputs), [fast, model] * 12))
    assert_close(results, results[1:2] * 24)
    assert compiled_graphs == [FUSED] and set(vars(model.net)) == attributes


def test_methods_that_are_put_back_leave_the_original_eager_and_the_twin_compiled(compiled_graphs):
    model, inputs = Wrapper(), outer_inputs()
    fast = optimize(model)
    for name in ("forward", "directly", "aliased", "inherited"):
        setattr(fast, name, getattr(fast, name))
        getattr(model, name)(*inputs)
    assert compiled_graphs == []
    fast(*inputs)
    assert compiled_graphs == [FUSED]
    assert_close(pickle.loads(pickle.dumps(model))(*inputs), model(*inputs))


def test_a_copy_delegates_to_its_own_submodule(compiled_graphs):
    model, inputs = Wrapper(), outer_inputs()
    copied = copy.deepcopy(optimize(model))
    nn.init.zeros_(model.net.out.weight)
    assert copied.aliased(*inputs).std(0).all() and compiled_graphs == [FUSED]


@pytest.mark.parametrize("patch", [None, lambda forward: forward, lambda forward: lambda *xs: forward(*xs)])
def test_an_optimised_wrapper_inside_another_model_is_one_graph(patch, compiled_graphs):
    model, inputs = Wrapper(), outer_inputs()
    if patch:
        model.forward = patch(model.forward)
    inner = optimize(model)

    def outer(a, b):
        return inner(a, b)["scores"] + inner.delegating(a, b) + inner.aliased(a, b)

    assert_close(optimize(outer, fullgraph=True)(*inputs), 3 * model.net(*inputs))
    assert len(compiled_graphs) == 1 and "outer_linear" in compiled_graphs[0]


def test_the_twins_class_does_not_keep_the_weights():
    fast = optimize(Predicting())
    fast.predict(*outer_inputs())
    kind, weight = type(fast), weakref.ref(fast.out.weight)
    del fast
    gc.collect()
    assert weight() is None and issubclass(kind, Predicting)


@pytest.mark.parametrize("method", ["lora", "prompt"])
def test_a_peft_model_generates_through_compiled_code(method):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=16)
    adapters = {
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, fan_in_fan_out=True),
        "prompt": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    }
    model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapters[method]).eval()
    fast, prompt = fxfuse.optimize(model, lower="eager", discard="logits"), torch.randint(20, (1, 4))

    def logits(each):
        settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        return each.generate(input_ids=prompt, **settings).logits

    assert_close(logits(fast), logits(model))
    graphs = fxfuse.report_of(fast).graphs
    assert "lm_head" in graphs[-1].before.code
    with fast.disable_adapter():
        assert_close(logits(fast), logits(model))
    assert len(fxfuse.report_of(fast).graphs) == len(graphs) + 1
    assert model(prompt).logits is not None

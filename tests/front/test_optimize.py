import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxfuse
from tests.front.models import Outer, outer_inputs

FUSED = ["outer_linear"]


def optimize(model, **options):
    return fxfuse.optimize(model, lower="eager", force=True, **options)


UNIMPORTABLE = """
import torch
calls, scale = 0, 2
def chain(q, k, v):
    global calls
    calls += 1
    return torch.matmul(q @ k.mT * scale, v)
"""


@pytest.mark.parametrize("module_name", ["not_imported", "__main__"])
def test_code_whose_module_cannot_be_imported(compiled_graphs, module_name):
    names, (q, k, v) = {"__name__": module_name}, torch.randn(3, 20, 4, dtype=torch.float64)
    exec(UNIMPORTABLE, names)
    fast = optimize(names["chain"])
    for names["scale"] in (2, 3):
        assert_close(fast(q, k, v), q @ k.mT @ v * names["scale"])
    assert compiled_graphs[0] == ["contraction"] and names["calls"] == 2


def test_the_twin_is_rewritten_and_the_original_stays_eager(compiled_graphs):
    model, inputs = Outer(), outer_inputs()
    fast = optimize(model)
    expected = model(*inputs)
    assert compiled_graphs == []
    assert_close(fast(*inputs), expected)
    assert compiled_graphs == [FUSED]


def test_the_twin_looks_like_the_original():
    model = Outer()
    fast = optimize(model)
    assert isinstance(fast, Outer)
    assert repr(fast) == repr(model) and str(type(fast)) == str(Outer)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    assert list(fast.state_dict()) == list(model.state_dict())


def test_state_is_shared_both_ways():
    model, inputs = Outer(), outer_inputs()
    fast = optimize(model)
    fast(*inputs)
    fast.eval()
    assert not model.training
    model.out = nn.Linear(16, 7)
    model.register_forward_hook(lambda _, __, result: result + 1)
    assert_close(fast(*inputs), model(*inputs))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
def test_a_copy_is_optimised_and_independent(clone, compiled_graphs):
    model, inputs = Outer(), outer_inputs()
    copied = clone(optimize(model))
    assert_close(copied(*inputs), model(*inputs))
    assert compiled_graphs == [FUSED]
    assert copied.out.weight.data_ptr() != model.out.weight.data_ptr()


def test_a_shallow_copy_shares_the_weights_but_not_the_mode(compiled_graphs):
    fast = optimize(Outer())
    copied = copy.copy(fast).eval()
    copied(*outer_inputs())
    assert fast.training and copied.out.weight is fast.out.weight and compiled_graphs == [FUSED]


def test_a_slice_of_an_optimised_sequential_can_be_copied():
    layers = optimize(nn.Sequential(nn.Tanh(), nn.ReLU()))[:1]
    assert_close(copy.deepcopy(layers)(-torch.ones(2)), -torch.ones(2).tanh())


def test_a_module_that_was_compiled_before_is_still_rewritten(compiled_graphs):
    in_place = Outer()
    in_place.compile(backend="eager")
    for model in (in_place, torch.compile(Outer(), backend="eager")):
        optimize(model)(*outer_inputs())
    assert compiled_graphs == [FUSED] * 2


def test_a_lazy_layer_may_be_inside_a_model_but_not_be_the_model():
    assert optimize(nn.Sequential(nn.LazyLinear(2)))(torch.ones(3)).shape == (2,)
    with pytest.raises(ValueError, match="call it once"):
        optimize(nn.LazyLinear(2))


def test_optimising_again_replaces_the_options(compiled_graphs):
    optimize(optimize(Outer()), disable="outer_linear, contraction, stream")(*outer_inputs())
    assert compiled_graphs == [[]]


def test_a_forward_set_on_the_instance_is_the_one_optimised(compiled_graphs):
    model, inputs = Outer(), outer_inputs()
    model.forward = lambda a, b: -Outer.forward(model, a, b)
    assert_close(optimize(model)(*inputs), model(*inputs))
    assert compiled_graphs == [FUSED]


def test_a_function_keeps_its_name_and_keywords(compiled_graphs):
    model, (a, b) = Outer(), outer_inputs()

    def scaled(a, *, b, self=1):
        return model(a, b).sin() * self

    fast = optimize(scaled)
    assert fast.__name__ == "scaled"
    assert_close(fast(a, b=b, self=3), scaled(a, b=b, self=3))
    assert compiled_graphs == [FUSED]


@pytest.mark.parametrize(
    ("model", "message"), [(Outer, "pass an instance"), ("model.pt", "a module or a function, not str")]
)
def test_what_is_no_model_is_refused(model, message):
    with pytest.raises(TypeError, match=message):
        fxfuse.optimize(model)


def test_twenty_lengths_take_two_graphs(compiled_graphs):
    model = Outer()
    fast = optimize(model)
    for length in range(7, 27):
        inputs = outer_inputs(length)
        assert_close(fast(*inputs), model(*inputs))
    assert compiled_graphs == [FUSED] * 2


@pytest.mark.parametrize("has_break", [False, True])
def test_ten_models_do_not_share_a_recompile_limit(has_break, compiled_graphs):
    class Pointwise(nn.Module):
        def forward(self, x):
            if has_break:
                torch._dynamo.graph_break()
            return getattr(x, self.method)()

    for method in ("sin", "cos", "tan", "exp", "abs", "neg", "relu", "tanh", "erf", "sign"):
        model = Pointwise()
        model.method = method
        optimize(model)(torch.ones(2))
    assert len(compiled_graphs) == 10


def test_one_model_still_has_a_recompile_limit(compiled_graphs):
    fast = optimize(lambda x: x.sin(), dynamic=False)
    for length in range(10):
        fast(torch.ones(length))
    assert len(compiled_graphs) == 8


def test_threads_share_one_compilation(compiled_graphs):
    model = Outer()
    fast = optimize(model)
    batches = [outer_inputs() for _ in range(16)]
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(lambda inputs: fast(*inputs), batches))
    assert_close(results, [model(*inputs) for inputs in batches])
    assert compiled_graphs == [FUSED]


def test_generate_runs_through_the_compiled_forward(compiled_graphs):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2, n_positions=16)
    model = transformers.GPT2LMHeadModel(config).eval()
    prompt = torch.randint(20, (1, 4))
    settings = {
        "max_new_tokens": 2,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    got = fxfuse.optimize(model, lower="eager").generate(prompt, **settings)
    assert compiled_graphs
    assert_close(got.logits, model.generate(prompt, **settings).logits)

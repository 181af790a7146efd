"""`einsum_shape` and `EfficientShapeProp`, against torch itself."""

import copy

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx import symbolic_trace
from torch.fx.passes.shape_prop import ShapeProp
from torch.utils._pytree import tree_map_only

from fxfuse import EfficientShapeProp, einsum_shape
from fxfuse.device.meters import peak_bytes
from fxfuse.errors import ShapeError
from tests.front.models import from_dynamo


@st.composite
def einsums(draw):
    """Most are valid. The rest have one character or one size out of place."""
    sizes = draw(st.fixed_dictionaries({label: st.integers(0, 3) for label in "abcAB"}))
    batch = draw(st.lists(st.integers(0, 3), max_size=2))

    def with_dots(labels):
        cut = draw(st.integers(0, len(labels)))
        return labels[:cut], labels[cut:]

    terms, shapes = [], []
    for labels in draw(st.lists(st.text("abcAB", max_size=3), min_size=1, max_size=4)):
        own = {label: draw(st.sampled_from([size, size, 1])) for label, size in sizes.items()}
        before, after = with_dots(labels)
        dots = draw(st.sampled_from(["", "..."]))
        hidden = [draw(st.sampled_from([size, 1])) for size in batch[draw(st.integers(0, 2)) :] if dots]
        terms.append(before + dots + after)
        shapes.append([*map(own.get, before), *hidden, *map(own.get, after)])
    equation = ",".join(terms)
    if draw(st.booleans()):
        used = draw(st.permutations(sorted(sizes.keys() & set(equation))))
        output = "".join(used[: draw(st.integers(0, len(used)))])
        equation += "->" + draw(st.sampled_from(["", "..."])).join(with_dots(output))
    equation = draw(st.sampled_from(["", "", "", " ", " ", *"a.,->1é\t", "...", "->"])).join(
        with_dots(equation)
    )
    if shapes[0] and draw(st.integers(0, 5)) == 0:
        shapes[0][-1] += 2
    return equation, shapes


def agrees_with_torch(equation, shapes):
    try:
        with torch.backends.opt_einsum.flags(enabled=False):  # the path search has a stricter parser
            wanted = torch.einsum(equation, *map(torch.zeros, shapes)).shape
    except RuntimeError:
        with pytest.raises(ValueError) as refusal:
            einsum_shape(equation, *shapes)
        assert all(repr(part) in str(refusal.value) for part in (equation, *map(tuple, shapes)))
    else:
        assert einsum_shape(equation, *shapes) == wanted


@settings(max_examples=300, deadline=None, derandomize=True)
@given(einsums())
@example(("i,i", [[0], [1]]))
@example(("ii", [[1, 3]]))
@example(("...->", [[2, 3]]))
@example(("i->...i", [[2]]))
@example(("", [[]]))
@example(("i- >i", [[2]]))
@example((". ..", [[2]]))
@example(("bA", [[2, 3]]))
def test_einsum_shape_accepts_and_refuses_what_torch_does(case):
    agrees_with_torch(*case)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(["a", "b", "B", ",", " ", ".", "...", "->", "-", ">"]), max_size=6).map("".join),
    st.lists(st.lists(st.integers(1, 2), max_size=2), min_size=1, max_size=2),
)
def test_einsum_shape_on_arbitrary_text(equation, shapes):
    agrees_with_torch(equation, shapes)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("i",), ValueError, "on shapes none"),
        (("i", [-1]), ValueError, "negative"),
        ((None, [2]), TypeError, "must be a string"),
        (("i", [2.5]), TypeError, "whole numbers"),
        (("i", 3), TypeError, "whole numbers"),
        (("i", torch.tensor([2, 3])), TypeError, r"\.shape"),
    ],
)
def test_einsum_shape_names_a_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        einsum_shape(*arguments)


def annotations(gm):
    def described(meta):
        strides = [stride for stride, size in zip(meta.stride, meta.shape) if size > 1 and all(meta.shape)]
        return tuple(meta.shape), meta.dtype, strides

    metas = {node.name: node.meta.get("tensor_meta") for node in gm.graph.nodes if node.op != "output"}
    return {name: described(meta) for name, meta in metas.items() if hasattr(meta, "shape")}


def assert_like_running(gm, *inputs, stand_ins=None):
    ran = copy.deepcopy(gm)
    ShapeProp(ran).propagate(*copy.deepcopy(inputs))
    EfficientShapeProp(gm).propagate(*(stand_ins or inputs))
    assert annotations(gm) == annotations(ran) != {}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(einsums())
def test_an_einsum_node_gets_its_real_shape_and_strides_or_a_quoted_refusal(case):
    equation, shapes = case
    graph = torch.fx.Graph()
    operands = [graph.placeholder(f"x{place}") for place in range(len(shapes))]
    graph.output(graph.call_function(torch.einsum, (equation, *operands)))
    gm, inputs = torch.fx.GraphModule({}, graph), [torch.zeros(shape) for shape in shapes]
    try:
        gm(*inputs)
    except (RuntimeError, ValueError, LookupError):  # the last two are opt_einsum's
        with pytest.raises(ShapeError) as refusal:
            EfficientShapeProp(gm).propagate(*inputs)
        assert repr(equation) in str(refusal.value)
    else:
        assert_like_running(gm, *inputs)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop, self.out = nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(16, 3)
        nn.utils.parametrizations.spectral_norm(self.out)
        self.scale = nn.Parameter(torch.ones(4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, a, b):
        a = self.drop(self.norm(a.mul_(2))) * self.scale
        outer = torch.einsum("...bac,...dae->...bdce", a.transpose(0, 1), b)
        first, rest = self.out(outer.flatten(-2)).split([1, 2], -1)
        return (first.expand(-1, -1, 2) + rest + self.calls).permute(2, 0, 1).half()


def mixed_inputs(length=7, **where):
    return torch.randn(6, 5, 4, **where), torch.randn(length, 6, 4, **where)


@pytest.mark.parametrize("kind", ["real", "meta", "fake"])
@pytest.mark.parametrize("capture", ["fx", "export"])
def test_every_node_is_annotated_as_a_real_run_would(capture, kind):
    model, inputs = Mixed(), mixed_inputs()
    gm = symbolic_trace(model) if capture == "fx" else torch.export.export(model, mixed_inputs()).module()
    convert = {"real": lambda x: x, "meta": lambda x: x.to("meta"), "fake": FakeTensorMode().from_tensor}
    assert_like_running(gm, *inputs, stand_ins=tree_map_only(torch.Tensor, convert[kind], inputs))


def test_the_module_its_inputs_and_the_random_state_stay_as_they_were():
    gm, inputs = symbolic_trace(Mixed()), mixed_inputs()
    before = copy.deepcopy((gm.state_dict(), inputs, torch.get_rng_state()))
    parameters = list(gm.parameters())
    EfficientShapeProp(gm).propagate(*inputs)
    torch.testing.assert_close((gm.state_dict(), inputs, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(now is then for now, then in zip(gm.parameters(), parameters, strict=True))
    assert type(gm(*inputs)) is torch.Tensor
    assert copy.deepcopy(gm).code == gm.code


def test_a_temporary_of_a_hundred_trillion_elements_is_never_allocated():
    gm = symbolic_trace(lambda a, b: torch.einsum("i,j->ij", a, b).t().reshape(-1).cos().sum())
    inputs = torch.zeros(()).expand(10**7), torch.zeros(()).expand(10**7)
    assert peak_bytes(lambda: EfficientShapeProp(gm).propagate(*inputs), torch.device("cpu")) < 1024
    assert annotations(gm)["cos"] == ((10**14,), torch.float32, [1])


def test_a_dynamo_graph_keeps_its_symbolic_sizes_unless_the_inputs_are_others():
    gm, inputs = from_dynamo(lambda a, b: torch.einsum("ij,jk", a, b), *torch.randn(2, 3, 3), dynamic=True)
    assert isinstance(EfficientShapeProp(gm).propagate(*inputs)[0].shape[0], torch.SymInt)
    others = [torch.randn(5, 5) if isinstance(x, torch.Tensor) else 5 for x in inputs]
    EfficientShapeProp(gm).propagate(*others)
    assert annotations(gm)["einsum"][0] == (5, 5)


def test_a_node_keeps_the_shape_it_had_before_a_later_reshape_in_place():
    def function(x):
        y = x.cos()
        return y.unsqueeze_(0) + 1

    gm, inputs = from_dynamo(function, torch.randn(3))
    assert_like_running(gm, *inputs)
    assert_like_running(symbolic_trace(function), torch.randn(3))


def test_a_size_that_depends_on_data_becomes_a_symbol():
    gm = symbolic_trace(lambda x: x[x > 0] * 2)
    assert isinstance(EfficientShapeProp(gm).propagate(torch.randn(4)).shape[0], torch.SymInt)


def test_an_exported_graph_with_nested_inputs():
    class Nested(nn.Module):
        def forward(self, pair, named):
            return {"sum": pair[0] @ pair[1] + named["bias"]}

    inputs = [torch.randn(2, 3), torch.randn(3, 4)], {"bias": torch.randn(4)}
    gm = torch.export.export(Nested(), inputs).module()
    assert EfficientShapeProp(gm).propagate(*inputs)["sum"].shape == (2, 4)


def test_defaults_and_variable_arguments():
    def function(x, scale=2.0, *rest, **named):
        return torch.cat([x * scale, rest[1]])

    assert EfficientShapeProp(symbolic_trace(function)).propagate(*torch.ones(4, 3)).shape == (6,)
    assert EfficientShapeProp(symbolic_trace(lambda x, n=5: x[:n])).propagate(torch.ones(9)).shape == (5,)


def test_a_wrong_call_is_named():
    gm = symbolic_trace(lambda a, b: torch.einsum("ij,jk", a, b))
    with pytest.raises(ShapeError, match=r"'ij,jk' on shapes \(2, 3\), \(4, 5\).*j has sizes 3 and 4"):
        EfficientShapeProp(gm).propagate(torch.randn(2, 3), torch.randn(4, 5))
    for count in (1, 3):
        with pytest.raises(TypeError, match=rf"takes 2 inputs \(a, b\), but the example has {count}"):
            EfficientShapeProp(gm).propagate(*torch.randn(count, 2, 2))
    with pytest.raises(TypeError, match="GraphModule, not Linear"):
        EfficientShapeProp(nn.Linear(2, 2))

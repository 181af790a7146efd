"""Each element of a lifted op, worked out from its term alone, is eager's."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fxfuse.internals.compiler import compile_apart
from fxfuse.ir.conditions import TRUE
from fxfuse.ir.index import Index, bind
from fxfuse.ir.terms import AlongAxis, Choice, Element, Gathered, Number, Pointwise, Reduce, is_sum
from fxfuse.ops import band_scores
from fxfuse.passes.lift.pointwise import evaluated
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.pipeline import drivers_for
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.shape_prop import EfficientShapeProp


class Interpreter:
    """`of_row` is what the one op that is no sum makes of its operands, each given over the op's loops."""

    def __init__(self, reader, inputs, of_row):
        self.reader, self.inputs, self.of_row, self.names = reader, inputs, of_row, set()

    def value(self, term, at):
        if isinstance(term, Number):
            return term.value
        if isinstance(term, Element):
            element = term.substitute(at)
            if term.value in self.inputs:
                return self.inputs[term.value][tuple(x.constant for x in element.index)]
            defined = self.reader.define(element)
            assert defined is not None, f"{term.value.op} is not lifted"
            return self.value(defined, {})
        if isinstance(term, Gathered):
            return self.inputs[term.value][self.value(term.index[0], at).clamp(min=0)]
        if isinstance(term, Choice):
            return self.value(term.then if term.condition == TRUE else term.otherwise, at)
        if isinstance(term, Pointwise):
            operands = [self.value(x, at) for x in term.operands]
            first = (
                operands[0] if torch.is_tensor(operands[0]) else torch.tensor(operands[0], dtype=term.dtype)
            )
            return evaluated(term, [first, *operands[1:]])
        if is_sum(term):
            return self.row(term.body, term.loops, at).sum()
        self.names.add(term.name)
        if isinstance(term, Reduce):
            return self.of_row(self.row(term.body, term.loops, at))
        assert isinstance(term, AlongAxis)
        made = self.of_row(*(self.row(x, term.loops, at) for x in term.operands))
        return made[tuple(x.substitute(at).constant for x in term.position)]

    def row(self, term, loops, at):
        sizes = [loop.bounds()[1] + 1 for loop in loops]
        points = itertools.product(*map(range, sizes))
        return torch.stack([self.value(term, at | bind(loops, map(Index, x))) for x in points]).view(sizes)


def assert_lifted(function, *inputs, of_row=None):
    """Gives the names of the terms that took a row."""
    want, names = function(*(x.clone() for x in inputs)), []

    def backend(gm, examples):
        EfficientShapeProp(gm).reuse()
        (driver,) = drivers_for(gm, is_guarded=True)
        flow, output = driver.flow, driver.flow.ops[-1]
        given = {flow.value_of(node): x for node, x in zip(gm.graph.find_nodes(op="placeholder"), examples)}
        result = output.reads[0]
        interpreter = Interpreter(Reader(output.mode, Facts(driver.symbols), result), given, of_row)
        for point in itertools.product(*map(range, want.shape)):
            got = interpreter.value(Element(result, tuple(map(Index, point)), output.time), {})
            torch.testing.assert_close(got, want[point], equal_nan=True)
        names.append(interpreter.names)
        return gm.forward

    compile_apart(lambda *xs: function(*xs), backend, dynamic=False, fullgraph=True)(*inputs)
    return names[0]


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64)


POINTWISE = {
    "exp": lambda x, y: x.exp(),
    "gelu by tanh": lambda x, y: F.gelu(x, approximate="tanh"),
    "leaky_relu in place": lambda x, y: F.leaky_relu(x + 1, 0.3, inplace=True),
    "a power in place": lambda x, y: (x * y).pow_(2),
    "a power of a number": lambda x, y: 2**x,
    "part of a tensor in place": lambda x, y: ((z := x + 1)[:, 1:].tanh_(), z)[1],
    "addcmul": lambda x, y: torch.addcmul(x, y, x, value=3),
    "lerp": lambda x, y: torch.lerp(y, x, 0.25),
    "max of two": lambda x, y: torch.max(x, y),
    "a number added twice": lambda x, y: torch.add(x, 2, alpha=3),
    "hardswish": lambda x, y: F.hardswish(x),
    "logsigmoid": lambda x, y: F.logsigmoid(x),
    "expit": lambda x, y: torch.special.expit(x),
    "isclose": lambda x, y: torch.isclose(x, y, atol=1),
    "glu": lambda x, y: F.glu(x, 0),
    "prelu": lambda x, y: F.prelu(x[..., None], y),
}


@pytest.mark.parametrize("name", POINTWISE)
def test_a_pointwise_op(name):
    assert assert_lifted(POINTWISE[name], draw(2, 3), draw(3)) == set()


ON_ROWS = {
    "amax": (lambda x: x.amax((0, -1)), torch.amax),
    "min": (lambda x: x.min(), torch.amin),
    "argmax": (lambda x: x.max(1, keepdim=True).indices, torch.argmax),
    "argmin": (lambda x: x.argmin(), torch.argmin),
    "amin": (lambda x: x.aminmax(dim=2).min, torch.amin),
    "prod": (lambda x: x.prod(0), torch.prod),
    "logsumexp": (lambda x: x.logsumexp(1, keepdim=True), lambda row: row.logsumexp(0)),
    "any": (lambda x: (x > 1).any(-1), torch.any),
    "std": (lambda x: x.std(1, correction=0), lambda row: row.std(correction=0)),
    "mean": (lambda x: torch.var_mean(x, 2)[1], torch.mean),
    "linalg_vector_norm": (lambda x: torch.linalg.vector_norm(x, 3, (1, 2)), lambda row: row.norm(3)),
    "kthvalue": (lambda x: x.kthvalue(2).values, lambda row: row.sort().values[1]),
    "softmax": (lambda x: x.softmax(1), lambda row: row.softmax(0)),
    "log_softmax": (lambda x: F.log_softmax(x.mT, -1), lambda row: row.log_softmax(0)),
    "cumsum": (lambda x: x.cumsum(0), lambda row: row.cumsum(0)),
    "cumprod": (lambda x: (x + 1).cumprod_(1), lambda row: row.cumprod(0)),
    "topk": (lambda x: x.topk(2, 1).values, lambda row: row.topk(2).values),
    "argtopk": (lambda x: x.topk(2, largest=False).indices, torch.argsort),
    "sort": (lambda x: x.sort(0, descending=True).values, lambda row: row.sort(descending=True).values),
    "layer_norm": (lambda x: F.layer_norm(x, (4, 3), x[0], x[1]), lambda x, w, b: normed(x) * w + b),
    "rms_norm": (lambda x: F.rms_norm(x, (3,), x[0, 0], 0), lambda x, w: x / x.square().mean().sqrt() * w),
    "group_norm": (lambda x: F.group_norm(x, 2, x[0, :, 0]), lambda x, w: normed(x) * w),
}


def normed(row):
    return F.layer_norm(row, row.shape)


@pytest.mark.parametrize("name", ON_ROWS)
def test_an_op_on_rows(name):
    function, of_row = ON_ROWS[name]
    assert assert_lifted(function, draw(2, 4, 3), of_row=of_row) == {name}


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("targets", ["classes", "probabilities", "one class"])
def test_cross_entropy(reduction, weighted, targets):
    scores, target = {
        "classes": (draw(2, 3, 2), torch.tensor([[0, -100], [2, 1]])),
        "probabilities": (draw(2, 3), draw(2, 3).softmax(1)),
        "one class": (draw(3), torch.tensor(1)),
    }[targets]

    def of_row(row, target, *weight):
        target = target if target.is_floating_point() else target[0]
        return F.cross_entropy(row, target, *weight, reduction="sum", label_smoothing=0.1)

    def loss(*inputs):
        return F.cross_entropy(*inputs, reduction=reduction, label_smoothing=0.1)

    assert assert_lifted(loss, scores, target, *[draw(3).abs()] * weighted, of_row=of_row) == {
        "cross_entropy"
    }


@pytest.mark.parametrize("edge", [{"fill": -2.0}, {"edge": "clamp"}, {"edge": "wrap"}])
def test_band_scores(edge):
    def scores(x, y):
        return band_scores(x, y, offsets=range(2, -2, -1), dilation=2, **edge)

    assert assert_lifted(scores, draw(2, 5, 2), draw(6, 2)) == set()

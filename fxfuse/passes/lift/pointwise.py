"""Pointwise ops, casts and constants, and how to compute their terms again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fxfuse.internals.aten import call_again, is_pure_pointwise, out_of_place
from fxfuse.internals.fakes import known_scalar
from fxfuse.internals.symbols import expression_of, size_of
from fxfuse.ir.conditions import is_zero
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Choice, Number, Pointwise, Position, Term
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.pointwise import pointwise, widened
from fxfuse.passes.lift.request import Request, lifts

CASTS = ("to", "_to_copy", "type_as")
MULTIPLIES, DIVIDES = ("mul", "multiply"), ("div", "divide", "true_divide")
SCALINGS = (*MULTIPLIES, *DIVIDES, "neg", "negative")
SUMS = ("add", "sub", "subtract", "rsub")
_SAME_AS = {
    "multiply": "mul", "negative": "neg", "absolute": "abs", "true_divide": "div", "less": "lt",
    "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne", "bitwise_and": "and",
    "bitwise_or": "or", "bitwise_xor": "xor", "bitwise_not": "not",
}  # fmt: skip
_AS_NAMED = (
    "mul", "neg", "abs", "remainder", "floor_divide", "maximum", "minimum", "lt", "le", "gt", "ge", "eq",
    "ne", "and", "or", "xor", "logical_and", "logical_or", "logical_xor", "logical_not", "log",
)  # fmt: skip
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}
# Torch does not tag these as pointwise, or not their forms in place.
_UNTAGGED = frozenset((
    *_SAME_AS, "divide", "subtract", "floor_divide", "arccos", "arccosh", "arcsin", "arcsinh", "arctan",
    "arctan2", "arctanh", "complex", "copysign", "fix", "gcd", "gelu", "hardswish", "heaviside", "isclose",
    "isreal", "lcm", "log_sigmoid", "mish", "polar", "relu6", "threshold",
    "celu", "elu", "hardsigmoid", "hardtanh", "leaky_relu", "selu",  # in torch 2.11
    *(f"special_{name}" for name in (
        "digamma", "erf", "erfc", "erfinv", "exp2", "expit", "expm1", "gammainc", "gammaincc", "gammaln",
        "i0", "log1p", "logit", "ndtr", "psi", "round", "sinc", "xlogy",
    )),
))  # fmt: skip


def is_pointwise(op: Op) -> bool:
    return bool(op.name) and len(op.results) == 1 and (op.name in _UNTAGGED or is_pure_pointwise(op.target))


def evaluated(term: Pointwise, operands: Sequence[Any]) -> Tensor:
    """The term's function of these tensors and numbers, which take the places of its operands."""
    if term.op is None:
        return pointwise(term.name, operands, term.dtype)
    # An integer keeps its meaning to an op such as `ldexp`.
    given = (widened(x, term.dtype, keeps_integers=True) for x in operands)
    tensors = dict(zip(term.op.tensor_names, given, strict=True))
    return pointwise("cast", [call_again(out_of_place(term.op.target), term.op.args | tensors)], term.dtype)


def any_pointwise(request: Request) -> Term | None:
    """For the pointwise ops that have no lifter of their own."""
    op = request.op
    if out_of_place(op.target) is None:
        return None
    return Pointwise(
        op.name, tuple(request.broadcast(op[name]) for name in op.tensor_names), request.dtype, op
    )


@lifts("prelu")
def _prelu(request: Request) -> Term:
    slopes = request.op["weight"]
    channel = request.index[1] if len(request.index) > 1 else Index()
    return request.pointwise("prelu", request.broadcast(request.source), request.broadcast(slopes, [channel]))


@lifts("glu")
def _glu(request: Request) -> Term:
    dim = request.dim()
    gate = request.moved(dim, request.index[dim] + request.result.shape[dim])
    return request.pointwise(
        "mul", request.moved(dim, request.index[dim]), request.pointwise("sigmoid", gate)
    )


@lifts(*_AS_NAMED, *_SAME_AS)
def _pointwise(request: Request) -> Term:
    operands = (request.operand(request.op[name]) for name in ("self", "other") if name in request.op.args)
    return request.pointwise(_SAME_AS.get(request.op.name, request.op.name), *operands)


@lifts("div", "divide")
def _divide(request: Request) -> Term:
    name = _DIVISIONS[request.op.args.get("rounding_mode")]
    return request.pointwise(name, request.operand(request.op["self"]), request.operand(request.op["other"]))


def scaled(request: Request, term: Term, times: Any) -> Term:
    if expression_of(times) == 1:
        return term
    if isinstance(term, Number) and all(type(x) in (int, float) for x in (term.value, times)):
        return Number(term.value * times)
    return request.pointwise("mul", term, Number(times))


@lifts(*SUMS)
def _add(request: Request) -> Term:
    first, second = request.operand(request.op["self"]), request.operand(request.op["other"])
    if request.op.name == "rsub":
        first, second = second, first
    name = "add" if request.op.name == "add" else "sub"
    return request.pointwise(name, first, scaled(request, second, request.op.args.get("alpha", 1)))


@lifts("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(request: Request) -> Term:
    term = request.operand(request.source)
    for bound, name in (("min", "maximum"), ("max", "minimum")):
        if request.op.args.get(bound) is not None:
            term = request.pointwise(name, term, request.operand(request.op[bound]))
    return term


@lifts("where")
def _where(request: Request) -> Term | None:
    if "other" not in request.op.args:
        return None
    branches = (request.cast(request.operand(request.op[name])) for name in ("self", "other"))
    return Choice(request.broadcast(request.op["condition"]), *branches)


@lifts("masked_fill")
def _masked_fill(request: Request) -> Term:
    fill = request.cast(request.operand(request.op["value"]))
    return Choice(request.broadcast(request.op["mask"]), fill, request.broadcast(request.source))


@lifts(*CASTS, "copy")
def _cast(request: Request) -> Term | None:
    """Integers and booleans are followed from device to device, as masks are often made on the host."""
    source = request.op.args.get("src", request.source)
    if not isinstance(source, Value):
        return request.cast(Number(source))
    if source.ndim > len(request.index) or (
        source.is_inexact and source.fake.device != request.result.fake.device
    ):
        return None
    return request.cast(request.broadcast(source))


@lifts("zeros", "zeros_like", "new_zeros", "zero")
def _zeros(request: Request) -> Term:
    return request.cast(Number(0))


@lifts("ones", "ones_like", "new_ones")
def _ones(request: Request) -> Term:
    return request.cast(Number(1))


@lifts("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(request: Request) -> Term:
    name = next(name for name in ("fill_value", "value", "s") if name in request.op.args)
    return request.cast(request.operand(request.op[name]))


@lifts("literal")
def _literal(request: Request) -> Term | None:
    number = None if request.result.storage.writes else known_scalar(request.result.fake)
    return None if number is None else request.cast(Number(number))


@lifts("eye")
def _eye(request: Request) -> Term:
    return Choice(
        is_zero(request.index[0] - request.index[1]), request.cast(Number(1)), request.cast(Number(0))
    )


@lifts("arange")
def _arange(request: Request) -> Term | None:
    start, stride = request.op.args.get("start", 0), request.op.args.get("step", 1)
    if not all(map(is_whole, (start, stride))):
        return None
    return request.cast(Position(request.index[0] * size_of(stride) + size_of(start)))


def is_whole(number: Any) -> bool:
    expression = expression_of(number)
    return isinstance(expression, int) or getattr(expression, "is_integer", None) is True

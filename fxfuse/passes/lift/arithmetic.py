"""Pointwise ops, casts and constants."""

from __future__ import annotations

from typing import Any

from fxfuse.internals.fakes import known_scalar
from fxfuse.internals.symbols import expression_of, size_of
from fxfuse.ir.conditions import is_zero
from fxfuse.ir.terms import Choice, Number, Position, Term
from fxfuse.ir.values import Value
from fxfuse.passes.lift.step import Step, lifts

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


@lifts(*_AS_NAMED, *_SAME_AS)
def _pointwise(step: Step) -> Term:
    operands = (step.operand(step.op[name]) for name in ("self", "other") if name in step.op.args)
    return step.pointwise(_SAME_AS.get(step.op.name, step.op.name), *operands)


@lifts("div", "divide")
def _divide(step: Step) -> Term:
    name = _DIVISIONS[step.op.args.get("rounding_mode")]
    return step.pointwise(name, step.operand(step.op["self"]), step.operand(step.op["other"]))


def scaled(step: Step, term: Term, times: Any) -> Term:
    return term if expression_of(times) == 1 else step.pointwise("mul", term, Number(times))


@lifts(*SUMS)
def _add(step: Step) -> Term:
    first, second = step.operand(step.op["self"]), step.operand(step.op["other"])
    if step.op.name == "rsub":
        first, second = second, first
    name = "add" if step.op.name == "add" else "sub"
    return step.pointwise(name, first, scaled(step, second, step.op.args.get("alpha", 1)))


@lifts("clamp", "clip", "clamp_min", "clamp_max")
def _clamp(step: Step) -> Term:
    term = step.operand(step.source)
    for bound, name in (("min", "maximum"), ("max", "minimum")):
        if step.op.args.get(bound) is not None:
            term = step.pointwise(name, term, step.operand(step.op[bound]))
    return term


@lifts("where")
def _where(step: Step) -> Term | None:
    if "other" not in step.op.args:
        return None
    branches = (step.cast(step.operand(step.op[name])) for name in ("self", "other"))
    return Choice(step.broadcast(step.op["condition"]), *branches)


@lifts("masked_fill")
def _masked_fill(step: Step) -> Term:
    fill = step.cast(step.operand(step.op["value"]))
    return Choice(step.broadcast(step.op["mask"]), fill, step.broadcast(step.source))


@lifts(*CASTS, "copy")
def _cast(step: Step) -> Term | None:
    """Integers and booleans are followed from device to device, as masks are often made on the host."""
    source: Value = step.op.args.get("src", step.source)
    if source.ndim > len(step.index) or (source.is_inexact and source.fake.device != step.result.fake.device):
        return None
    return step.cast(step.broadcast(source))


@lifts("zeros", "zeros_like", "new_zeros", "zero")
def _zeros(step: Step) -> Term:
    return step.cast(Number(0))


@lifts("ones", "ones_like", "new_ones")
def _ones(step: Step) -> Term:
    return step.cast(Number(1))


@lifts("full", "full_like", "new_full", "fill", "scalar_tensor")
def _full(step: Step) -> Term:
    name = next(name for name in ("fill_value", "value", "s") if name in step.op.args)
    return step.cast(step.operand(step.op[name]))


@lifts("literal")
def _literal(step: Step) -> Term | None:
    number = None if step.result.storage.writes else known_scalar(step.result.fake)
    return None if number is None else step.cast(Number(number))


@lifts("eye")
def _eye(step: Step) -> Term:
    return Choice(is_zero(step.index[0] - step.index[1]), step.cast(Number(1)), step.cast(Number(0)))


@lifts("arange")
def _arange(step: Step) -> Term | None:
    start, stride = step.op.args.get("start", 0), step.op.args.get("step", 1)
    if not all(map(is_whole, (start, stride))):
        return None
    return step.cast(Position(step.index[0] * size_of(stride) + size_of(start)))


def is_whole(number: Any) -> bool:
    expression = expression_of(number)
    return isinstance(expression, int) or getattr(expression, "is_integer", None) is True

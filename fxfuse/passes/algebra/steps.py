"""Pointwise ops, which give the same whether they run before or after elements are moved."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.aten import call_again, is_pure_pointwise
from fxfuse.internals.symbols import expression_of
from fxfuse.ir.terms import Element, Number, Pointwise, Term
from fxfuse.ir.values import Op, Value
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.lift.reader import Reader, producer
from fxfuse.passes.lift.request import Request

_IGNORE_NAN = ("nan_to_num", "fmax", "fmin")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x,
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "maximum": lambda x, y: x.clamp(min=y),
    "minimum": lambda x, y: x.clamp(max=y),
    "trunc_divide": partial(torch.div, rounding_mode="trunc"),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
}


@dataclass(frozen=True)
class PointwiseStep:
    """Two calls are equal if they do the same to an operand that is left open, as None."""

    name: str
    function: Callable[..., Any] = field(compare=False)
    operands: tuple[Term | None, ...] = field(compare=False)
    dtype: torch.dtype
    constants: Hashable = ()

    def run(self, operands: Sequence[Any]) -> Tensor:
        if self.dtype.is_floating_point:
            operands = [x.to(self.dtype) if isinstance(x, Tensor) and x.ndim else x for x in operands]
        return self.function(*operands).to(self.dtype)

    @property
    def is_scaling(self) -> bool:
        return self.name in ("mul", "neg") or (self.name == "div" and self.operands[0] is None)


Steps = tuple[PointwiseStep, ...]  # each with one open operand, in the order in which they run


def cast_to(dtype: torch.dtype) -> PointwiseStep:
    return PointwiseStep("cast", _FUNCTIONS["cast"], (None,), dtype, ((), (None,)))


def is_pointwise(op: Op) -> bool:
    return is_pure_pointwise(op.target) and bool(op.name) and len(op.results) == 1


def call_of(reader: Reader, term: Term) -> PointwiseStep | None:
    """For a pointwise term, or an element that the reader cannot define."""
    if isinstance(term, Pointwise):
        function = _FUNCTIONS.get(term.name) or getattr(torch, term.name)
        return (
            PointwiseStep(term.name, function, term.operands, term.dtype) if len(term.operands) <= 2 else None
        )
    op = producer(term.value, term.time) if isinstance(term, Element) else None
    if not (op and isinstance(term, Element) and is_pointwise(op) and reader.may_look_through(op, term)):
        return None
    if op.written or term.value.is_view:
        return None
    reader.passed.add(op)
    request = Request(op, term.value, term.index, op.time, reader.facts)
    names = [name for name, argument in op.args.items() if isinstance(argument, Value)]
    others = tuple(expression_of(argument) for name, argument in op.args.items() if name not in names)

    def again(*tensors: Tensor) -> Tensor:
        return call_again(op.target, {**op.args, **dict(zip(names, tensors))})

    operands = tuple(request.broadcast(op[name]) for name in names)
    return PointwiseStep(op.name, again, operands, term.dtype, (op.target, others))


def is_scalar(term: Term | None) -> bool:
    return isinstance(term, Number) or (isinstance(term, Element) and set(term.value.shape) <= {1})


def as_step(call: PointwiseStep) -> tuple[PointwiseStep, Term] | None:
    """The call with its one operand that is no scalar left open, and that operand."""
    varying = [operand for operand in call.operands if not is_scalar(operand)]
    if len(varying) != 1 or varying[0] is None:
        return None
    operands = tuple(operand if is_scalar(operand) else None for operand in call.operands)
    constants = call.constants, tuple(map(_identity, operands))
    return replace(call, operands=operands, constants=constants), varying[0]


def _identity(operand: Term | None) -> Hashable:
    if isinstance(operand, Element):
        return operand.value, operand.value.storage.last_write(operand.time)
    return expression_of(operand.value) if isinstance(operand, Number) else None


def after_steps(emit: Emitter, tensor: Tensor, steps: Steps) -> Tensor:
    for step in steps:
        tensor = step.run([tensor if x is None else scalar(emit, x) for x in step.operands])
    return tensor


def scalar(emit: Emitter, term: Term) -> Any:
    assert isinstance(term, (Number, Element))
    return emit.number(term) if isinstance(term, Number) else emit.view(term).tensor


def folded(number: float, steps: Steps) -> float | None:
    """What the steps make of a number, unless they read something that is known only at run time."""
    for step in steps:
        literals = [x.value if isinstance(x, Number) else x for x in step.operands]
        if not all(x is None or isinstance(x, (int, float)) for x in literals) or _has_symbols(step):
            return None
        tensor = torch.tensor([number], dtype=torch.float64, device="cpu")
        number = float(step.run([tensor if x is None else x for x in literals]))
    return number


def revives_nan(steps: Steps) -> bool:
    """Whether they may give NaN a value of its own, as `nan_to_num(1)` does.

    A product with a mask is then no choice of zero, since the mask makes NaN of an infinity.
    """
    for place, step in enumerate(steps):
        if step.name in _IGNORE_NAN:
            own = steps[place:]
            return folded(0, own) is None or repr(folded(math.nan, own)) not in ("nan", repr(folded(0, own)))
    return False


def _has_symbols(step: PointwiseStep) -> bool:
    own: Any = step.constants
    return bool(own[0]) and any(hasattr(argument, "free_symbols") for argument in own[0][1])

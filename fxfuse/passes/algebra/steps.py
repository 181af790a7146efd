"""Pointwise functions of one tensor, which give the same before and after its elements are moved."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.symbols import expression_of
from fxfuse.ir.terms import Element, Number, Pointwise, Term
from fxfuse.ir.values import Value
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.lift.pointwise import evaluated

_IGNORE_NAN = ("nan_to_num", "fmax", "fmin")


@dataclass(frozen=True)
class PointwiseStep:
    """A term such as `x / 8`, as a function of the operand at `place`. All its others are scalars.

    Two steps are equal if they are the same function.
    """

    term: Pointwise = field(compare=False)
    name: str
    place: int
    dtype: torch.dtype
    scalars: tuple[Hashable, ...]  # what tells the other operands, and the op's other arguments, apart

    @property
    def operand(self) -> Term:
        return self.term.operands[self.place]

    @property
    def reads_a_tensor(self) -> bool:
        """Besides its operand, as a learned temperature is."""
        return any(isinstance(x, Element) for n, x in enumerate(self.term.operands) if n != self.place)

    @property
    def is_linear(self) -> bool:
        return self.name in ("mul", "neg", "cast") or (self.name == "div" and self.place == 0)

    def run(self, tensor: Tensor, emit: Emitter | None = None) -> Tensor:
        """Without an emitter, the scalars must be literals."""
        operands = [tensor if n == self.place else _scalar(emit, x) for n, x in enumerate(self.term.operands)]
        return evaluated(replace(self.term, dtype=self.dtype), operands)


Steps = tuple[PointwiseStep, ...]  # in the order in which they run


def cast_to(dtype: torch.dtype) -> PointwiseStep:
    return PointwiseStep(Pointwise("cast", (Number(0),), dtype), "cast", 0, dtype, ())


def is_scalar(term: Term) -> bool:
    return isinstance(term, Number) or (isinstance(term, Element) and set(term.value.shape) <= {1})


def as_step(term: Term) -> PointwiseStep | None:
    """For a pointwise term of which just one operand is no scalar, and is real."""
    if not isinstance(term, Pointwise):
        return None
    places = [place for place, operand in enumerate(term.operands) if not is_scalar(operand)]
    if len(places) != 1 or getattr(term.operands[places[0]], "dtype", torch.bool).is_complex:
        return None
    scalars = [_identity(x) for x in term.operands if is_scalar(x)]
    if term.op:
        scalars += [expression_of(x) for x in term.op.args.values() if not isinstance(x, Value)]
    return PointwiseStep(term, term.name, places[0], term.dtype, tuple(scalars))


def _identity(scalar: Term) -> Hashable:
    if isinstance(scalar, Element):
        return scalar.value, scalar.value.storage.last_write(scalar.time)
    assert isinstance(scalar, Number)
    return expression_of(scalar.value)


def _scalar(emit: Emitter | None, term: Term) -> Any:
    if isinstance(term, Number):
        return emit.number(term) if emit else term.value
    assert emit and isinstance(term, Element)
    return emit.view(term).tensor


def after_steps(emit: Emitter, tensor: Tensor, steps: Steps) -> Tensor:
    for step in steps:
        tensor = step.run(tensor, emit)
    return tensor


def folded(number: float, steps: Steps) -> float | None:
    """The steps applied to a number, unless they read something that is known only at run time."""
    for step in steps:
        if not _has_only_literals(step):
            return None
        number = float(step.run(torch.tensor([number], dtype=torch.float64, device="cpu")))
    return number


def _has_only_literals(step: PointwiseStep) -> bool:
    numbers = [x.value for x in step.term.operands if isinstance(x, Number)]
    is_symbolic = any(hasattr(scalar, "free_symbols") for scalar in step.scalars)
    return all(isinstance(x, (int, float)) for x in numbers) and not (is_symbolic or step.reads_a_tensor)


def revives_nan(steps: Steps) -> bool:
    """Whether they may give NaN a value of its own, as `nan_to_num(1)` does.

    A product with a mask is then no choice of zero, since the mask makes NaN of an infinity.
    """
    for place, step in enumerate(steps):
        if step.name in _IGNORE_NAN:
            own = steps[place:]
            return folded(0, own) is None or repr(folded(math.nan, own)) not in ("nan", repr(folded(0, own)))
    return False

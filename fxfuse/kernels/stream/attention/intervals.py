"""Interval arithmetic: a least and a greatest value of each step, given those of its operands."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.ir.program import Step

_LARGEST_EXACT = 2**53


class Interval(NamedTuple):
    """In fp64. Booleans are 0 and 1, and NaN counts as any value."""

    low: Tensor
    high: Tensor

    @staticmethod
    def of(low: Tensor, high: Tensor) -> Interval:
        return Interval(low.double(), high.double()).held_by(low.dtype)

    def held_by(self, dtype: torch.dtype) -> Interval:
        """Rounding keeps the order of numbers. An integer that overflows may become any other."""
        low, high = self
        if dtype == torch.bool:
            return self
        if dtype.is_floating_point:
            low, high = low.to(dtype).double(), high.to(dtype).double()
            return Interval(
                low.nan_to_num(-math.inf, math.inf, -math.inf), high.nan_to_num(math.inf, math.inf, -math.inf)
            )
        limits = torch.iinfo(dtype)
        fits = (low >= max(limits.min, -_LARGEST_EXACT)) & (high <= min(limits.max, _LARGEST_EXACT))
        return Interval(low.trunc().where(fits, -math.inf), high.trunc().where(fits, math.inf))

    def truth(self) -> Interval:
        return _boolean((self.low > 0) | (self.high < 0), (self.low != 0) | (self.high != 0))


def _boolean(always: Tensor, sometimes: Tensor) -> Interval:
    return Interval(always.double(), sometimes.double())


def _negation(x: Interval) -> Interval:
    return Interval(1 - x.high, 1 - x.low)


def _rising(function: Callable[..., Tensor]) -> Callable[..., Interval]:
    """For a function that never falls as an operand grows."""
    return lambda *xs: Interval(function(*(x.low for x in xs)), function(*(x.high for x in xs)))


def _at_corners(function: Callable[[Tensor, Tensor], Tensor], x: Interval, y: Interval) -> Interval:
    corners = list(itertools.starmap(function, itertools.product(x, y)))
    return Interval(functools.reduce(torch.minimum, corners), functools.reduce(torch.maximum, corners))


def _quotient(x: Interval, y: Interval) -> Interval:
    keeps_sign = y.truth().low.bool()
    return Interval(*(end.where(keeps_sign, math.nan) for end in _at_corners(operator.truediv, x, y)))


def _floor_quotient(x: Interval, y: Interval) -> Interval:
    return _rising(torch.floor)(_quotient(x, y))


def _remainder(x: Interval, y: Interval) -> Interval:
    laps = _floor_quotient(x, y)
    is_one_lap = (laps.low == laps.high) & (y.low == y.high)
    widest = y.low.clamp(max=0), y.high.clamp(min=0)
    return Interval(*((end - laps.low * y.low).where(is_one_lap, any_) for end, any_ in zip(x, widest)))


def _where(picks: Interval, x: Interval, y: Interval) -> Interval:
    always, sometimes = (end.bool() for end in picks.truth())
    either = torch.minimum(x.low, y.low), torch.maximum(x.high, y.high)
    return Interval(*(a.where(always, both.where(sometimes, b)) for a, b, both in zip(x, y, either)))


def _less(x: Interval, y: Interval) -> Interval:
    return _boolean(x.high < y.low, x.low < y.high)


def _unequal(x: Interval, y: Interval) -> Interval:
    return _rising(torch.maximum)(_less(x, y), _less(y, x))


_RISING = "add", "maximum", "minimum", "tanh", "exp", "log", "sigmoid"
_ARITHMETIC: dict[str, Callable[..., Interval]] = {
    **{name: _rising(getattr(torch, name)) for name in _RISING},
    "cast": lambda x: x,
    "neg": lambda x: Interval(-x.high, -x.low),
    "abs": lambda x: Interval(torch.maximum(x.low, -x.high).clamp(min=0), torch.maximum(-x.low, x.high)),
    "sub": lambda x, y: Interval(x.low - y.high, x.high - y.low),
    "mul": lambda *xs: functools.reduce(functools.partial(_at_corners, operator.mul), xs),
    "div": _quotient,
    "where": _where,
}
_OF_INTEGERS = {"floor_divide": _floor_quotient, "trunc_divide": _quotient, "remainder": _remainder}
_COMPARISONS: dict[str, Callable[..., Interval]] = {
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: _negation(_less(y, x)),
    "ge": lambda x, y: _negation(_less(x, y)),
    "ne": _unequal,
    "eq": lambda x, y: _negation(_unequal(x, y)),
}
_LOGIC: dict[str, Callable[..., Interval]] = {
    **dict.fromkeys(("and", "logical_and", "mul", "minimum"), _rising(torch.minimum)),
    **dict.fromkeys(("or", "logical_or", "add", "maximum"), _rising(torch.maximum)),
    **dict.fromkeys(("not", "logical_not"), _negation),
    **dict.fromkeys(("xor", "logical_xor"), _unequal),
    "cast": lambda x: x,
    "where": _where,
}


class Typed(NamedTuple):
    interval: Interval
    dtype: torch.dtype | None  # None for a Python number


def of_step(step: Step, args: Mapping[str, Any], device: torch.device) -> Typed:
    """The operands are `Typed`. A step that is not known here may give any value."""

    def typed(x: Any) -> Typed:
        if isinstance(x, Typed):
            return x
        number = torch.full((), x, dtype=torch.float64, device=device)
        return Typed(Interval(number, number), None)

    anything = Interval(typed(-math.inf).interval.low, typed(math.inf).interval.low)
    if step.function == "look_up":
        return args["table"]
    if step.function == "aten::tanh.default":
        return Typed(_ARITHMETIC["tanh"](args["self"].interval), None)
    if step.function != "pointwise":
        return Typed(anything, None)
    name, dtype, given = args["name"], args["dtype"], [typed(x) for x in args["operands"]]
    operands = [x.interval for x in given]
    if name in _COMPARISONS:
        dtypes = {x.dtype for x in given}
        # Torch would first round one side to the other's dtype.
        for narrow in (x for x in dtypes if x and x.is_floating_point and len(dtypes) > 1):
            operands = [_with_rounding(x, narrow) for x in operands]
        if any(isinstance(x, float) for x in args["operands"]):
            operands = [_with_rounding(x, torch.float32) for x in operands]
        return Typed(_COMPARISONS[name](*operands), dtype)
    if dtype == torch.bool:
        found = _LOGIC[name](*(x.truth() for x in operands)) if name in _LOGIC else anything.truth()
        return Typed(found, dtype)
    function = _ARITHMETIC.get(name) or (None if dtype.is_floating_point else _OF_INTEGERS.get(name))
    return Typed((function(*operands) if function else anything).held_by(dtype), dtype)


def _with_rounding(x: Interval, dtype: torch.dtype) -> Interval:
    rounded = x.held_by(dtype)
    return Interval(torch.minimum(x.low, rounded.low), torch.maximum(x.high, rounded.high))

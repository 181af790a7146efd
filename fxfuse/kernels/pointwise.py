"""Computes a pointwise term again, on tensors and numbers."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_AS_IN_TORCH = (
    "neg", "abs", "remainder", "floor_divide", "lt", "le", "gt", "ge", "eq", "ne", "logical_and",
    "logical_or", "logical_xor", "logical_not", "log", "sigmoid",
)  # fmt: skip
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in _AS_IN_TORCH},
    "cast": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": lambda *factors: functools.reduce(operator.mul, factors),
    "div": operator.truediv,
    "maximum": lambda x, y: x.clamp(min=y),
    "minimum": lambda x, y: x.clamp(max=y),
    "trunc_divide": functools.partial(torch.div, rounding_mode="trunc"),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "prelu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "where": lambda picks, x, y: torch.where(picks.bool(), x, y),
}


def widened(x: Any, dtype: torch.dtype, keeps_integers: bool = False) -> Any:
    """An operand of a term of that dtype, as autocast may have cast it."""
    if not (isinstance(x, Tensor) and x.ndim and dtype.is_floating_point):
        return x
    dtype = x.dtype if keeps_integers and not x.is_floating_point() else torch.promote_types(x.dtype, dtype)
    return x if x.dtype == dtype else x.to(dtype)


def pointwise(name: str, operands: Sequence[Any], dtype: torch.dtype) -> Tensor:
    picks = operands[: name == "where"]
    result = FUNCTIONS[name](*picks, *(widened(x, dtype) for x in operands[len(picks) :]))
    return result if result.dtype == dtype else result.to(dtype)

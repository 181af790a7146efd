"""Checks the arguments of `outer_linear`."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.kernels.checks import check_floats


def check_types(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, divisor: Tensor | None) -> None:
    check_floats("outer_linear", a=a, b=b, weight=weight, **({} if bias is None else {"bias": bias}))
    if divisor is not None:
        check_floats("outer_linear", divisor=divisor)
        if divisor.device != a.device and not (divisor.ndim == 0 and divisor.is_cpu):
            raise ValueError(f"outer_linear: a is on {a.device} but divisor is on {divisor.device}")


def check_shapes(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if a.ndim < 3 or b.ndim < 3 or a.shape[-2] != b.shape[-2]:
        raise ValueError(
            "outer_linear: a and b must be [..., I, M, C] and [..., J, M, E] with the same M, "
            f"not {list(a.shape)} and {list(b.shape)}"
        )
    if weight.ndim != 2 or weight.shape[1] != a.shape[-1] * b.shape[-1]:
        raise ValueError(
            f"outer_linear: weight must be [Z, C * E] = [Z, {a.shape[-1]} * {b.shape[-1]}], "
            f"not {list(weight.shape)}"
        )
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != weight.shape[0]):
        raise ValueError(f"outer_linear: bias must be [Z] = [{weight.shape[0]}], not {list(bias.shape)}")


def check_budget(budget: int | None) -> None:
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, int | torch.SymInt)):
        raise TypeError(f"outer_linear: memory_budget must be a whole number of bytes, not {budget!r}")

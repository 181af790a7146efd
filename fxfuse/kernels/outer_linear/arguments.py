"""Checks the arguments of `outer_linear`."""

from __future__ import annotations

import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_types(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, divisor: Tensor | None) -> None:
    optional = {name: x for name, x in (("bias", bias), ("divisor", divisor)) if x is not None}
    for name, x in {"a": a, "b": b, "weight": weight, **optional}.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"outer_linear: {name} must be a tensor, not {type(x).__name__}")
        if x.dtype not in DTYPES:
            raise TypeError(f"outer_linear: {name} must be fp16, bf16, fp32 or fp64, not {x.dtype}")
        if x.dtype != a.dtype and name != "divisor":
            raise TypeError(f"outer_linear: {name} is {x.dtype} but a is {a.dtype}")
        if x.device != a.device and not (name == "divisor" and x.ndim == 0 and x.is_cpu):
            raise ValueError(f"outer_linear: {name} is on {x.device} but a is on {a.device}")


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


def batch_shape(a: Tensor, b: Tensor) -> torch.Size:
    try:
        return torch.broadcast_shapes(a.shape[:-3], b.shape[:-3])
    except RuntimeError:
        raise ValueError(
            f"outer_linear: the batch axes of a {list(a.shape)} and b {list(b.shape)} do not broadcast"
        ) from None


def expand_divisor(divisor: Tensor, pairs: tuple[int, ...], device: torch.device) -> Tensor:
    sizes = zip(reversed(divisor.shape), reversed(pairs))
    if divisor.ndim > len(pairs) or not all(size == wanted or size == 1 for size, wanted in sizes):
        raise ValueError(
            f"outer_linear: divisor {list(divisor.shape)} does not broadcast to [..., I, J] = {list(pairs)}"
        )
    return divisor.to(device).expand(pairs)

"""Checks the arguments of an attention op, and lays them out for its kernels."""

from __future__ import annotations

import math
from numbers import Real

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import wide_dtype


def check_scale(op: str, scale: float | None) -> None:
    if scale is not None and not isinstance(scale, (Real, torch.SymInt, torch.SymFloat)):
        raise TypeError(f"{op}: scale must be a number or None, not {type(scale).__name__}")


def with_common_batch(op: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Checks the shapes, and expands the axes before the heads to be the same in all three."""
    rule = _broken_rule(q, k, v)
    if rule is None:
        if q.ndim == k.ndim == v.ndim and q.shape[:-3] == k.shape[:-3] == v.shape[:-3]:
            return q, k, v
        try:
            batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        except RuntimeError:
            rule = "the batch axes must broadcast"
        else:
            q, k, v = (x.expand(*batch, _heads(x), -1, -1) for x in (q, k, v))
            return q, k, v
    raise ValueError(f"{op}: {rule}, but q is {list(q.shape)}, k is {list(k.shape)} and v is {list(v.shape)}")


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _broken_rule(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    if q.shape[-1] != k.shape[-1] or q.shape[-1] == 0:
        return "q and k must have the same head size, of at least 1"
    if k.shape[-2] != v.shape[-2] or _heads(k) != _heads(v):
        return "k and v must have the same length and number of heads"
    if _heads(q) != _heads(k) and (_heads(k) == 0 or _heads(q) % _heads(k) != 0):
        return "the number of key heads must divide the number of query heads"
    return None


def four_axes(x: Tensor) -> Tensor:
    """`[B, H, length, D]`: a view if `x` is contiguous."""
    return x if x.ndim == 4 else x.reshape(math.prod(x.shape[:-3]), _heads(x), *x.shape[-2:])


def as_operand(x: Tensor) -> Tensor:
    """`[B, H, length, D]` whose rows are dense, apart and aligned, as matrix kernels need them."""
    x = four_axes(x)
    *strides, last_stride = x.stride()
    aligned = math.gcd(x.storage_offset(), *strides) % math.gcd(x.shape[3], 8) == 0
    if aligned and last_stride == 1 and strides[2] >= x.shape[3]:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def scale_or_default(scale: float | None, q: Tensor) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def empty_results(q: Tensor, k: Tensor, v: Tensor, *_: object, parts: int = 1) -> tuple[Tensor, Tensor]:
    """Room for the result and for each query's log-sum-exp, `[..., N, parts]`."""
    log_sum = q.new_empty(*q.shape[:-1], parts, dtype=wide_dtype(q.dtype))
    return q.new_empty(*q.shape[:-1], v.shape[-1]), log_sum

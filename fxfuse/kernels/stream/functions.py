"""What a step may call: torch's ops, fxfuse's, and those below, which must know where their block lies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.aten import call_again, pure_operator
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.pointwise import pointwise
from fxfuse.kernels.stream.attention.steps import STEPS

_LOW_BITS, _MOST_INT32 = 2**32 - 1, 2**31 - 1
_MIXERS = 0x21F0AAAD, 0x735A2D97  # from Chris Wellons's hash prospector. Each product fits an int64.


def call(function: str, args: Mapping[str, Any]) -> Any:
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](**args)
    operator = pure_operator(function)
    if operator is None:
        raise ValueError(f"the program of a stream calls {function!r}, which is no op that it may call")
    return call_again(operator, dict(args))


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Shaped to broadcast against a tensor of that rank."""
    return vector.view(-1, *[1] * (rank - 1 - dim))


def _distances(rows: Tensor, columns: Tensor) -> Tensor:
    """From the diagonal."""
    return columns.int() - rows.int()[:, None]


def _triangle(x: Tensor, rows: Tensor, columns: Tensor, diagonal: int, upper: bool) -> Tensor:
    distances, diagonal = _distances(rows, columns), max(min(diagonal, _MOST_INT32), -_MOST_INT32)
    return x.masked_fill(distances < diagonal if upper else distances > diagonal, 0)


def _fill_diagonal(x: Tensor, rows: Tensor, columns: Tensor, value: Any) -> Tensor:
    return x.masked_fill(_distances(rows, columns) == 0, value)


def within_block(index: Tensor, positions: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """An index into a whole dim as one into this block, and where it lies in another block instead."""
    within = index - positions[0]
    held = within.clamp(0, length - 1)
    return held, held != within


def _pick(x: Tensor, index: Tensor, positions: Tensor, dim: int) -> Tensor:
    """`gather` along a dim that is cut. What lies in another block is zero."""
    held, is_elsewhere = within_block(index, positions, x.shape[dim])
    return x.gather(dim, held).masked_fill(is_elsewhere, 0)


def _label_losses(x: Tensor, labels: Tensor, dim: int, ignored: int) -> Tensor:
    """Each row's cross-entropy. With its gradient this takes one `exp`, where torch's takes two."""
    x, labels = x.to(wide_dtype(x.dtype)), labels.unsqueeze(dim)
    classes = along(torch.arange(x.shape[dim], device=x.device, dtype=torch.int32), dim, x.ndim)
    # One loop finds both, so that the next can write over the logits.
    top = x.detach().amax(dim, keepdim=True)
    own = torch.where(classes == labels.int(), x, 0).sum(dim, keepdim=True)
    return ((x - top).exp().sum(dim, keepdim=True).log() - (own - top)).masked_fill(labels == ignored, 0)


class _Extreme(torch.autograd.Function):
    """`amax` along the last dim. Ties share the gradient, and the position that won always counts.

    Compiled, a 16-bit value may be rounded in one loop and not in another, so that none equals the maximum.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, largest: bool) -> Tensor:
        best, index = (torch.max if largest else torch.min)(x, -1, keepdim=True)
        ctx.save_for_backward(x, best, index)
        return best

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        x, best, index = ctx.saved_tensors
        ties = (x == best) | (torch.arange(x.shape[-1], device=x.device) == index)
        return ties * (grads[0] / ties.sum(-1, keepdim=True)), None


def _extreme(x: Tensor, dims: list[int], largest: bool, shape: list[int]) -> Tensor:
    rows = x.movedim(dims, list(range(-len(dims), 0))).flatten(-len(dims))
    return _Extreme.apply(rows, largest).reshape(shape)


def _mixed(bits: Tensor) -> Tensor:
    for mixer, shift in zip(_MIXERS, (16, 15)):
        bits = ((bits ^ (bits >> shift)) * mixer) & _LOW_BITS
    return bits ^ (bits >> 15)


def _survivors(seeds: Tensor, positions: Sequence[Tensor], p: float) -> Tensor:
    """A dropout mask as a hash of each element's position, so that any block can make its part again.

    Each row hashes to two keys, which makes rows with the same mask as rare as among 64-bit numbers.
    """
    first, second = seeds.unbind()
    *outer, columns = (along(x, dim, len(positions)) for dim, x in enumerate(positions))
    for position in outer:
        first = _mixed(first ^ _mixed(position & _LOW_BITS))
        second = _mixed((second + position) & _LOW_BITS)
    bits = _mixed(_mixed((columns + first) & _LOW_BITS) ^ second)
    return bits >= round(p * 2**32)


def _dropout(x: Tensor, survivors: Tensor, p: float) -> Tensor:
    return x * (survivors.to(x.dtype) / (1 - p))


def _write(whole: Tensor, part: Tensor, view: str, args: Mapping[str, Any], slot: int | None) -> Tensor:
    """`whole` after a write through one of its views."""
    whole = whole.clone()
    target = call(view, {**args, "self": whole})
    (target if slot is None else target[slot]).copy_(part)
    return whole


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **STEPS,
    "pointwise": pointwise,
    "cast": lambda x, dtype, device: x.to(device, dtype),
    "reshape": lambda x, shape: x.reshape(shape),
    "expand": lambda x, shape: x.expand(shape),
    "full": lambda shape, value, dtype, device: torch.full(shape, value, dtype=dtype, device=device),
    "arange": lambda size, device: torch.arange(size, device=device),
    "add": lambda terms: functools.reduce(torch.add, terms),
    "mul": lambda factors: functools.reduce(torch.mul, factors),
    "sum": lambda x, dims, dtype: x.sum(dims, keepdim=True, dtype=dtype) if dims else x.to(dtype),
    "triangle": _triangle,
    "fill_diagonal": _fill_diagonal,
    "pick": _pick,
    "label_losses": _label_losses,
    "extreme": _extreme,
    "survivors": _survivors,
    "dropout": _dropout,
    "write": _write,
}

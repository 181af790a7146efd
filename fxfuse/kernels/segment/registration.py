"""The custom ops behind `segment_mul`, and their gradients.

`weights` has the rank of `packed`. `bounds` holds lengths or offsets, whose values are not yet checked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.checks import check_writable
from fxfuse.kernels.dispatch import use_triton
from fxfuse.kernels.dtypes import TRITON_DTYPES, wide_dtype
from fxfuse.kernels.gradients import differentiable_gradients
from fxfuse.kernels.memory import apart_from, with_huge_pages
from fxfuse.kernels.registry import custom_op
from fxfuse.kernels.segment import torch_path
from fxfuse.kernels.segment.offsets import checked_offsets
from fxfuse.kernels.segment.reference import segment_mul_reference
from fxfuse.kernels.segment.trial import SegmentTrial


def _path_and_offsets(
    packed: Tensor,
    weights: Tensor,
    bounds: Tensor,
    are_lengths: bool,
    dim: int,
    kernels: str,
    trial: Callable[[], SegmentTrial],
) -> tuple[ModuleType, Tensor]:
    obstacle = None if weights.dtype in TRITON_DTYPES else f"there is no kernel for {weights.dtype} weights"
    triton = use_triton(kernels, packed, trial if packed.numel() else lambda: None, obstacle)
    offsets = checked_offsets(bounds, are_lengths, packed.shape[dim], packed.device, triton)
    if not triton:
        return torch_path, offsets
    from fxfuse.kernels.segment import triton_path

    return triton_path, offsets


def _segments_first(x: Tensor, dim: int) -> Tensor:
    return x.transpose(0, dim) if dim else x


def _empty_result(packed: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(packed, dtype=arguments[-1])


def _empty_gradients(
    grad: Tensor, packed: Tensor, weights: Tensor, needs_packed: bool, *_: Any
) -> list[Tensor]:
    grad_weights = weights.new_empty(weights.shape)
    return [grad_weights, _empty_grad_packed(grad, packed)] if needs_packed else [grad_weights]


def _gradient_dtype(incoming: torch.dtype, own: torch.dtype) -> torch.dtype:
    """A complex gradient of a real tensor is narrowed afterwards."""
    return own if torch.can_cast(incoming, own) else incoming


def _empty_grad_packed(grad: Tensor, packed: Tensor) -> Tensor:
    return torch.empty_like(packed, dtype=_gradient_dtype(grad.dtype, packed.dtype))


def _scale_into(
    out: Tensor,
    packed: Tensor,
    weights: Tensor,
    bounds: Tensor,
    are_lengths: bool,
    dim: int,
    divide: bool,
    kernels: str,
) -> Tensor:
    trial = functools.partial(SegmentTrial.of, packed, weights, out, dim, divide, backward=False)
    path, offsets = _path_and_offsets(packed, weights, bounds, are_lengths, dim, kernels, trial)
    if out.numel():
        source, weights, target = (_segments_first(x, dim) for x in (packed, weights, out))
        path.scale(source, weights, offsets, divide, target)
    return out


@custom_op("segment_mul")
def scale(
    packed: Tensor,
    weights: Tensor,
    bounds: Tensor,
    are_lengths: bool,
    dim: int,
    divide: bool,
    kernels: str,
    dtype: torch.dtype,
) -> Tensor:
    out = with_huge_pages(_empty_result(packed, dtype))
    return _scale_into(out, packed, weights, bounds, are_lengths, dim, divide, kernels)


@custom_op("segment_mul_", mutates=("packed",))
def scale_(
    packed: Tensor, weights: Tensor, bounds: Tensor, are_lengths: bool, dim: int, divide: bool, kernels: str
) -> None:
    check_writable("segment_mul_", "packed", packed)
    _scale_into(packed, packed, apart_from(packed, weights), bounds, are_lengths, dim, divide, kernels)


@custom_op("segment_mul_backward")
def _backward(
    grad: Tensor,
    packed: Tensor,
    weights: Tensor,
    needs_packed: bool,
    bounds: Tensor,
    are_lengths: bool,
    dim: int,
    divide: bool,
    kernels: str,
) -> list[Tensor]:
    """The gradient of `weights` and, if needed, that of `packed`. Both operands arrive conjugated."""
    trial = functools.partial(SegmentTrial.of, packed, weights, grad, dim, divide, backward=True)
    path, offsets = _path_and_offsets(packed, weights, bounds, are_lengths, dim, kernels, trial)
    grad_packed = [with_huge_pages(_empty_grad_packed(grad, packed))] if needs_packed else []
    widest = wide_dtype(torch.promote_types(grad.dtype, weights.dtype))
    sums = weights.new_empty(weights.shape, dtype=widest)
    grad, packed, weights, by_segment = (_segments_first(x, dim) for x in (grad, packed, weights, sums))
    if grad.numel():
        out = _segments_first(grad_packed[0], dim) if needs_packed else None
        path.scale_and_sum(grad, packed, weights, offsets, divide, out, by_segment)
        if divide:
            empty = (offsets.diff() == 0).view(-1, *[1] * (weights.ndim - 1))
            by_segment.div_(weights).div_(weights).neg_().masked_fill_(empty, 0)
    else:
        sums.zero_()
    return [(sums if weights.is_complex() else sums.real).to(weights.dtype).contiguous(), *grad_packed]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    packed, weights, bounds, *ctx.settings, _ = inputs
    ctx.packed_dtype = packed.dtype
    ctx.save_for_backward(packed if ctx.needs_input_grad[1] else None, weights, bounds)


def _differentiable_grad_weights(
    grad: Tensor, packed: Tensor, weights: Tensor, bounds: Tensor, are_lengths: bool, dim: int, divide: bool
) -> Tensor | None:
    lengths = (bounds if are_lengths else bounds.diff()).to(weights.device, torch.int64)
    definition = functools.partial(segment_mul_reference, packed, lengths=lengths, dim=dim, divide=divide)
    return differentiable_gradients(definition, [weights], grad)[0]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    packed, weights, bounds = ctx.saved_tensors
    needs_packed, needs_weights = ctx.needs_input_grad[:2]
    grad_packed = grad_weights = None
    if needs_weights and torch.is_grad_enabled():
        grad_weights = _differentiable_grad_weights(grad, packed, weights, bounds, *ctx.settings[:3])
    elif needs_weights:
        found = _backward(grad, packed.conj(), weights.conj(), needs_packed, bounds, *ctx.settings)
        grad_weights, grad_packed = found if needs_packed else (*found, None)
    if needs_packed and grad_packed is None:
        dtype = _gradient_dtype(grad.dtype, ctx.packed_dtype)
        grad_packed = scale(grad, weights.conj(), bounds, *ctx.settings, dtype)
    if grad_packed is not None and grad_packed.is_complex() and not ctx.packed_dtype.is_complex:
        grad_packed = grad_packed.real
    return grad_packed, grad_weights, None, None, None, None, None, None


scale.register_fake(_empty_result)
_backward.register_fake(_empty_gradients)
scale.register_autograd(_gradients, setup_context=_save)

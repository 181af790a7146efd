"""`segment_mul` and `segment_mul_`: argument checks and the public functions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.internals.nested import ragged_axis, with_values
from fxfuse.kernels.checks import parse_integer
from fxfuse.kernels.dispatch import kernel_choice
from fxfuse.kernels.segment import registration
from fxfuse.kernels.segment.offsets import PartitionError, uploaded_offsets

Integers = Tensor | Sequence[int]
INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def segment_mul(
    packed: Tensor,
    weights: Tensor,
    *,
    lengths: Integers | None = None,
    offsets: Integers | None = None,
    dim: int = 0,
    kernels: str = "auto",
) -> Tensor:
    """Multiplies each of the S segments of one axis by its own weight, in one pass.

        out = packed * weights.repeat_interleave(lengths, dim)

    Args:
        packed: any strided tensor; or a jagged nested tensor, whose sequences are then the segments.
        weights: `[S]`; or the shape of `packed` with S at `dim`, and 1 on any axis that shares a weight.
        lengths: S integers that sum to `packed.shape[dim]`, as a list or a tensor on any device.
        offsets: in place of `lengths`, S + 1 integers that rise from 0 to `packed.shape[dim]`.
        dim: the packed axis.
        kernels: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        A tensor like `packed` in the dtype that the two promote to, differentiable in both.
    """
    return scale_segments(packed, weights, lengths=lengths, offsets=offsets, dim=dim, kernels=kernels)


def segment_mul_(
    packed: Tensor,
    weights: Tensor,
    *,
    lengths: Integers | None = None,
    offsets: Integers | None = None,
    dim: int = 0,
    kernels: str = "auto",
) -> Tensor:
    """`segment_mul` in place; returns `packed`. It makes no copy unless autograd records the call."""
    return scale_segments(
        packed, weights, lengths=lengths, offsets=offsets, dim=dim, kernels=kernels, in_place=True
    )


def scale_segments(
    packed: Tensor,
    weights: Tensor,
    *,
    lengths: Integers | None = None,
    offsets: Integers | None = None,
    dim: int = 0,
    kernels: str = "auto",
    divide: bool = False,
    in_place: bool = False,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Both public functions, with the exact division and the choice of result dtype that rewrites need."""
    _check_operands(packed, weights, in_place)
    dim = _checked_dim(packed, dim)
    values = packed
    if packed.is_nested:
        if lengths is not None or offsets is not None:
            raise TypeError(
                "segment_mul: a nested tensor has its own offsets; give neither lengths nor offsets"
            )
        values, weights, offsets, dim = _unnested(packed, weights, dim)
    bounds = _bounds(lengths, offsets)
    if bounds.is_meta and not values.is_meta:
        name = "offsets" if lengths is None else "lengths"
        raise ValueError(
            f"segment_mul: {name} on the meta device hold no values, but packed is on {values.device}"
        )
    weights = _aligned(weights, values, dim, bounds.shape[0] - int(lengths is None))
    are_lengths = lengths is not None
    if bounds.is_cpu and not values.is_cpu:
        bounds, are_lengths = uploaded_offsets(bounds, are_lengths, values.shape[dim], values.device), False
    arguments = (weights, bounds, are_lengths, dim, divide, kernel_choice(kernels))
    promoted = torch.promote_types(packed.dtype, weights.dtype)

    if not in_place:
        out = registration.scale(values, *arguments, dtype or promoted)
        return with_values(packed, out) if packed.is_nested else out
    if not (torch.is_grad_enabled() and (packed.requires_grad or weights.requires_grad)):
        registration.scale_(values, *arguments)
        return packed
    # Autograd cannot record a custom op that writes, nor `copy_` into a nested tensor.
    if packed.is_nested:
        repeated = registration.scale(torch.ones_like(values), *arguments, promoted)
        return packed.mul_(with_values(packed, repeated))
    saved = packed.clone() if weights.requires_grad else packed
    return packed.copy_(registration.scale(saved, *arguments, packed.dtype))


def _check_operands(packed: Tensor, weights: Tensor, in_place: bool) -> None:
    for name, x in (("packed", packed), ("weights", weights)):
        if not isinstance(x, Tensor):
            raise TypeError(f"segment_mul: {name} must be a tensor, not {type(x).__name__}")
        if x.ndim == 0:
            raise ValueError(f"segment_mul: {name} must have at least one axis")
    if packed.layout != (torch.jagged if packed.is_nested else torch.strided):
        raise TypeError(
            "segment_mul: packed must be a strided tensor, or a nested one with layout=torch.jagged"
        )
    if weights.is_nested or weights.layout != torch.strided:
        raise TypeError("segment_mul: weights must be a plain strided tensor")
    if weights.device != packed.device:
        raise ValueError(f"segment_mul: weights is on {weights.device} but packed is on {packed.device}")
    if in_place and _kind(weights.dtype) > _kind(packed.dtype):
        raise TypeError(f"segment_mul_: a product with {weights.dtype} cannot be stored in {packed.dtype}")


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    """Orders dtypes as `torch.can_cast` does, which Dynamo cannot trace."""
    return dtype.is_complex, dtype.is_floating_point, dtype != torch.bool


def _checked_dim(packed: Tensor, dim: int) -> int:
    dim = parse_integer("dim", dim)
    if not -packed.ndim <= dim < packed.ndim:
        raise IndexError(f"segment_mul: dim {dim} is out of range for packed {list(packed.shape)}")
    return dim % packed.ndim


def _bounds(lengths: Integers | None, offsets: Integers | None) -> Tensor:
    if (lengths is None) == (offsets is None):
        raise TypeError("segment_mul: give exactly one of lengths and offsets")
    name, bounds = ("offsets", offsets) if lengths is None else ("lengths", lengths)
    if not isinstance(bounds, Tensor):
        try:
            bounds = torch.tensor(bounds, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"segment_mul: {name} must be a tensor or a list of integers: {error}") from None
        bounds = bounds if bounds.numel() else bounds.long()
    if bounds.dtype not in INTEGER_DTYPES:
        raise TypeError(f"segment_mul: {name} must hold integers, not {bounds.dtype}")
    if bounds.ndim != 1:
        raise ValueError(f"segment_mul: {name} must have one axis, not shape {list(bounds.shape)}")
    return bounds


def _aligned(weights: Tensor, packed: Tensor, dim: int, count: int) -> Tensor:
    """The weights with the rank of `packed`."""
    if weights.ndim == 1:
        weights = weights[(None,) * dim + (slice(None),) + (None,) * (packed.ndim - dim - 1)]
    others = (pair for axis, pair in enumerate(zip(weights.shape, packed.shape)) if axis != dim)
    if weights.ndim != packed.ndim or not all(size == 1 or size == wanted for size, wanted in others):
        wanted = ", ".join("S" if axis == dim else str(size) for axis, size in enumerate(packed.shape))
        raise ValueError(
            f"segment_mul: for S segments along dim {dim} of {list(packed.shape)}, weights must be [S] "
            f"or [{wanted}] with 1 on any axis that shares a weight, not {list(weights.shape)}"
        )
    if weights.shape[dim] != count:
        raise PartitionError(
            f"segment_mul: there are weights for {weights.shape[dim]} segments, but {count} segments "
            "(S segments have S lengths, or S + 1 offsets)"
        )
    return weights


def _unnested(nested: Tensor, weights: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor, int]:
    """Values, weights, offsets and axis. What lies between two sequences is a segment of weight one."""
    axis, values = ragged_axis(nested) - 1, nested.values()
    if dim not in (0, axis + 1):
        raise ValueError(f"segment_mul: the ragged dim of packed is {axis + 1}, not {dim}")
    if weights.ndim == nested.ndim and weights.shape[axis + 1] == 1:
        weights = weights.squeeze(axis + 1)
    if weights.ndim == values.ndim:
        weights = weights.movedim(0, axis)
    weights = _aligned(weights, values, axis, nested.shape[0])

    starts, stops = nested.offsets()[:-1], nested.offsets()[1:]  # type: ignore[attr-defined]
    if (lengths := nested.lengths()) is not None:  # type: ignore[attr-defined]
        stops = starts + lengths
    edges = torch.stack([starts, stops], 1).flatten().long()
    offsets = torch.cat([edges.new_zeros(1), edges, edges.new_full((1,), values.shape[axis])])
    with_gaps = F.pad(weights.movedim(axis, -1)[..., None], (1, 0), value=1).flatten(-2)
    return values, F.pad(with_gaps, (0, 1), value=1).movedim(-1, axis), offsets, axis

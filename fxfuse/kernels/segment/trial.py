"""The call by which a configuration of the segment kernels proves itself."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.kernels.trials import Draw, Run, Trial

_WIDEST_TILE, _ELEMENTS = 64, 3 * 4096


@dataclass(frozen=True)
class SegmentTrial(Trial):
    """The shapes are in the order of memory, with -1 for the segment axis."""

    weights_dtype: torch.dtype
    out_dtype: torch.dtype
    shape: tuple[int, ...] = (-1, 64)
    weights_shape: tuple[int, ...] = (-1, 1)
    divide: bool = False
    backward: bool = False

    @staticmethod
    def of(
        packed: Tensor, weights: Tensor, out: Tensor, dim: int, divide: bool, backward: bool
    ) -> SegmentTrial:
        order = sorted(range(packed.ndim), key=packed.stride, reverse=True)
        sizes, inside = {dim: -1}, 1
        for axis in (axis for axis in reversed(order) if axis != dim):
            sizes[axis] = _shortened(packed.shape[axis], inside)
            inside *= sizes[axis]
        shape = tuple(sizes[axis] for axis in order)
        weights_shape = tuple(sizes[axis] if axis == dim or weights.shape[axis] > 1 else 1 for axis in order)
        return SegmentTrial(packed.dtype, weights.dtype, out.dtype, shape, weights_shape, divide, backward)

    @property
    def kernel(self) -> str:
        return "segment_mul" + " backward" * self.backward

    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        long = max(_ELEMENTS // -math.prod(self.shape), 300) * scale**2  # it spans whole tiles
        lengths = [3, 0, long, 1, 40]
        packed = draw(*(sum(lengths) if size < 0 else size for size in self.shape))
        weights = draw(*(len(lengths) if size < 0 else size for size in self.weights_shape)).abs() + 1
        # A segment's sum of these products stays well above its rounding, and within fp16's range.
        grad, weights = (packed / 64).to(self.out_dtype), weights.to(self.weights_dtype)
        ops = torch.ops.fxfuse
        rest = torch.tensor(lengths, device=draw.device), True, self.shape.index(-1), self.divide
        if self.backward:
            return lambda kernels: ops.segment_mul_backward(grad, packed, weights, True, *rest, kernels)
        return lambda kernels: [ops.segment_mul(packed, weights, *rest, kernels, self.out_dtype)]


def _shortened(size: int, inside: int) -> int:
    """A size that gives the same tiles and alignment, around axes of `inside` elements."""
    if inside >= _WIDEST_TILE:
        return min(size, 2)
    return size if size <= _WIDEST_TILE else _WIDEST_TILE + 16 + bool(size % 16)

"""What every spelling of a segmented multiply comes down to, and the call that computes it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.sizes import Size, product
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.kernels.segment.op import scale_segments
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.lift.pointwise import DIVIDES, MULTIPLIES


def is_scaling(op: Op) -> bool:
    is_exact = op.args.get("rounding_mode") is None
    return op.name in MULTIPLIES or (op.name in DIVIDES and is_exact)


@dataclass(frozen=True)
class Segments:
    """Weights that are the same along each segment of `rows`. They are labeled by `segment` and `others`."""

    rows: Index
    segment: Index
    others: tuple[Index, ...]
    lengths: Callable[[Emitter], Tensor]
    weights: Callable[[Emitter], Labeled]
    are_ids: bool = False  # each weight is the number of its segment

    @property
    def count(self) -> Size:
        return product(axis.size for axis in self.segment.axes)


@dataclass(frozen=True)
class SegmentScaling:
    """`packed` times or over the weights, for all values of the axes of `index`."""

    packed: Element
    index: tuple[Index, ...]
    segments: Segments
    divide: bool
    dtype: torch.dtype

    @property
    def groups(self) -> list[tuple[Axis, ...]]:
        """The axes of each dim that the op is given."""
        rows = axes_in([self.segments.rows])
        return [rows if axis is rows[0] else (axis,) for axis in axes_in(self.index) if axis not in rows[1:]]

    def emit(self, emit: Emitter, kernels: str, in_place: bool) -> Labeled:
        groups, weights = self.groups, self.segments.weights(emit)
        dim = groups.index(axes_in([self.segments.rows]))
        of_weights = [group if group[0] in weights.axes else () for group in groups]
        of_weights[dim] = axes_in([self.segments.segment])
        packed = emit.grouped(emit.view(self.packed, itself=in_place), groups)
        weights = weights.to(torch.promote_types(weights.tensor.dtype, self.dtype))
        scaled = scale_segments(
            packed,
            emit.grouped(weights, of_weights),
            lengths=self.segments.lengths(emit),
            dim=dim,
            kernels=kernels,
            divide=self.divide,
            in_place=in_place,
            dtype=self.dtype,
        )
        return emit.ungrouped(scaled, groups)

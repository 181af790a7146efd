"""Finds a block within a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fxfuse.ir.program import Place, axes_of, shape_of
from fxfuse.planner.blocks import Box


class Placed:
    """A tensor, seen as the blocks of one place."""

    def __init__(self, tensor: Tensor, place: Place, sizes: Sequence[int]) -> None:
        parts = [part for dim in place for part in dim]
        self.place, self.axes = place, axes_of(place)
        self._factored = tensor.view([part.size.at(sizes) for part in parts])
        self._cuts = [(dim, x.axis, x.offset.at(sizes)) for dim, x in enumerate(parts) if x.axis is not None]

    def view(self, box: Box) -> Tensor:
        """It has a dim for each factor."""
        view = self._factored
        for dim, axis, offset in self._cuts:
            view = view.narrow(dim, offset + box[axis].start, box[axis].stop - box[axis].start)
        return view

    def block(self, box: Box, sizes: Sequence[int]) -> Tensor:
        """`sizes` are the block's. It is a copy where the factors of a dim lie apart."""
        return self.view(box).reshape(shape_of(self.place, sizes, of_block=True))

    def is_first_visit(self, box: Box) -> bool:
        return all(span.start == 0 for axis, span in enumerate(box) if axis not in self.axes)

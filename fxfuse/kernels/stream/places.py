"""Finds a block within a tensor."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fxfuse.ir.program import Place, axes_of, shape_of

Box = tuple[slice | Tensor, ...]  # along each axis a span, or for one of them a list of positions


def length_of(span: slice | Tensor) -> int:
    return span.stop - span.start if isinstance(span, slice) else len(span)


class Placed:
    """A tensor, seen as the blocks of one place."""

    def __init__(self, tensor: Tensor, place: Place, sizes: Sequence[int]) -> None:
        parts = [part for dim in place for part in dim]
        self.place, self.axes = place, axes_of(place)
        self._factored = tensor.view([part.size.at(sizes) for part in parts])
        self._cuts = [(dim, x.axis, x.offset.at(sizes)) for dim, x in enumerate(parts) if x.axis is not None]

    def view(self, box: Box) -> Tensor:
        """It has a dim for each factor. A dim for which the box lists positions is left whole."""
        view = self._factored
        for dim, axis, offset in self._cuts:
            if isinstance(span := box[axis], slice):
                view = view.narrow(dim, offset + span.start, span.stop - span.start)
        return view

    def listed(self, box: Box) -> tuple[int, Tensor] | None:
        """That dim, and its positions."""
        return next(((dim, x) for dim, axis, _ in self._cuts if isinstance(x := box[axis], Tensor)), None)

    def block(self, box: Box, sizes: Sequence[int]) -> Tensor:
        """`sizes` are the block's. It is a copy where the factors of a dim lie apart."""
        view, listed = self.view(box), self.listed(box)
        return (view.index_select(*listed) if listed else view).reshape(
            shape_of(self.place, sizes, of_block=True)
        )

    def is_first_visit(self, box: Box) -> bool:
        return all(
            isinstance(x, slice) and x.start == 0 for axis, x in enumerate(box) if axis not in self.axes
        )

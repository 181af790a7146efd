"""Recognises views as slices of one tensor along one axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fxfuse.ir.index import Index
from fxfuse.ir.sizes import Size
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Value
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.site import Site


@dataclass(frozen=True)
class Frame:
    """What all slices of a tensor along `dim` have in common: a loop for each of their other dims."""

    shared: tuple[Index, ...]
    dim: int

    def index(self, position: Index) -> tuple[Index, ...]:
        return replaced(self.shared, self.dim, position)

    def holds(self, value: Value) -> bool:
        sizes = replaced(value.shape, self.dim, 1)
        return sizes == tuple(_extent(entry) for entry in self.shared)


def _extent(loop: Index) -> Size:
    ends = loop.bounds()
    assert ends is not None
    return ends[1] + 1


def frame_of(value: Value, dim: int) -> Frame:
    return Frame(tuple(Index.over(size) for size in replaced(value.shape, dim, 1)), dim)


@dataclass(frozen=True)
class Cuts:
    """Slices of `parent` along its `dim`, whose other entries are those of `index`."""

    site: Site
    frame: Frame
    parent: Value
    index: tuple[Index, ...]
    dim: int

    def start_of(self, view: Value) -> Size | None:
        """Where the view starts, if it is such a slice."""
        found = _placed(self.site, self.frame, view, self.parent)
        if found is None or replaced(found[0], self.dim) != replaced(self.index, self.dim):
            return None
        start = found[0][self.dim] - found[1]
        return None if start.terms else start.constant

    def element(self, position: Index, time: int) -> Element:
        return Element(self.parent, replaced(self.index, self.dim, position), time)


def _ancestors(value: Value) -> Iterator[Value]:
    while value.is_view and value.op is not None and isinstance(value.op.args.get("self"), Value):
        value = value.op["self"]
        yield value


def _placed(site: Site, frame: Frame, view: Value, parent: Value) -> tuple[tuple[Index, ...], Index] | None:
    """The view's index in the parent, and the position along the view."""
    if view.ndim != len(frame.shared) or not frame.holds(view) or parent not in _ancestors(view):
        return None
    position = Index.over(view.shape[frame.dim])
    element = Element(view, frame.index(position), 0)
    while element.value is not parent:
        earlier = site.reader.define(element)
        if not isinstance(earlier, Element):
            return None
        element = earlier
    return (element.index, position) if element.is_plain else None


def cuts_of(site: Site, frame: Frame, first: Value, second: Value) -> Cuts | None:
    """The way of cutting that gives these two views, neither of which is empty."""
    parent = next((value for value in _ancestors(first) if value in _ancestors(second)), None)
    if parent is None or parent.node is None:
        return None
    one, other = (_placed(site, frame, view, parent) for view in (first, second))
    if one is None or other is None:
        return None
    dims = [dim for dim, (mine, theirs) in enumerate(zip(one[0], other[0])) if mine != theirs]
    cuts = Cuts(site, frame, parent, one[0], dims[0]) if len(dims) == 1 else None
    return cuts if cuts and None not in (cuts.start_of(first), cuts.start_of(second)) else None


def consecutive(site: Site, frame: Frame, views: Sequence[Value], rows: Index, time: int) -> Element | None:
    """The element at `rows` of the views put end to end, if that is a slice of one tensor too."""
    full = [view for view in views if 0 not in view.shape]
    cuts = cuts_of(site, frame, full[0], full[1]) if len(full) > 1 else None
    if cuts is None:
        return None
    first = stop = cuts.start_of(full[0])
    for view in full:
        start = cuts.start_of(view)
        if start is None or not site.facts.equal(start, stop):
            return None
        stop = start + view.shape[frame.dim]
    return cuts.element(rows + first, time)

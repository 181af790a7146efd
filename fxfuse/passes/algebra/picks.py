"""A tensor of indices as an index map: it picks rows of a table, or adds weights up by row."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element
from fxfuse.passes.edit.emitter import Amendment, Emitter, Labeled
from fxfuse.passes.edit.tables import combined


@dataclass(frozen=True)
class Picks:
    """Stands for a factor that is 1 where `rows == row`, and 0 elsewhere."""

    rows: Element
    row: Index
    wraps_negative: bool = False
    may_miss: bool = False  # an index outside the range of `row` picks nothing

    @property
    def row_axes(self) -> tuple[Axis, ...]:
        return axes_in([self.row])

    def gathered(self, emit: Emitter, table: Labeled, axes: Sequence[Axis]) -> Labeled:
        """The product with `table`, summed over `row`. `axes` are those of the result."""
        rows, hits = self._places(emit)
        kept = [axis for axis in table.axes if axis not in self.row_axes]
        own = [axis for axis in rows.axes if axis not in kept]
        # The lookup's dim goes where the result wants it.
        at = sum(axes.index(axis) < axes.index(own[0]) for axis in kept) if own else len(kept)
        groups = [[axis] for axis in kept]
        source = emit.grouped(table, [*groups[:at], self.row_axes, *groups[at:]])
        groups.insert(at, own)
        if set(rows.axes) & set(kept):
            picked = source.gather(at, emit.grouped(rows, groups))
        else:
            picked = source.index_select(at, emit.grouped(rows, [own]))
        return _where_hit(emit.ungrouped(picked, groups), hits)

    def binned(self, emit: Emitter, weights: Labeled, summed: Sequence[Axis]) -> Labeled:
        """The product with `weights`, summed over some axes of `rows`."""
        rows, hits = self._places(emit)
        every = dict.fromkeys((*weights.axes, *rows.axes))
        groups = [[axis] for axis in every if axis not in summed]
        at = next(place for place, axis in enumerate(every) if axis in summed)
        by_term = [*groups[:at], summed, *groups[at:]]
        terms = emit.grouped(_where_hit(weights, hits), by_term)
        bins = terms.new_zeros([*terms.shape[:at], self._count(emit), *terms.shape[at + 1 :]])
        bins = bins.scatter_add(at, emit.grouped(rows, by_term), terms)
        return emit.ungrouped(bins, [*groups[:at], self.row_axes, *groups[at:]])

    def without_unused_rows(self, emit: Emitter, table: Element) -> Amendment:
        """Zeroes the rows that no index picks. Eager never reads them, so a NaN there must not spread."""
        rows, _ = self._places(emit)
        shared = [axis for axis in rows.axes if axis in table.axes]
        picks = emit.grouped(rows, [shared, [axis for axis in rows.axes if axis not in shared]])
        unused = picks.new_zeros([picks.shape[0], self._count(emit)], dtype=torch.bool)
        used = emit.ungrouped(unused.scatter(1, picks, True), [shared, self.row_axes])

        def masked(element: Element, view: Labeled) -> Labeled:
            if element.value is not table.value or self.row_axes[0] not in view.axes:
                return view
            return view._replace(tensor=view.tensor.where(used.aligned(view.axes), 0))

        return masked

    def _count(self, emit: Emitter) -> Any:
        return emit.size(product(axis.size for axis in self.row_axes))

    def _places(self, emit: Emitter) -> tuple[Labeled, Labeled | None]:
        """The indices within the range of `row`, and which of them lay there if some may not."""
        (rows, axes), count = emit.view(self.rows).to(torch.int64), self._count(emit)
        if self.wraps_negative:
            rows = torch.where(rows < 0, rows + count, rows)
        if not self.may_miss:
            return Labeled(rows, axes), None
        rows = rows - emit.size(self.row.constant)
        return Labeled(rows.clamp(0, count - 1), axes), Labeled((rows >= 0) & (rows < count), axes)


def _where_hit(values: Labeled, hits: Labeled | None) -> Labeled:
    return values if hits is None else combined(lambda x, hit: x.where(hit, 0), [values, hits])

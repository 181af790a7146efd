"""Cuts the axes of the keys into those of a grid's rows and those of its columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fxfuse.ir.index import Axis
from fxfuse.ir.terms import Element
from fxfuse.passes.site import Site


class Grid(NamedTuple):
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]

    def describe(self, site: Site) -> str:
        return f"row and column terms on a grid of {site.count(self.rows)} x {site.count(self.columns)} keys"


def grid_of(site: Site, keys: tuple[Axis, ...], terms: Sequence[Element]) -> Grid | None:
    """The squarest such that some terms vary with the row, some with the column, and none with both."""
    grids = []
    for cut in range(1, len(keys)):
        grid = Grid(keys[:cut], keys[cut:])
        sides = {tuple(not set(term.axes).isdisjoint(side) for side in grid) for term in terms}
        if sides - {(False, False)} == {(True, False), (False, True)}:
            grids.append(grid)
    return min(grids, key=lambda grid: sum(map(site.count, grid)), default=None)

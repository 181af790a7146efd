"""Turns a row term and a column term, added to scores that must exist, into `rel_pos_bias`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch

from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Axis, axes_in
from fxfuse.ir.terms import Element, Term
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import DTYPES, holds
from fxfuse.kernels.rel_pos.design import bias_design
from fxfuse.kernels.rel_pos.op import rel_pos_bias
from fxfuse.passes.algebra.as_written import cost_as_written, fuses_onward
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.readers import readers_of
from fxfuse.passes.algebra.sources import sources_of
from fxfuse.passes.algebra.sums import Summand, summands_of
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.layout import is_dense
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.site import Proposal, Site

_MOST_TERMS = 4


class Grid(NamedTuple):
    """The axes of the keys, cut into those of a grid's rows and those of its columns."""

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


def biased_scores(site: Site) -> Proposal | None:
    root, expander = site.root(), Expander(site)
    if root.dtype not in DTYPES or root.value.ndim < 2 or not _may_be_biased(site):
        return None
    addends, ops = _addends(expander, root)
    terms = _terms(root, addends)
    whole = [x for x in addends if x not in terms]
    grid = _grid(site, root, terms) if len(whole) == 1 and whole[0].dtype == root.dtype else None
    if grid is None or not all(x.is_plain and holds(root.dtype, x.dtype) for x in addends):
        return None
    scores, others = whole[0], tuple(axis for axis in root.axes if axis not in (*grid.rows, *grid.columns))
    shared = [axis for axis in others if all(axis in term.axes for term in terms)]
    if len(shared) < 2 - all(expander.source(term).name in MATMULS for term in terms):
        return None  # as in a table of squared distances
    if not site.can_replace():
        return None  # the sums are made in place already
    in_place, kernels = _may_overwrite(site, scores, ops), site.options.kernels
    design = bias_design(
        site.count(root.axes), site.count(grid.columns), root.dtype, site.machine, site.planned_kernels,
        in_place=in_place, trains=site.needs_grad(site.value),
    )  # fmt: skip
    before, after = cost_as_written(site, ops), design.cost
    if fuses_onward(site, site.value, root.time) and not site.options.force:
        raise Decline("Inductor adds the row and column terms inside the op that reads the scores")
    site.require_gain(before, after)
    site.sweep.considered.update(ops)

    def build(emit: Emitter) -> Labeled:
        groups = (
            [*([axis] for axis in others[:-2]), others[-2:]] if len(others) > 2 else [[x] for x in others]
        )
        rows = [term for term in terms if set(term.axes).isdisjoint(grid.columns)]
        columns = [term for term in terms if term not in rows]
        sums = (
            reduce(torch.add, (emit.grouped(term, [*groups, axes]).to(root.dtype) for term in side))
            for side, axes in zip((rows, columns), grid)
        )
        whole_groups = [*groups, grid.rows + grid.columns]
        biased = rel_pos_bias(emit.grouped(scores, whole_groups), *sums, inplace=in_place, kernels=kernels)
        return emit.ungrouped(biased, whole_groups)

    return Proposal(root, build, grid.describe(site), design.name, before, after)


def _may_be_biased(site: Site) -> bool:
    """Whether it or a sum below it broadcasts an operand along its last or last but one dim."""

    def broadcasts(op: Op) -> bool:
        return op.result.ndim > 2 and any(1 in value.shape[-2:] and value.ndim > 1 for value in op.reads)

    op = site.ops[-1]
    below = [source.op for source in sources_of(site, op) if source.op and source.name == "add"]
    return bool(below) and any(map(broadcasts, (op, *below)))


def _addends(expander: Expander, root: Element) -> tuple[list[Element], list[Op]]:
    """Opens each sum that varies with both of the last two axes, and that nothing else reads."""

    def sum_behind(term: Term) -> Summand | None:
        is_whole = isinstance(term, Element) and set(root.axes[-2:]) <= set(term.axes)
        found = expander.opened(term, ("add",)) if isinstance(term, Element) and is_whole else None
        adds_tensors = found and len(_elements(summands_of(found[0]))) == 2
        return Summand(found[0], Product(ops=found[1])) if found and adds_tensors else None

    def has_both_terms(found: list[Summand]) -> bool:
        """What is left is then the scores, whatever they are a sum of."""
        is_grid = len(found) > 2 and _grid(expander.site, root, _terms(root, _elements(found)))
        return bool(is_grid) or len(found) > _MOST_TERMS

    summands = summands_of(root, sum_behind, has_both_terms)
    return _elements(summands), list({op for summand in summands for op in summand.scale.ops})


def _elements(summands: list[Summand]) -> list[Element]:
    return [summand.term for summand in summands if isinstance(summand.term, Element)]


def _terms(root: Element, addends: list[Element]) -> list[Element]:
    return [x for x in addends if set(x.axes) != set(root.axes)]


def _grid(site: Site, root: Element, terms: list[Element]) -> Grid | None:
    """The keys are the last dim if a reshape cuts it, or else the last two or three."""
    for dims in (1, 2, 3):
        if dims < root.value.ndim and (grid := grid_of(site, axes_in(root.index[-dims:]), terms)):
            return grid
    return None


def _may_overwrite(site: Site, scores: Element, ops: list[Op]) -> bool:
    """Whether the sums alone read the scores' memory, and autograd keeps none of it."""
    storage, now = scores.value.storage, site.flow.times[site.node].stop
    if storage.is_exposed(now) or not is_dense(scores.value.fake, site.sweep.symbols):
        return False
    made_with_grad = any(value.op and value.op.mode.grad for value in storage.values)
    may_be_saved = any(value.fake.requires_grad for value in storage.values) or not site.sweep.is_guarded
    if (site.mode.grad and site.needs_grad(site.value)) or (
        may_be_saved and (made_with_grad or site.mode.grad)
    ):
        return False
    write = storage.last_write(scores.time)
    readers = readers_of(site, storage, write.time if write else -1)
    return len(readers) == 1 and readers[0] in ops and site.is_current(scores)

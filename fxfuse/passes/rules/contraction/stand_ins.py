"""Tensors that new code makes by a gather or a scatter, and then multiplies like any other."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.ir.index import Axis, Index
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Storage, Value
from fxfuse.kernels.contraction.op import accumulator_for
from fxfuse.passes.algebra.as_written import memory_order_of
from fxfuse.passes.algebra.picks import Picks
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.tables import combined
from fxfuse.passes.rules.contraction.cancellation import twice_as_wide
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, holding, loop_cost

_SCATTER_FLOPS = 24  # as many as a fused loop does while one term is added to its bin
_SHORT_SUM = 256  # a scatter adds term after term, so a longer one would round more than a matmul does


@dataclass(frozen=True)
class StandIn:
    """`factor` is the product of `sources` and `picks`, summed over `summed`, or over the row without any."""

    factor: Element
    picks: Picks
    sources: tuple[Element, ...]
    summed: tuple[Axis, ...]
    dtype: torch.dtype  # in which it, or its gradient, is added up
    cost: Cost

    def build(self, emit: Emitter) -> Tensor:
        views = [emit.view(x).to(self.dtype) for x in self.sources]
        if self.summed:
            weights = combined(lambda *xs: functools.reduce(operator.mul, xs), views)
            made = self.picks.binned(emit, weights, self.summed)
        else:
            made = self.picks.gathered(emit, views[0], self.factor.axes)
        return emit.grouped(made.to(self.factor.dtype), [x.axes for x in self.factor.index])


def gathered(site: Site, picks: Picks, table: Element) -> StandIn:
    order = memory_order_of(site, table)
    at = min(map(order.index, picks.row_axes))
    axes = (x for x in (*order[:at], *picks.rows.axes, *order[at:]) if x not in picks.row_axes)
    factor = _element(site, axes, table.dtype, site.needs_grad(table.value))
    dtype = accumulator_for(table.dtype) if site.mode.grad else table.dtype
    size = site.count(factor.axes) * table.dtype.itemsize
    cost = loop_cost(site.machine, size, size) + holding(size)
    if site.needs_grad(table.value):
        cost += loop_cost(site.machine, size, site.count(table.axes) * dtype.itemsize)
    return StandIn(factor, picks, (table,), (), dtype, cost)


def binned(site: Site, picks: Picks, weights: tuple[Element, ...], summed: tuple[Axis, ...]) -> StandIn:
    """The result's axes come in the order that `Picks.binned` leaves them in."""
    every = [*dict.fromkeys(axis for x in (*weights, picks.rows) for axis in x.axes)]
    at, trains = min(map(every.index, summed)), any(site.needs_grad(x.value) for x in weights)
    axes = (x for x in (*every[:at], *picks.row_axes, *every[at:]) if x not in summed)
    dtype = accumulator_for(
        functools.reduce(torch.promote_types, (x.dtype for x in weights), site.value.dtype)
    )
    factor = _element(site, axes, dtype, trains)
    if site.count(summed) > _SHORT_SUM and site.value.dtype.itemsize >= 4:
        dtype = twice_as_wide(dtype, site.value.fake.device) or dtype
    terms, bins = (site.count(x) * dtype.itemsize for x in (every, factor.axes))
    cost = loop_cost(site.machine, terms, bins, _SCATTER_FLOPS * site.count(every)).with_gradients(trains)
    is_copied = bool(weights[1:]) or weights[0].dtype != dtype or picks.may_miss
    cost = Cost(cost.seconds, site.count(every)) + holding(bins + terms * is_copied)
    return StandIn(factor, picks, weights, summed, dtype, cost)


def _element(site: Site, axes: Iterable[Axis], dtype: torch.dtype, trains: bool) -> Element:
    axes = tuple(dict.fromkeys(axes))
    sizes = [site.count([axis]) for axis in axes]
    fake = torch.empty(sizes, dtype=dtype, device="meta", requires_grad=trains)
    value = Value(fake, tuple(axis.size for axis in axes), Storage(), None)
    value.storage.values.append(value)
    return Element(value, tuple(map(Index.of, axes)), site.ops[-1].time)

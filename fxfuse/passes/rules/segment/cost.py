"""Estimates a segmented multiply as written, and as one op."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxfuse.ir.index import axes_in
from fxfuse.ir.sizes import product
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.segment.torch_path import LONG_SEGMENT_WEIGHTS
from fxfuse.passes.algebra.as_written import fuses_onward
from fxfuse.passes.lift.assembly import JOINS
from fxfuse.passes.rules.segment.match import SegmentScaling
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, holding, loop_cost

_CALL_LAUNCHES = 10  # the dispatcher, and checking the lengths
_TURN_LAUNCHES = 2  # one turn of a loop, with its views
_REPEAT_SECONDS = 1e-9  # for each row: a CPU writes the ids one at a time
_READ_BACK_LAUNCHES = 6  # a GPU stops while the host waits for the sum of the lengths


class Costs:
    def __init__(self, site: Site, match: SegmentScaling) -> None:
        self._site, self._machine, self._match = site, site.machine, match
        self._elements = site.count(axes_in(match.index))
        self._bytes = self._elements * match.dtype.itemsize
        self._rows = site.count(match.segments.rows.axes)
        self._count = site.count(match.segments.segment.axes)
        self._trains = site.needs_grad(site.value)

    def _launches(self, count: float) -> Cost:
        return Cost(count * self._machine.launch_seconds)

    def _pass(self, in_place: bool = False) -> Cost:
        if in_place:
            return replace(loop_cost(self._machine, 2 * self._bytes, 0), flops=self._elements)
        return loop_cost(self._machine, self._bytes, self._bytes, self._elements)

    def _copy(self) -> Cost:
        return loop_cost(self._machine, self._bytes, self._bytes) + holding(self._bytes)

    def as_op(self, in_place: bool) -> Cost:
        fresh = loop_cost(self._machine.with_huge_pages(), self._bytes, self._bytes, self._elements)
        cost = self._pass(in_place=True) if in_place and not self._trains else fresh
        cost += self._launches(_CALL_LAUNCHES) + (Cost() if in_place else self._fusion_lost())
        if not self._machine.on_gpu:  # a call for each long segment, or else gathered weights
            weights = self._rows * self._site.count(axes_in(self._match.segments.others))
            cost += self._launches(min(self._count, weights / LONG_SEGMENT_WEIGHTS))
        if in_place and self._trains:
            cost += self._copy()
        return cost.with_gradients(self._trains)

    def _fusion_lost(self) -> Cost:
        """Inductor would not have stored a pointwise operand, or a result that only loops read."""
        site, packed = self._site, self._match.packed.value
        maker = packed.storage.values[0].op
        is_pointwise = maker is not None and torch.Tag.pointwise in getattr(maker.target, "tags", ())
        unstored = fuses_onward(site, site.value, site.flow.times[site.node].stop)
        return Cost(self._pass().seconds * (unstored + (is_pointwise and fuses_onward(site, packed, 0))))

    def repeating(self, temporaries: list[Value], in_place: bool) -> Cost:
        """Inductor fuses away all these temporaries but the ids inside a `repeat_interleave`."""
        machine, cost = self._machine, self._pass(in_place)
        for value in temporaries:
            size, op = self._site.facts.example(product(value.shape)) * value.dtype.itemsize, value.op
            assert op is not None
            if op.name == "repeat_interleave":
                cost += self._ids(op)
            if op.name != "repeat_interleave" or "self" in op.args:
                is_fused = machine.fuses and op.name not in JOINS
                cost += holding(size) + (Cost() if is_fused else loop_cost(machine, size, size))
        if in_place and self._trains:
            cost += self._copy()
        return cost.with_gradients(self._trains)

    def _ids(self, repeat: Op) -> Cost:
        size = self._rows * 8
        cost = loop_cost(self._machine, size, size) + holding(size)
        if not self._machine.on_gpu:
            return cost + Cost(self._rows * _REPEAT_SECONDS)
        return cost + self._launches(_READ_BACK_LAUNCHES * (repeat.args.get("output_size") is None))

    def joining(self) -> Cost:
        """Inductor scales each slice straight into its place in a `cat`."""
        cost = self._turns() + self._pass() + (Cost() if self._machine.fuses else self._copy())
        return cost.with_gradients(self._trains)

    def writing(self, in_place: bool) -> Cost:
        """Inductor turns writes to slices into copies of the whole, and autograd pads each one's gradient."""
        cost = self._turns() + self._pass(in_place)
        if self._machine.fuses or not in_place:
            cost += self._copy()
        padding = Cost(self._count * self._pass(in_place=True).seconds * self._trains)
        return cost.with_gradients(self._trains) + padding

    def _turns(self) -> Cost:
        is_launched = self._machine.on_gpu or not self._machine.fuses
        return self._launches(self._count * _TURN_LAUNCHES * is_launched)

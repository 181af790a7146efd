"""Estimates a segmented multiply as written, and as one op."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.index import axes_in
from fxfuse.ir.sizes import product
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.segment.design import design_for, scaling_cost
from fxfuse.passes.algebra.as_written import fuses_onward
from fxfuse.passes.lift.assembly import JOINS
from fxfuse.passes.lift.pointwise import is_pointwise
from fxfuse.passes.rules.segment.match import SegmentScaling
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, holding, loop_cost, temporary_copy_cost
from fxfuse.planner.design import Design

_TURN_LAUNCHES = 2  # one turn of a loop, with its views
_FUSED_WRITES = 4  # so few writes in place were measured to run as fast as one pass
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
        return scaling_cost(self._machine, self._elements, self._match.dtype, in_place)

    def _copy(self) -> Cost:
        return temporary_copy_cost(self._machine, self._bytes)

    def as_op(self, in_place: bool) -> Design:
        site, match = self._site, self._match
        weights = self._rows * site.count(axes_in(match.segments.others))
        design = design_for(
            self._elements, self._count, weights, match.dtype, self._machine, site.planned_kernels,
            in_place=in_place, trains=self._trains,
        )  # fmt: skip
        lost = Cost() if in_place else self._fusion_lost().with_gradients(self._trains)
        return replace(design, cost=design.cost + lost)

    def _fusion_lost(self) -> Cost:
        """Inductor would not have stored a pointwise operand, or a result that only loops read."""
        site, packed = self._site, self._match.packed.value
        maker = packed.storage.values[0].op
        is_loop = maker is not None and is_pointwise(maker)
        unstored = fuses_onward(site, site.value, site.flow.times[site.node].stop)
        return Cost(self._pass().seconds * (unstored + (is_loop and fuses_onward(site, packed, 0))))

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
        cost = temporary_copy_cost(self._machine, size)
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
        is_one_loop = self._count <= _FUSED_WRITES and not (self._trains or self._machine.on_gpu)
        if (self._machine.fuses and not is_one_loop) or not in_place:
            cost += self._copy()
        padding = Cost(self._count * self._pass(in_place=True).seconds * self._trains)
        return cost.with_gradients(self._trains) + padding

    def _turns(self) -> Cost:
        is_launched = self._machine.on_gpu or not self._machine.fuses
        return self._launches(self._count * _TURN_LAUNCHES * is_launched)

"""Looks through ops, as far as that cannot change a result or a gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fxfuse.internals.fakes import known_scalar
from fxfuse.ir.conditions import FALSE, Condition, all_of, in_range, is_zero
from fxfuse.ir.index import Axis, Index, radix_axes, unflatten
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Term
from fxfuse.ir.values import Mode, Op, Value
from fxfuse.passes.lift import assembly, band_scores, pointwise, products, reductions, views
from fxfuse.passes.lift.memo import Memo
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.request import LIFTERS, Lifter, Request
from fxfuse.passes.prove.facts import DependsOnData, Facts

# Importing them fills LIFTERS.
__all__ = ["Reader", "assembly", "band_scores", "pointwise", "products", "reductions", "views"]


def whole(value: Value, time: int) -> Element:
    """An element with a new axis for each dim."""
    return Element(value, tuple(Index.over(size) for size in value.shape), time)


class Reader:
    """Serves one attempt at a match, whose new code would run in `mode`.

    Autocast is no barrier: every term carries the dtype that it was computed in.
    """

    def __init__(self, mode: Mode, facts: Facts, replaced: Value | None = None) -> None:
        self.mode, self.facts, self._replaced = mode, facts, replaced
        self.passed: set[Op] = set()
        self.memo = Memo(facts)

    def define(self, element: Element) -> Term | None:
        """The element in terms of the arguments of the op that made it, or None to take it as it is.

        Nearly every op has a definition, so a walk must itself stop at the terms that it has no use for.
        """
        value, op = element.value, producer(element.value, element.time)
        lifter = lifter_of(op) if op else None
        if op is None or lifter is None or not self.may_look_through(op, element):
            return None
        if any(entry.is_unwieldy for entry in element.index):
            self.facts.gave_up = True
            return None
        try:
            if op.written and not value.is_view:
                term = self._written(op, lifter, element)
            else:
                time = element.time if value.is_view else op.time
                term = lifter(Request(op, value, element.index, time, self.facts))
        except DependsOnData:
            return None
        if term is not None:
            self.passed.add(op)
        return term

    def may_look_through(self, op: Op, element: Element) -> bool:
        value = element.value
        if not value.is_view and value.storage.is_exposed(element.time):
            return False
        if any(map(_is_out_of_reach, op.reads)):
            return False
        if op.written and 0 in op.written[0].shape:
            return 0 not in value.shape  # as `x[:0] = 0` in the first round of a loop
        is_empty = 0 in value.shape or (op.name not in assembly.JOINS and any(0 in x.shape for x in op.reads))
        if is_empty or not self.mode.grad:
            return not is_empty
        if value.escapes and value.fake.requires_grad and value is not self._replaced:
            return False  # the caller may hook it, or ask for its gradient
        if op.name == "clone" and value.dtype.is_floating_point and op.first.storage.exposed_at is not None:
            return False  # autograd would save the original, which other code may go on to write
        return op.mode.grad or not any(x.is_inexact for x in op.reads)

    def follow(self, element: Element) -> Element:
        """The earliest element that this one is a copy of. The op that computes it is not looked through."""
        while True:
            op = producer(element.value, element.time)
            was_passed, earlier = op in self.passed, self.define(element)
            if not isinstance(earlier, Element):
                if op and not was_passed:
                    self.passed.discard(op)
                return element
            element = earlier

    def in_storage(self, element: Element) -> Element | None:
        """An element of a view, as one of the tensor that owns the memory."""
        while element.value.is_view:
            earlier = self.define(element)
            if not isinstance(earlier, Element):
                return None
            element = earlier
        return element

    def _written(self, write: Op, lifter: Lifter, element: Element) -> Term | None:
        """`element` is of a whole storage, of which `write` changed a part."""
        target, before = write.written[0], replace(element, time=write.time)
        if 0 in target.shape:
            return before
        if "out" in write.args and target.is_inexact and any(x.dtype != target.dtype for x in write.reads):
            return None  # it computes in its operands' dtype, and only then casts
        own = whole(target, write.time)
        region = self.in_storage(own)
        inverse = None if region is None or len(write.written) > 1 else _inverse(region, element.index)
        if inverse is None or not set(own.axes) <= set(inverse[1]):
            return None
        inside, values = inverse
        if inside == FALSE:
            return before
        term = lifter(Request(write, target, own.substitute(values).index, write.time, self.facts))
        return None if term is None else assembly.choice(inside, term, before)


def lifter_of(op: Op) -> Lifter | None:
    return LIFTERS.get(op.name) or (pointwise.any_pointwise if pointwise.is_pointwise(op) else None)


def _is_out_of_reach(value: Value) -> bool:
    """New code cannot read the tensor that torch makes of the list in `x[[0, 2]]`."""
    is_inner_literal = value.node is None and value.op is not None and value.op.name == "literal"
    return is_inner_literal and known_scalar(value.fake) is None


def _inverse(region: Element, index: Sequence[Index]) -> tuple[Condition, dict[Axis, Index]] | None:
    """When `index` lies in the region, and what the region's axes then are."""
    conditions: list[Condition] = []
    values: dict[Axis, Index] = {}
    for entry, wanted, size in zip(region.index, index, region.value.shape):
        axes = radix_axes(entry)
        if axes is None:
            return None
        sizes = tuple(axis.size for axis in axes)
        position, between = (wanted - entry.constant).divmod(entry.terms[axes[-1]] if axes else 1)
        if product(sizes) != size:
            conditions += [is_zero(between), in_range(position, product(sizes))]
        for axis, part in zip(axes, unflatten(position, sizes)):
            conditions.append(is_zero(values.setdefault(axis, part) - part))
    return all_of(conditions), values

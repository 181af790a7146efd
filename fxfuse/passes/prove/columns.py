"""Sorts conditions by the columns of a band in which they can hold, so that a long loop takes linear time."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from fxfuse.ir.conditions import AllOf, AnyOf, Condition, Conditions, NotNegative, substitute
from fxfuse.ir.index import Axis, Index
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.prove.sample import Sample, every_point


class Columns:
    """A set of columns is an integer with a bit for each."""

    def __init__(self, facts: Facts, axes: Sequence[Axis]) -> None:
        self._points = Sample(facts, every_point(facts, axes))
        self.count = len(self._points.given[axes[0]])
        self._all = (1 << self.count) - 1
        self._known: dict[int, tuple[int, int, Condition]] = {}  # holding a condition keeps its id its own

    def at(self, column: int) -> dict[Axis, Index]:
        return {axis: Index(int(values[column])) for axis, values in self._points.given.items()}

    def spread(self, conditions: Conditions) -> Iterator[tuple[int, Conditions]]:
        """Each column in which the conditions may hold, and what is left of them there."""
        truths = [self._truth(condition) for condition in conditions]
        possible = functools.reduce(operator.and_, (may for _, may, _ in truths), self._all)
        while possible:
            column = possible.bit_length() - 1
            bit, values = 1 << column, self.at(column)
            possible ^= bit
            yield column, tuple(substitute(each, values) for sure, _, each in truths if not sure & bit)

    def _truth(self, condition: Condition) -> tuple[int, int, Condition]:
        """The columns in which it surely holds, and those in which it may."""
        if id(condition) not in self._known:
            sure, may = 0, self._all
            if isinstance(condition, (AllOf, AnyOf)):
                join, start = (
                    (operator.and_, self._all) if isinstance(condition, AllOf) else (operator.or_, 0)
                )
                parts = [self._truth(part) for part in condition.parts]
                sure, may = (functools.reduce(join, (part[n] for part in parts), start) for n in (0, 1))
            elif isinstance(condition, NotNegative) and self._decides(condition.index):
                holds = np.broadcast_to(self._points.holds(condition), self.count)
                sure = may = int.from_bytes(np.packbits(holds, bitorder="little").tobytes(), "little")
            self._known[id(condition)] = sure, may, condition
        return self._known[id(condition)]

    def _decides(self, index: Index) -> bool:
        is_static = all(isinstance(number, int) for number in (index.constant, *index.terms.values()))
        return is_static and index.is_affine and all(axis in self._points.given for axis in index.axes)

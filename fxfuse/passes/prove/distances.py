"""Proves that a condition is a band of distances from query to key, and-ed with a condition on keys."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from fxfuse.ir.conditions import (
    FALSE,
    TRUE,
    AllOf,
    Condition,
    Flag,
    Leaf,
    NotNegative,
    all_of,
    any_of,
    axes_of,
    either,
    leaves_of,
    negation,
    not_negative,
)
from fxfuse.ir.index import Axis, Extreme, Index, Remainder, axes_in, radix_axes
from fxfuse.ir.sizes import Size, quotient, tidy
from fxfuse.passes.prove.facts import Facts

_MOST_CELLS = 4096


class NoBand(Exception):
    """Its argument says why."""


@dataclass(frozen=True)
class Band:
    """Query i sees the keys `i + t` that pass `padding`, for every `step`-th t from `first` to `last`.

    An end is None where it is open.
    """

    queries: tuple[Axis, ...]
    first: Size | None
    last: Size | None
    step: int
    padding: Condition


class Cell(NamedTuple):
    """Pairs of a query and a key that no condition tells apart.

    For `abs(j - i) <= 4 and (j - i) % 2 == 0 and keep[j]`, one is the even distances from -4 to 4 at keys
    that are kept: one interval, one residue, and one outcome of each test on the key.
    """

    interval: int
    residue: int
    outcomes: tuple[bool, ...]


def relates(leaf: Leaf, key: Index) -> bool:
    """Whether it compares the key's position with another."""
    axes = axes_of(leaf)
    return isinstance(leaf, NotNegative) and bool(axes & set(key.axes) and axes - set(key.axes))


class Distances:
    """Cuts the distances into cells, in each of which all the given conditions are constant."""

    def __init__(self, facts: Facts, key: Index, conditions: Iterable[Condition]) -> None:
        self._facts, self._key = facts, key
        leaves = list(dict.fromkeys(leaf for each in conditions for leaf in leaves_of(_without_abs(each))))
        self.queries, self._distance = self._find_queries(leaves)
        self._thresholds: dict[Leaf, tuple[Size, bool]] = {}  # whether it holds from there on, or below
        self._residues: dict[Leaf, list[bool]] = {}
        self._tests: list[Condition] = []
        for leaf in leaves:
            self._sort(leaf)
        self._period = math.lcm(*map(len, self._residues.values()))
        self._cuts = self._ordered_cuts()
        if (len(self._cuts) + 1) * self._period * 2 ** len(self._tests) > _MOST_CELLS:
            raise NoBand("the mask is made of too many conditions")
        places = itertools.product(range(len(self._cuts) + 1), range(self._period))
        outcomes = list(itertools.product((True, False), repeat=len(self._tests)))
        self._cells = [Cell(*place, each) for place in places if self._exists(*place) for each in outcomes]

    def is_possible(self, condition: Condition) -> bool:
        return bool(self._where(condition))

    def are_equal(self, first: Condition, second: Condition) -> bool:
        return self._where(first) == self._where(second)

    def band(self, visible: Condition) -> Band:
        cells = self._where(visible)
        if not cells:
            raise NoBand("the mask hides every key")
        low, high, phase = cells[0].interval, cells[-1].interval, cells[0].residue
        outcomes = {cell.outcomes for cell in cells}
        whole = (
            x
            for x in self._cells
            if low <= x.interval <= high and x.residue == phase and x.outcomes in outcomes
        )
        if cells != list(whole):
            raise NoBand("the visible keys are not one evenly spaced band, and-ed with key padding")
        first, stop = self._ends(low, phase)[0], self._ends(high, phase)[1]
        padding = (
            TRUE if len(outcomes) == 2 ** len(self._tests) else self._on_keys(_without_abs(visible), cells[0])
        )
        return Band(self.queries, first, stop, self._period, padding)

    def _find_queries(self, leaves: list[Leaf]) -> tuple[tuple[Axis, ...], Index]:
        innermost = axes_in([self._key])[-1]
        for leaf in leaves:
            if isinstance(leaf, NotNegative) and relates(leaf, self._key) and leaf.index.is_affine:
                times = leaf.index.terms.get(innermost, 0)
                rest = self._key * times - (leaf.index - leaf.index.constant)
                strides = {axis: times and quotient(own, times) for axis, own in rest.terms.items()}
                query = Index(0, strides) if all(strides.values()) else None
                axes = query and radix_axes(query)
                if query and axes and query.terms[axes[-1]] == 1 and set(axes).isdisjoint(self._key.axes):
                    return axes, self._key - query
        raise NoBand(_NOT_BY_DISTANCE)

    def _sort(self, leaf: Leaf) -> None:
        if axes_of(leaf).isdisjoint(self.queries):
            if isinstance(leaf, NotNegative) and not leaf.index.is_affine:
                raise NoBand(_NOT_BY_DISTANCE)
            if leaf not in self._tests and negation(leaf) not in self._tests:
                self._tests.append(leaf)
        elif isinstance(leaf, Flag):
            raise NoBand("the mask is and-ed with a tensor whose values differ from query to query")
        elif leaf.index.is_affine:
            self._thresholds[leaf] = self._threshold(leaf.index)
        else:
            self._residues[leaf] = self._periodic(leaf.index)

    def _threshold(self, index: Index) -> tuple[Size, bool]:
        times = index.terms.get(axes_in([self._key])[-1], 0)
        rest = index - self._distance * times
        if rest.terms or not isinstance(times, int):
            raise NoBand(_NOT_BY_DISTANCE)
        bound = rest.constant if abs(times) == 1 else self._facts.pin(rest.constant) // abs(times)
        return (tidy(-bound), True) if times > 0 else (tidy(bound + 1), False)

    def _periodic(self, index: Index) -> list[bool]:
        """Whether the index is not negative, for each residue of the distance."""
        (atom, times), *others = index.terms.items()
        if others or not isinstance(atom, Remainder) or not atom.inner.is_affine:
            raise NoBand(_NOT_BY_DISTANCE)
        pin = self._facts.pin
        period, sign = pin(atom.divisor), pin(atom.inner.terms.get(axes_in([self._key])[-1], 0))
        rest = atom.inner - self._distance * sign
        if period > _MOST_CELLS or any(pin(own) % period for own in rest.terms.values()):
            raise NoBand(_NOT_BY_DISTANCE)
        start, times, constant = pin(rest.constant), pin(times), pin(index.constant)
        return [times * ((sign * residue + start) % period) + constant >= 0 for residue in range(period)]

    def _ordered_cuts(self) -> list[Size]:
        if self._period > 1:
            self._thresholds = {
                leaf: (self._facts.pin(cut), up) for leaf, (cut, up) in self._thresholds.items()
            }
        distinct = dict.fromkeys(cut for cut, _ in self._thresholds.values())
        return sorted(distinct, key=self._facts.example)  # `_exists` then guards this order

    def _ends(self, interval: int, residue: int) -> tuple[Size | None, Size | None]:
        """The least and the greatest distance of a cell."""
        first = self._cuts[interval - 1] if interval else None
        last = tidy(self._cuts[interval] - 1) if interval < len(self._cuts) else None
        if self._period > 1:
            first = None if first is None else first + (residue - first) % self._period
            last = None if last is None else last - (last - residue) % self._period
        return first, last

    def _exists(self, interval: int, residue: int) -> bool:
        first, last = self._ends(interval, residue)
        if first is None or last is None:
            return True
        if self._period == 1:
            self._facts.not_negative(last - first + 1)  # the order of the cuts
        return self._facts.not_negative(last - first)

    def _where(self, condition: Condition) -> list[Cell]:
        condition = _without_abs(condition)
        return [cell for cell in self._cells if self._holds(condition, cell)]

    def _holds(self, condition: Condition, cell: Cell) -> bool:
        if not isinstance(condition, (NotNegative, Flag)):
            join = all if isinstance(condition, AllOf) else any
            return join(self._holds(part, cell) for part in condition.parts)
        if condition in self._thresholds:
            cut, from_there_on = self._thresholds[condition]
            return (cell.interval > self._cuts.index(cut)) == from_there_on
        if condition in self._residues:
            return self._residues[condition][cell.residue % len(self._residues[condition])]
        is_listed = condition in self._tests
        return cell.outcomes[self._tests.index(condition if is_listed else negation(condition))] == is_listed

    def _on_keys(self, condition: Condition, cell: Cell) -> Condition:
        """What is left of the condition at the cell's distances."""
        if not isinstance(condition, (NotNegative, Flag)):
            join = all_of if isinstance(condition, AllOf) else any_of
            return join(self._on_keys(part, cell) for part in condition.parts)
        if axes_of(condition).isdisjoint(self.queries):
            return condition
        return TRUE if self._holds(condition, cell) else FALSE


_NOT_BY_DISTANCE = "the mask depends on more than the distance from query to key"


def _without_abs(condition: Condition) -> Condition:
    """`abs(i - j) % d` becomes one remainder for each sign."""
    if isinstance(condition, Flag):
        return condition
    if not isinstance(condition, NotNegative):
        return (all_of if isinstance(condition, AllOf) else any_of)(map(_without_abs, condition.parts))
    for atom, times in condition.index.terms.items():
        if isinstance(atom, Remainder) and isinstance(inner := atom.inner.lone_atom(), Extreme):
            rest = condition.index - Index.of(atom) * times
            sides = (Index.of(Remainder(side, atom.divisor)) for side in (inner.first, inner.second))
            takes_first = not_negative((inner.first - inner.second) * (1 if inner.largest else -1))
            return either(takes_first, *(not_negative(rest + side * times) for side in sides))
    return condition

"""Evaluates indices at the example's sizes. That gives guesses, which the prover then settles."""

from __future__ import annotations

import functools
import operator
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fxfuse.ir.conditions import AllOf, AnyOf, Condition, NotNegative
from fxfuse.ir.index import Atom, Axis, Extreme, Index, Quotient, Remainder
from fxfuse.ir.sizes import product
from fxfuse.passes.prove.facts import Facts

_RANDOM_POINTS = 24


def nearest_multiple(facts: Facts, division: Quotient | Remainder) -> Index:
    """The part of the quotient that grows with the axes: `i`, for `(i * (n + 1) + j) // n`."""
    divisor = facts.example(division.divisor)
    return Index(0, {atom: round(facts.example(n) / divisor) for atom, n in division.inner.terms.items()})


def value_range(facts: Facts, index: Index) -> tuple[int, int]:
    """A least and a greatest value, perhaps not reached."""
    least = most = facts.example(index.constant)
    for atom, times in index.terms.items():
        ends = [facts.example(times) * end for end in _atom_range(facts, atom)]
        least, most = least + min(ends), most + max(ends)
    return least, most


def _atom_range(facts: Facts, atom: Atom) -> list[int]:
    if isinstance(atom, Extreme):
        ends = value_range(facts, atom.first), value_range(facts, atom.second)
        return [max(pair) if atom.largest else min(pair) for pair in zip(*ends)]
    if isinstance(atom, Quotient):
        return [end // facts.example(atom.divisor) for end in value_range(facts, atom.inner)]
    return [0, facts.example(atom.size if isinstance(atom, Axis) else atom.divisor) - 1]


def every_point(facts: Facts, axes: Sequence[Axis]) -> dict[Axis, Any]:
    """Arrays of the axes' values, with the last axis running fastest."""
    return point_at(facts, axes, np.arange(facts.example(product(axis.size for axis in axes))))


def point_at(facts: Facts, axes: Sequence[Axis], position: Any) -> dict[Axis, Any]:
    """The axes' values at a flat position, or at an array of them."""
    return dict(zip(axes, np.unravel_index(position, [facts.example(axis.size) for axis in axes])))


def samples(facts: Facts, axes: Sequence[Axis]) -> Iterator[Sample]:
    """Points far from the ends come first."""
    sizes = {axis: facts.example(axis.size) for axis in axes}
    for quarters in (2, 1, 3):
        yield Sample(facts, {axis: size * quarters // 4 for axis, size in sizes.items()})
    dice = random.Random(0)
    for _ in range(_RANDOM_POINTS):
        yield Sample(facts, {axis: dice.randrange(size) for axis, size in sizes.items()})


class Sample:
    """A point of the axes, or NumPy arrays of points. An axis that is not given is at its middle."""

    def __init__(self, facts: Facts, given: Mapping[Axis, Any]) -> None:
        self.facts, self.given = facts, given

    def value(self, index: Index) -> Any:
        terms = (self.facts.example(times) * self._atom(atom) for atom, times in index.terms.items())
        return self.facts.example(index.constant) + sum(terms)

    def _atom(self, atom: Atom) -> Any:
        if isinstance(atom, Axis):
            return self.given.get(atom, self.facts.example(atom.size) // 2)
        if isinstance(atom, Extreme):
            first, second = self.value(atom.first), self.value(atom.second)
            return second + (first - second) * ((first > second) == atom.largest)
        return divmod(self.value(atom.inner), self.facts.example(atom.divisor))[isinstance(atom, Remainder)]

    def holds(self, condition: Condition) -> Any:
        if isinstance(condition, NotNegative):
            return self.value(condition.index) >= 0
        assert isinstance(condition, (AllOf, AnyOf))
        every = isinstance(condition, AllOf)
        return functools.reduce(
            operator.and_ if every else operator.or_, map(self.holds, condition.parts), every
        )

    def straightened(self, index: Index) -> Index:
        """The affine index that this one is around the point, with its clamps taken off."""
        total = Index(index.constant)
        for atom, times in index.terms.items():
            total += self._straight_atom(atom) * times
        return total

    def _straight_atom(self, atom: Atom) -> Index:
        if isinstance(atom, Axis):
            return Index.of(atom)
        if isinstance(atom, Extreme):
            sides = [side for side in (atom.first, atom.second) if side.axes] or [atom.first, atom.second]
            return self.straightened((max if atom.largest else min)(sides, key=self.value))
        inner = self.straightened(atom.inner)
        whole = nearest_multiple(self.facts, Quotient(inner, atom.divisor))
        whole += self.value(inner - whole * atom.divisor) // self.facts.example(atom.divisor)
        return inner - whole * atom.divisor if isinstance(atom, Remainder) else whole

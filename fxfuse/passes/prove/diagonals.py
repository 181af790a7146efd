"""Finds a band of diagonals outside which a condition never holds."""

from __future__ import annotations

from typing import Any

import numpy as np

from fxfuse.ir.conditions import Condition, NotNegative, in_range, is_zero, leaves_of, negation
from fxfuse.ir.index import Axis, Index, axes_in, flat_position
from fxfuse.ir.sizes import product
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.prove.prover import never
from fxfuse.passes.prove.sample import Sample, point_at

_NEAR = 4096  # keys; to try them all would take time in the length


def flat(axes: tuple[Axis, ...]) -> Index:
    return flat_position(map(Index.of, axes), (axis.size for axis in axes))


def diagonals_of(facts: Facts, support: Condition, rows: tuple[Axis, ...], loop: Index) -> range | None:
    """The values of `loop - row` at which the support may hold, if it leaves out both far corners."""
    distance, keys, seen = loop - flat(rows), axes_in([loop]), []
    count, length = (facts.example(product(axis.size for axis in axes)) for axes in (rows, keys))
    for row in (0, count // 2, count - 1):
        at_row = point_at(facts, rows, row)
        near = _landmarks(facts, support, at_row, keys, [0, row, row + length - count, length - 1])
        sample = Sample(facts, {**point_at(facts, keys, near), **at_row})
        distances = sample.value(distance)
        seen.append(distances[np.broadcast_to(sample.holds(support), distances.shape)])
    found = np.unique(np.concatenate(seen))
    if not len(found) or found[0] == 1 - count or found[-1] == length - 1:
        return None
    if len(found) == 1:  # a band needs an axis of columns
        if found[0] == 0:  # the contraction rule makes a plain product of it
            return None
        found = np.append(found, found[0] + 1)
    band = range(int(found[0]), int(found[-1]) + 1, int(np.gcd.reduce(np.diff(found))))
    outside = negation(in_range(distance - band.start, band.stop - band.start))
    between = negation(is_zero((distance - band.start).divmod(band.step)[1]))
    if never(facts, outside, support) and never(facts, between, support):
        return band
    facts.gave_up |= len(near) < length
    return None


def _landmarks(
    facts: Facts, support: Condition, at_row: dict[Axis, Any], keys: tuple[Axis, ...], places: list[int]
) -> Any:
    """The keys near these places, and near those at which a comparison in the support turns."""
    start = Sample(facts, {**dict.fromkeys(keys, 0), **at_row})
    for leaf in leaves_of(support):
        if isinstance(leaf, NotNegative) and (slope := facts.example(leaf.index.terms.get(keys[-1], 0))):
            places = [*places, -start.value(leaf.index) // slope]
    length = facts.example(product(axis.size for axis in keys))
    pages = {place // _NEAR + step for place in places for step in (-1, 0, 1)}
    spans = (np.arange(page * _NEAR, min((page + 1) * _NEAR, length)) for page in sorted(pages) if page >= 0)
    return np.concatenate(list(spans))

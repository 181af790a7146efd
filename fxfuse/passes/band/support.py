"""Finds the band outside which a matrix is zero."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch

from fxfuse.ir.conditions import (
    FALSE,
    TRUE,
    AllOf,
    AnyOf,
    Condition,
    Flag,
    NotNegative,
    all_of,
    any_of,
    in_range,
    is_zero,
    negation,
)
from fxfuse.ir.index import Axis, Index, axes_in, flat_position
from fxfuse.ir.terms import Choice, Element, Pointwise, Term
from fxfuse.passes.band.calls import as_step, call_of, folded
from fxfuse.passes.band.prover import never
from fxfuse.passes.band.sample import Sample, every_point
from fxfuse.passes.lift.facts import Facts
from fxfuse.passes.lift.integers import condition_of, constant_of, deciding, opened
from fxfuse.passes.lift.reader import Reader

_DEPTH = 8


def support_of(reader: Reader, term: Term, depth: int = _DEPTH) -> Condition:
    """Where this fails, the term is zero. It has flags for what only the data can tell."""
    if isinstance(term, Element) and term.dtype == torch.bool:
        return condition_of(reader, term)
    term = opened(reader, term)
    if not depth or (isinstance(term, Pointwise) and (number := constant_of(reader, term)) is not None):
        return TRUE if not depth or number else FALSE
    if isinstance(term, Choice):
        decides = deciding(reader, term)
        sides = (decides, term.then), (negation(decides), term.otherwise)
        return any_of(all_of([taken, support_of(reader, side, depth - 1)]) for taken, side in sides)
    if isinstance(term, Pointwise) and term.name in ("mul", "div", "cast"):
        factors = term.operands if term.name == "mul" else term.operands[:1]
        return all_of(support_of(reader, factor, depth - 1) for factor in factors)
    step = (call := call_of(reader, term)) and call.dtype.is_floating_point and as_step(call)
    return support_of(reader, step[1], depth - 1) if step and folded(0, (step[0],)) == 0 else TRUE


def without_flags(condition: Condition) -> Condition:
    """A condition that follows from this one."""
    if isinstance(condition, (AllOf, AnyOf)):
        return (all_of if isinstance(condition, AllOf) else any_of)(map(without_flags, condition.parts))
    return TRUE if isinstance(condition, Flag) else condition


def axes_of(condition: Condition) -> set[Axis]:
    if isinstance(condition, (AllOf, AnyOf)):
        return set().union(*map(axes_of, condition.parts))
    return set(condition.index.axes) if isinstance(condition, NotNegative) else set()


def flat(axes: tuple[Axis, ...]) -> Index:
    return flat_position(map(Index.of, axes), (axis.size for axis in axes))


def diagonals_of(facts: Facts, support: Condition, rows: tuple[Axis, ...], loop: Index) -> range | None:
    """The values of `loop - row` at which the support may hold, if it leaves out both far corners."""
    points, distance = every_point(facts, axes_in([loop])), loop - flat(rows)
    every_row = every_point(facts, rows)
    count, seen = len(every_row[rows[0]]), []
    for row in (0, count // 2, count - 1):
        sample = Sample(facts, {**points, **{axis: values[row] for axis, values in every_row.items()}})
        distances = sample.value(distance)
        seen.append(distances[np.broadcast_to(sample.holds(support), distances.shape)])
    found = np.unique(np.concatenate(seen))
    if len(found) < 2 or found[0] == 1 - count or found[-1] == len(distances) - 1:
        return None
    band = range(int(found[0]), int(found[-1]) + 1, int(np.gcd.reduce(np.diff(found))))
    outside = negation(in_range(distance - band.start, band.stop - band.start))
    between = negation(is_zero((distance - band.start).divmod(band.step)[1]))
    return band if never(facts, outside, support) and never(facts, between, support) else None


def has_flag_over(condition: Condition, *groups: Iterable[Axis]) -> bool:
    """Whether a boolean tensor that varies along each group of axes has a say."""
    if isinstance(condition, (AllOf, AnyOf)):
        return any(has_flag_over(part, *groups) for part in condition.parts)
    element = condition.element if isinstance(condition, Flag) else None
    return isinstance(element, Element) and all(set(group) & set(element.axes) for group in groups)

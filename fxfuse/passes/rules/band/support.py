"""Finds the band outside which a matrix is zero."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable
from typing import Any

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
    leaves_of,
    negation,
)
from fxfuse.ir.index import Axis, Index, axes_in, flat_position
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Choice, Element, Pointwise, Term
from fxfuse.passes.algebra.branches import mask_of
from fxfuse.passes.algebra.steps import as_step, call_of, folded, revives_nan
from fxfuse.passes.lift.integers import condition_of, constant_of, deciding, manageable, opened
from fxfuse.passes.lift.memo import remembered
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.prove.prover import never
from fxfuse.passes.prove.sample import Sample, point_at

_DEPTH = 12
_MOST_CASES = 16
_NEAR = 4096  # keys; to try them all would take time in the length


@remembered
def support_of(reader: Reader, term: Term, depth: int = _DEPTH) -> Condition:
    """Where this fails, the term is zero. It has flags for what only the data can tell."""
    return manageable(reader, _support(reader, term, depth)) or TRUE


def _support(reader: Reader, term: Term, depth: int) -> Condition:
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
    if isinstance(term, Pointwise) and term.name in ("add", "sub"):
        if (cases := _cases(reader, term, depth)) is not None:
            return any_of(when for when, value in cases if value != 0)
        return any_of(support_of(reader, operand, depth - 1) for operand in term.operands)
    step = (call := call_of(reader, term)) and call.dtype.is_floating_point and as_step(call)
    keeps_zeros = step and folded(0, (step[0],)) == 0 and not revives_nan((step[0],))
    return support_of(reader, step[1], depth - 1) if step and keeps_zeros else TRUE


@remembered
def _cases(reader: Reader, term: Term, depth: int = _DEPTH) -> list[tuple[Condition, Any]] | None:
    """The numbers or elements that the term may be. Masks are also made by subtracting triangles."""
    if isinstance(term, Element) and (mask := mask_of(reader, term)) is not None:
        return [(mask, 1), (negation(mask), 0)]
    term = opened(reader, term)
    if (number := constant_of(reader, term)) is not None:
        return [(TRUE, number)]
    operands: tuple[Term, ...] = (term.then, term.otherwise) if isinstance(term, Choice) else ()
    operands = term.operands if isinstance(term, Pointwise) and term.name in ("add", "sub") else operands
    if not (operands and depth):
        return None
    first, second = (_cases(reader, x, depth - 1) or [(TRUE, _identity(reader, x))] for x in operands)
    if isinstance(term, Choice):
        sides = (decides := deciding(reader, term), first), (negation(decides), second)
        cases = [(all_of([taken, when]), value) for taken, side in sides for when, value in side]
    else:
        pairs, subtracts = (
            itertools.product(first, second),
            isinstance(term, Pointwise) and term.name == "sub",
        )
        cases = [(all_of([mine, other]), _sum(a, b, subtracts)) for (mine, a), (other, b) in pairs]
    return cases if len(cases) <= _MOST_CASES else None


def _identity(reader: Reader, term: Term) -> Hashable:
    """Equal for two readings of one element."""
    if not isinstance(term, Element) or term.value.storage.is_exposed(term.time):
        return object()
    return term.value, term.index, term.value.storage.last_write(term.time)


def _sum(first: Any, second: Any, subtracts: bool) -> Any:
    """Only zeros and ones are added, which is exact in every dtype."""
    if first in (0, 1) and second in (0, 1):
        return first - second if subtracts else first + second
    return 0 if subtracts and first == second else object()


def axes_of(condition: Condition) -> set[Axis]:
    if isinstance(condition, (AllOf, AnyOf)):
        return set().union(*map(axes_of, condition.parts))
    return set(condition.index.axes) if isinstance(condition, NotNegative) else set()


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
    if len(found) < 2 or found[0] == 1 - count or found[-1] == length - 1:
        return None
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


def has_flag_over(condition: Condition, *groups: Iterable[Axis]) -> bool:
    """Whether a boolean tensor that varies along each group of axes has a say."""
    if isinstance(condition, (AllOf, AnyOf)):
        return any(has_flag_over(part, *groups) for part in condition.parts)
    element = condition.element if isinstance(condition, Flag) else None
    return isinstance(element, Element) and all(set(group) & set(element.axes) for group in groups)

"""Guesses which tensor a factor reads, and where, from a few points."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxfuse.ir.conditions import Conditions, is_zero, negation
from fxfuse.ir.index import Axis, Index
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Value
from fxfuse.passes.algebra.steps import Steps
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.prove.prover import never
from fxfuse.passes.prove.sample import Sample, samples
from fxfuse.passes.rules.band.reading import Reading
from fxfuse.passes.site import Site

_MOST_GUESSES = 3


class Read(NamedTuple):
    conditions: Conditions
    element: Element


class Origin(NamedTuple):
    """One tensor behind a factor. In each case the factor is the steps applied to a read, or a constant."""

    steps: Steps
    reads: list[Read]
    constants: list[tuple[Conditions, float]]


class Operand(NamedTuple):
    element: Element
    steps: Steps


def origins_of(site: Site, reading: Reading, side: int) -> Iterator[Origin]:
    """Each tensor on a factor's way back that all its cases pass, such as a padded `y` and `y` itself.

    Those with the fewest steps come first, and among them the earliest, which saves most copies.
    """
    paths = reading.products[len(reading.products) // 2].factors[side]
    stops = [(stop, depth) for path in paths[:8] for depth, stop in enumerate(path.trail)]
    stops.sort(key=lambda pair: (pair[0].steps, -pair[1]))
    for value in dict.fromkeys(stop.element.value for stop, _ in stops):
        if value.dtype.is_floating_point and (origin := _origin_in(site, reading, side, value)):
            yield origin


def _origin_in(site: Site, reading: Reading, side: int, value: Value) -> Origin | None:
    reads, constants, steps = [], [], []
    for product in reading.products:
        met: set[int] = set()
        for path in product.factors[side]:
            stop = next((stop for stop in path.trail if stop.element.value is value), None)
            if stop and id(stop) not in met:  # paths that part only later share it
                met.add(id(stop))
                reads.append(Read(product.conditions + path.until(stop).conditions, stop.element))
                steps.append(path.until(stop).steps)
            elif not stop and (number := path.constant(site.reader)) is not None:
                constants.append((product.conditions + path.conditions, number))
            elif not stop and not never(site.facts, *path.conditions, *reversed(product.conditions)):
                return None
    times = [read.element.time for read in reads]
    is_one = steps.count(steps[0]) == len(steps) and site.flow.is_unchanged(value, min(times), max(times))
    return Origin(steps[0], reads, constants) if is_one else None


def guesses(facts: Facts, reads: Sequence[Read], axes: Sequence[Axis]) -> Iterator[Element]:
    """What is read around a few sample points, with clamps and wraps taken off, such as `y[i + w - 3]`."""
    found: list[Element] = []
    for sample in samples(facts, axes):
        if (element := _read_at(sample, reads)) is None:
            continue
        index = [sample.straightened(entry) for entry in element.index]
        for axis in (axis for axis in axes if axis not in element.axes and len(reads) > 1):
            offset = Index.of(axis) - sample.given[axis]  # the axis only chooses among the reads
            index = [entry + offset * slope for entry, slope in zip(index, _slopes(sample, reads, axis))]
        if (guess := replace(element, index=tuple(index))) not in found:
            found.append(guess)
            yield guess
        if len(found) == _MOST_GUESSES or (len(reads) == 1 and guess == element):
            return


def _read_at(sample: Sample, reads: Sequence[Read]) -> Element | None:
    return next((read.element for read in reads if all(map(sample.holds, reversed(read.conditions)))), None)


def _slopes(sample: Sample, reads: Sequence[Read], axis: Axis) -> Iterator[int]:
    here = _read_at(sample, reads)
    for step in (1, -1):
        place = sample.given[axis] + step
        beside = Sample(sample.facts, {**sample.given, axis: place})
        there = _read_at(beside, reads) if 0 <= place < sample.facts.example(axis.size) else None
        if here and there:
            return (step * (beside.value(b) - sample.value(a)) for a, b in zip(here.index, there.index))
    return itertools.repeat(0)


def is_always(facts: Facts, conditions: Conditions, entry: Index, *wanted: Index) -> bool:
    """Whether the entry is one of the wanted ones wherever the conditions hold."""
    if entry in wanted:
        return True
    return never(facts, *(negation(is_zero(entry - each)) for each in wanted), *reversed(conditions))


def row_operand(
    site: Site, reading: Reading, side: int, axes: Sequence[Axis], any_order: bool
) -> Operand | None:
    """The factor as one plain element for all cases. With `any_order`, an axis may run backwards."""
    for origin in origins_of(site, reading, side):
        if not all(never(site.facts, *reversed(conditions)) for conditions, _ in origin.constants):
            continue
        for guess in guesses(site.facts, origin.reads, axes):
            is_view = guess.is_plain or (any_order and all(len(entry.axes) < 2 for entry in guess.index))
            in_bounds = is_view and all(map(site.facts.within, guess.index, guess.value.shape))
            if in_bounds and all(
                is_always(site.facts, read.conditions, entry, wanted)
                for read in origin.reads
                for entry, wanted in zip(read.element.index, guess.index)
            ):
                return Operand(guess, origin.steps)
    return None

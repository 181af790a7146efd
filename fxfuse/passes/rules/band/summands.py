"""Reads a chain of additions, as a loop over offsets makes, as one sum over a new axis."""

from __future__ import annotations

from dataclasses import replace
from typing import TypeGuard

import torch

from fxfuse.ir.conditions import Conditions, all_of, is_zero, negation
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Choice, Element, Number, Pointwise, Reduce, Term, is_literal_zero
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.sums import Summand, summands_of
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.tables import combined
from fxfuse.passes.lift.integers import constant_of
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.rules.band.match import Code, Matcher
from fxfuse.passes.rules.band.reading import Reading


def summed_apply(matcher: Matcher, root: Element) -> Code | None:
    reader = matcher.site.reader
    summands = _summands(reader, root)
    start = summands.pop(0)[1] if summands and _is_a_start(reader, *summands[0]) else None
    reading = _read(reader, root, summands) if len(summands) > 1 else None
    code = matcher.match(reading, root, is_apply=True) if reading else None
    if not (code and start):
        return code

    def build(emit: Emitter) -> Labeled:
        return combined(torch.add, [emit.view(start), code.build(emit)])

    return replace(code, build=build, values=(*code.values, start.value))


def _is_a_start(reader: Reader, conditions: Conditions, summand: Element) -> bool:
    """Whether it is a tensor that the loop adds to, such as a residual."""
    is_product = Reading(reader).add_summand(Reduce((), summand, summand.dtype), ())
    return not conditions and summand.is_plain and not is_product


def _read(reader: Reader, root: Element, summands: list[tuple[Conditions, Element]]) -> Reading | None:
    reading = Reading(reader, loops=(Index.over(len(summands)),))
    for place, (conditions, summand) in enumerate(summands):
        here = is_zero(reading.loops[0] - place)
        if conditions:
            reading.constants.append(((here, negation(all_of(conditions))), 0))
        if not reading.add_summand(Reduce((), summand, root.dtype), (here, *conditions)):
            return None
    return reading


def _summands(reader: Reader, root: Element) -> list[tuple[Conditions, Element]]:
    """Without zeros. Empty if one sum is met twice, since such sums can double at each step."""
    met: set[Op | None] = set()
    is_met_twice = False

    def sum_behind(term: Term) -> Summand | None:
        nonlocal is_met_twice
        if isinstance(term, Choice) and not isinstance(term.condition, Element):
            return Summand(term.then, conditions=(term.condition,))
        earliest = reader.follow(term) if isinstance(term, Element) else None
        if earliest is None or earliest.dtype != root.dtype or is_met_twice:
            return None
        if (addition := _as_addition(reader, reader.define(earliest))) is None:
            return None
        op = producer(earliest.value, earliest.time)
        is_met_twice = op in met
        met.add(op)
        return Summand(addition)

    found = [(x.conditions, x.term) for x in summands_of(root, sum_behind) if isinstance(x.term, Element)]
    return [] if is_met_twice else [pair for pair in found if not _is_zeros(reader, pair[1])]


def _as_addition(reader: Reader, term: Term | None) -> Pointwise | None:
    """`out[a:b] += x` is `out` plus a term that is zero outside the slice."""
    if not isinstance(term, Choice):
        return term if _adds_tensors(term) else None
    inside, written, before = term.condition, term.then, term.otherwise
    added = reader.define(reader.follow(written)) if isinstance(written, Element) else written
    if isinstance(inside, Element) or not isinstance(before, Element) or not _adds_tensors(added):
        return None
    for old, new in (added.operands, added.operands[::-1]):
        if isinstance(old, Element) and isinstance(new, Element) and _is_same(reader, old, before):
            return replace(added, operands=(before, Choice(inside, new, Number(0))))
    return None


def _adds_tensors(term: Term | None) -> TypeGuard[Pointwise]:
    """Or a tensor to 0, as Python's `sum` does first."""
    return (
        isinstance(term, Pointwise)
        and term.name == "add"
        and all(isinstance(x, Element) or is_literal_zero(x) for x in term.operands)
    )


def _is_zeros(reader: Reader, element: Element) -> bool:
    term = reader.define(reader.follow(element))
    return isinstance(term, Pointwise) and term.name == "cast" and constant_of(reader, term) == 0


def _is_same(reader: Reader, element: Element, base: Element) -> bool:
    while element.value.is_view and isinstance(earlier := reader.define(element), Element):
        element = earlier
    is_alike = replace(element, time=base.time) == base
    return is_alike and producer(base.value, element.time) is producer(base.value, base.time)

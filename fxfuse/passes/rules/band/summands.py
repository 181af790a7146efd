"""Reads a chain of additions, as a loop over offsets makes, as one sum over a new axis."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxfuse.ir.conditions import all_of, is_zero, negation
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Choice, Element, Number, Pointwise, Reduce, Term
from fxfuse.passes.algebra.branches import Conditions
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.labeled import Labeled
from fxfuse.passes.edit.tables import combined
from fxfuse.passes.lift.integers import constant_of
from fxfuse.passes.lift.reader import Reader, producer
from fxfuse.passes.rules.band.match import Code, Matcher
from fxfuse.passes.rules.band.reading import Reading

Summands = list[tuple[Conditions, Element]]


def summed_apply(matcher: Matcher, root: Element) -> Code | None:
    reader = matcher.site.reader
    summands = _summands(reader, root) or []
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


def _read(reader: Reader, root: Element, summands: Summands) -> Reading | None:
    reading = Reading(reader, loops=(Index.over(len(summands)),))
    for place, (conditions, summand) in enumerate(summands):
        here = is_zero(reading.loops[0] - place)
        if conditions:
            reading.constants.append(((here, negation(all_of(conditions))), 0))
        if not reading.add_summand(Reduce((), summand, root.dtype), (here, *conditions)):
            return None
    return reading


def _summands(reader: Reader, root: Element) -> Summands | None:
    """In the order in which the code adds them."""
    pending: Summands = [((), root)]
    found: Summands = []
    opened = set()
    while pending:
        conditions, element = pending.pop()
        earliest = reader.follow(element)
        term = reader.define(earliest)
        parts = _parts(reader, term)
        if parts and earliest.dtype == root.dtype:
            if (op := producer(earliest.value, earliest.time)) in opened:
                return None  # such sums can double at each step
            opened.add(op)
            pending += [(conditions + own, part) for own, part in reversed(parts)]
        elif not (isinstance(term, Pointwise) and term.name == "cast" and constant_of(reader, term) == 0):
            found.append((conditions, element))
    return found


def _parts(reader: Reader, term: Term | None) -> Summands | None:
    """Of an addition, or of an addition into a slice."""
    if not isinstance(term, Choice):
        return [((), part) for part in _addends(term)]
    inside, written, before = term.condition, term.then, term.otherwise
    if isinstance(inside, Element) or not isinstance(before, Element):
        return None
    parts = _addends(reader.define(reader.follow(written)) if isinstance(written, Element) else written)
    for old, new in (parts, parts[::-1]) if len(parts) == 2 else ():
        if _is_same(reader, old, before):
            return [((), before), ((inside,), new)]
    return None


def _addends(term: Term | None) -> list[Element]:
    if not (isinstance(term, Pointwise) and term.name == "add"):
        return []
    parts = [
        x
        for x in term.operands
        if not (isinstance(x, Number) and type(x.value) in (int, float) and x.value == 0)
    ]
    elements = [part for part in parts if isinstance(part, Element)]
    return elements if len(elements) == len(parts) else []


def _is_same(reader: Reader, element: Element, base: Element) -> bool:
    while element.value.is_view and isinstance(earlier := reader.define(element), Element):
        element = earlier
    is_alike = replace(element, time=base.time) == base
    return is_alike and producer(base.value, element.time) is producer(base.value, base.time)

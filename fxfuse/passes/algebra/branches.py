"""Splits a choice, a `cat` or a gather into cases, in each of which the indices say what is read."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import torch

from fxfuse.ir.conditions import Conditions, all_of, has_flags, in_range, is_zero, negation
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Choice, Element, Gathered, Joined, Pointwise, Position, Term
from fxfuse.passes.lift.integers import deciding, opened, position_of
from fxfuse.passes.lift.memo import remembered
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.prove.prover import never

Branches = list[tuple[Conditions, Term]]
_DEPTH = 8
_MOST_CASES = 4096


def branches_of(reader: Reader, term: Term) -> Branches | None:
    """For a term that picks among others by its indices alone."""
    if isinstance(term, Joined):
        places = [(piece, term.position - piece.start) for piece in term.pieces]
        return [((in_range(place, piece.size),), piece.at(place)) for piece, place in places]
    if isinstance(term, Choice) and not has_flags(decides := deciding(reader, term)):
        return [((decides,), term.then), ((negation(decides),), term.otherwise)]
    return None


def gathered(reader: Reader, term: Gathered, given: Conditions) -> Branches | None:
    """The elements that a gather reads, if its indices are computed and in range: it raises otherwise."""
    entries: list[list[tuple[Conditions, Index]]] = []
    for entry, size in zip(term.index, term.value.shape):
        if isinstance(entry, Index):
            entries.append([((), entry)])
            continue
        cases: list[tuple[Conditions, Index]] = []
        for conditions, position in _positions(reader, entry) or ():
            if never(reader.facts, negation(in_range(position, size)), *conditions, *given):
                cases.append((conditions, position))
            elif term.wraps_negative and reader.facts.within(position + size, 2 * size):
                cases.append((conditions, position.divmod(size)[1]))
            else:
                return None
        entries.append(cases)
    found: Branches = [
        (sum((own for own, _ in case), ()), Element(term.value, tuple(entry for _, entry in case), term.time))
        for case in itertools.islice(itertools.product(*entries), _MOST_CASES + 1)
    ]
    return _capped(reader, found)


def depends_on_data(reader: Reader, term: Gathered) -> list[Element]:
    return [x for x in term.index if isinstance(x, Element) and _positions(reader, x) is None]


@remembered
def _positions(reader: Reader, term: Term, depth: int = _DEPTH) -> list[tuple[Conditions, Index]] | None:
    if (position := position_of(reader, term)) is not None:
        return [((), position)]
    term = opened(reader, term)
    if isinstance(term, Element):
        return _listed(term)
    if not depth:
        return None
    found = []
    if branches := branches_of(reader, term):
        for conditions, branch in branches:
            if (cases := _positions(reader, branch, depth - 1)) is None:
                return None
            found += [(conditions + own, position) for own, position in cases]
            if len(found) > _MOST_CASES:
                break
    elif isinstance(term, Pointwise) and not term.dtype.is_floating_point:
        for case in itertools.product(*(_positions(reader, x, depth - 1) or () for x in term.operands)):
            position = position_of(reader, replace(term, operands=tuple(Position(x) for _, x in case)))
            if position is None:
                return None
            found.append(((all_of(part for own, _ in case for part in own),), position))
            if len(found) > _MOST_CASES:
                break
    return _capped(reader, found)


def _capped(reader: Reader, cases: list[Any]) -> list[Any] | None:
    reader.facts.gave_up |= len(cases) > _MOST_CASES
    return cases if 0 < len(cases) <= _MOST_CASES else None


def _listed(element: Element) -> list[tuple[Conditions, Index]] | None:
    """For `torch.tensor` of a list of integers that the code spells out."""
    value, op = element.value, element.value.op
    is_literal = op and op.node.target is torch.tensor and op.name == "literal" and op.node.args
    if not (op and is_literal) or value.storage.writes or value.storage.is_exposed(element.time):
        return None
    numbers: Any = op.node.args[0]
    is_list = isinstance(numbers, (list, tuple, range)) and all(type(number) is int for number in numbers)
    if not is_list or value.dtype not in (torch.int32, torch.int64):
        return None
    return [((is_zero(element.index[0] - place),), Index(number)) for place, number in enumerate(numbers)]

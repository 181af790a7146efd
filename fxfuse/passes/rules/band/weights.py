"""Computes only the band of a dense matrix: each op that made it runs on the band alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from fxfuse.ir.conditions import TRUE, Condition, has_flags, negation
from fxfuse.ir.terms import Choice, Element, Number, Position, Reduce, Term
from fxfuse.ir.values import Value
from fxfuse.passes.algebra.steps import call_of
from fxfuse.passes.edit.tables import Tables, combined
from fxfuse.passes.lift.assembly import choice
from fxfuse.passes.lift.integers import condition_of
from fxfuse.passes.lift.reader import producer
from fxfuse.passes.prove.prover import never
from fxfuse.passes.rules.band.match import Code, Matcher
from fxfuse.passes.rules.band.reading import Reading
from fxfuse.passes.site import Site

Plan = Callable[[Tables], Any]  # gives a labeled tensor or a number
_DEPTH = 12
_MOST_TERMS = 200
_HARMLESS = 0.5  # a score off the ends at which logarithms and reciprocals keep their gradients finite


class Weights:
    """Where `needed` fails, the key is off the ends and the weight is not used."""

    def __init__(self, site: Site, needed: Condition) -> None:
        self.site, self.reader, self.needed = site, site.reader, needed
        self.values: list[Value] = []
        self.inner: list[Code] = []
        self._terms = 0

    def code(self, element: Element) -> Code:
        plan, device = self._element(element, (self.needed,), _DEPTH), element.value.fake.device
        values = (*self.values, *(value for code in self.inner for value in code.values))
        matches = tuple(match for code in self.inner for match in code.matches)
        return Code(element, lambda emit: plan(Tables(emit, device)), values, matches)

    def _element(self, element: Element, given: tuple[Condition, ...], depth: int) -> Plan:
        known = len(self.values), len(self.inner)
        if element.dtype == torch.bool and not has_flags(condition := condition_of(self.reader, element)):
            return lambda tables: tables.condition(condition)
        unsure = [dim for dim, x in enumerate(element.index) if not x.within(element.value.shape[dim])]
        self._terms += 1
        op = producer(element.value, element.time)
        # Off the ends a position is clamped like any tensor, or it could be a zero that the code divides by.
        opens = not (op and op.name == "arange") if unsure else not element.is_plain
        if opens and depth and self._terms < _MOST_TERMS:
            if plan := self._opened(element, given, depth - 1):
                return plan
            del self.values[known[0] :], self.inner[known[1] :]
        self.values.append(element.value)
        return self._shielded(element.value, lambda tables: tables.element(element, unsure))

    def _shielded(self, value: Value, plan: Plan) -> Plan:
        """No gradient comes back from off the ends, where an overflow would turn its zero into NaN."""
        if self.needed == TRUE or not self.site.may_train(value) or not value.dtype.is_floating_point:
            return plan
        return lambda tables: combined(
            lambda x, needed: torch.where(needed, x, x.detach()),
            [plan(tables), tables.condition(self.needed)],
        )

    def _opened(self, element: Element, given: tuple[Condition, ...], depth: int) -> Plan | None:
        term = self.reader.define(element)
        if isinstance(term, Element):
            return self._element(term, given, depth + 1)
        if isinstance(term, Reduce):
            return self._scores(element)
        return self._term(term, given, depth) if term else self._pointwise(element, given, depth)

    def _term(self, term: Term, given: tuple[Condition, ...], depth: int) -> Plan | None:
        if isinstance(term, Element):
            return self._element(term, given, depth)
        if isinstance(term, Number):
            return lambda tables: tables.emit.number(term)
        if isinstance(term, Position):
            return lambda tables: tables.index(term.index)
        if isinstance(term, Choice):
            return self._choice(term, given, depth)
        return self._pointwise(term, given, depth)

    def _pointwise(self, term: Term, given: tuple[Condition, ...], depth: int) -> Plan | None:
        call = call_of(self.reader, term)
        operands = [self._term(x, given, depth) for x in call.operands if x] if call else []
        plans = [plan for plan in operands if plan]
        if not call or len(plans) < len(operands):
            return None
        if isinstance(call.operands[0], Number):
            first = plans[0]
            dtype = call.dtype if call.dtype != torch.bool or len(plans) == 1 else torch.float64
            plans[0] = lambda tables: tables.number(first(tables), dtype)
        return lambda tables: combined(lambda *xs: call.run(xs), [plan(tables) for plan in plans])

    def _choice(self, term: Choice, given: tuple[Condition, ...], depth: int) -> Plan | None:
        picks = term.condition
        decides = condition_of(self.reader, picks) if isinstance(picks, Element) else picks
        for taken, branch in ((decides, term.then), (negation(decides), term.otherwise)):
            if never(self.site.facts, negation(taken), *given):
                return self._term(branch, given, depth)
        then, otherwise = self._term(term.then, given, depth), self._term(term.otherwise, given, depth)
        if not (then and otherwise):
            return None
        which: Plan = partial(Tables.condition, condition=decides)
        if isinstance(picks, Element):
            which = self._element(picks, given, depth)
        return lambda tables: combined(torch.where, [which(tables), then(tables), otherwise(tables)])

    def _scores(self, element: Element) -> Plan | None:
        code = next((code for code in self.inner if code.element == element), None)
        if code is None:
            reading = Reading(self.reader)
            is_product = reading.add_totals(choice(self.needed, element, Number(_HARMLESS)))
            if not is_product or not (found := Matcher(self.site).match(reading, element, is_apply=False)):
                return None
            self.inner.append(code := replace(found, build=cache(found.build)))
        return self._shielded(element.value, lambda tables: code.build(tables.emit))

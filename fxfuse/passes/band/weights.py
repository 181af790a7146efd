"""Computes only the band of a dense matrix: each op that made it runs on the band alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from fxfuse.ir.conditions import TRUE, Condition, negation
from fxfuse.ir.terms import Choice, Element, Number, Position, Term, Total
from fxfuse.ir.values import Value
from fxfuse.passes.band.calls import call_of
from fxfuse.passes.band.grid import Grid, combined
from fxfuse.passes.band.match import Code, Matcher
from fxfuse.passes.band.positions import has_flags
from fxfuse.passes.band.prover import never
from fxfuse.passes.band.reading import Reading
from fxfuse.passes.lift.assembly import choice
from fxfuse.passes.lift.integers import condition_of
from fxfuse.passes.lift.reader import producer
from fxfuse.passes.site import Site

Plan = Callable[[Grid], Any]  # gives a labeled tensor or a number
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
        return Code(element, lambda emit: plan(Grid(emit, device)), values, matches)

    def _element(self, element: Element, given: tuple[Condition, ...], depth: int) -> Plan:
        known = len(self.values), len(self.inner)
        if element.dtype == torch.bool and not has_flags(condition := condition_of(self.reader, element)):
            return lambda grid: grid.condition(condition)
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
        return self._shielded(element.value, lambda grid: grid.element(element, unsure))

    def _shielded(self, value: Value, plan: Plan) -> Plan:
        """No gradient comes back from off the ends, where an overflow would turn its zero into NaN."""
        if self.needed == TRUE or not self.site.may_train(value) or not value.dtype.is_floating_point:
            return plan
        return lambda grid: combined(
            lambda x, needed: torch.where(needed, x, x.detach()), [plan(grid), grid.condition(self.needed)]
        )

    def _opened(self, element: Element, given: tuple[Condition, ...], depth: int) -> Plan | None:
        term = self.reader.define(element)
        if isinstance(term, Element):
            return self._element(term, given, depth + 1)
        if isinstance(term, Total):
            return self._scores(element)
        return self._term(term, given, depth) if term else self._pointwise(element, given, depth)

    def _term(self, term: Term, given: tuple[Condition, ...], depth: int) -> Plan | None:
        if isinstance(term, Element):
            return self._element(term, given, depth)
        if isinstance(term, Number):
            return lambda grid: grid.emit.number(term)
        if isinstance(term, Position):
            return lambda grid: grid.index(term.index)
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
            plans[0] = lambda grid: grid.number(first(grid), dtype)
        return lambda grid: combined(lambda *xs: call.run(xs), [plan(grid) for plan in plans])

    def _choice(self, term: Choice, given: tuple[Condition, ...], depth: int) -> Plan | None:
        picks = term.condition
        decides = condition_of(self.reader, picks) if isinstance(picks, Element) else picks
        for taken, branch in ((decides, term.then), (negation(decides), term.otherwise)):
            if never(self.site.facts, negation(taken), *given):
                return self._term(branch, given, depth)
        then, otherwise = self._term(term.then, given, depth), self._term(term.otherwise, given, depth)
        if not (then and otherwise):
            return None
        which: Plan = partial(Grid.condition, condition=decides)
        if isinstance(picks, Element):
            which = self._element(picks, given, depth)
        return lambda grid: combined(torch.where, [which(grid), then(grid), otherwise(grid)])

    def _scores(self, element: Element) -> Plan | None:
        code = next((code for code in self.inner if code.element == element), None)
        if code is None:
            reading = Reading(self.reader)
            is_product = reading.add_totals(choice(self.needed, element, Number(_HARMLESS)))
            if not is_product or not (found := Matcher(self.site).match(reading, element, is_apply=False)):
                return None
            self.inner.append(code := replace(found, build=cache(found.build)))
        return self._shielded(element.value, lambda grid: code.build(grid.emit))

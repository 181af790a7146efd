"""Computes only the band of a dense matrix: each op that made it runs on the band alone."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from fxfuse.ir.conditions import TRUE, Condition, Conditions, all_of, has_flags, negation
from fxfuse.ir.terms import Choice, Element, Number, Pointwise, Position, Term, is_sum
from fxfuse.ir.values import Value
from fxfuse.passes.algebra.readers import keepers_of
from fxfuse.passes.edit.emitter import Labeled
from fxfuse.passes.edit.tables import Tables, combined
from fxfuse.passes.lift.assembly import choice
from fxfuse.passes.lift.integers import condition_of
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.pointwise import evaluated
from fxfuse.passes.lift.views import DIAGONALS
from fxfuse.passes.prove.prover import never
from fxfuse.passes.rules.band.match import Code, Matcher
from fxfuse.passes.rules.band.reading import Reading
from fxfuse.passes.site import Site

Recipe = Callable[[Tables], Any]  # gives a labeled tensor or a number
_DEPTH = 12
_MOST_TERMS = 200
_PASS_ZEROS_BACK = ("add", "sub", "neg", "cast")
_HARMLESS = 0.5  # a score off the ends at which logarithms and reciprocals keep their gradients finite


class Weights:
    """Makes code for the band of a matrix. Where `needed` fails, the key is off the ends and is not used."""

    def __init__(self, site: Site, needed: Condition) -> None:
        self.site, self.reader, self.needed = site, site.reader, needed
        self.reads: list[Element] = []
        self.inner: list[Code] = []
        self._terms = 0
        self._tensors: dict[tuple[Tables, Element], Labeled] = {}

    def code(self, element: Element) -> Code:
        recipe, device = self._element(element, (self.needed,), _DEPTH), element.value.fake.device
        if self._still_reads_the_product():  # then its band is picked from the dense matrix too
            self.reads, self.inner = [], []
            recipe = self._element(element, (self.needed,), 0)
        values = (*(x.value for x in self.reads), *(value for code in self.inner for value in code.values))
        matches = tuple(match for code in self.inner for match in code.matches)
        return Code(element, lambda emit: recipe(Tables(emit, device)), values, matches)

    def _still_reads_the_product(self) -> bool:
        """As where a write to one column is no band, and has to be gathered."""
        totals = [op for code in self.inner for match in code.matches for op in match.reading.totals]
        needed = {x.value.storage for x in self.reads} - {self.site.value.storage}
        keepers = keepers_of(self.site, self.reader.passed, needed=needed) if totals else {}
        return any(keepers[op] is self.site.ops[-1] for op in totals)

    def _element(self, element: Element, given: Conditions, depth: int) -> Recipe:
        known = len(self.reads), len(self.inner)
        if element.dtype == torch.bool and not has_flags(condition := condition_of(self.reader, element)):
            return lambda tables: tables.condition(condition)
        self._terms += 1
        op = producer(element.value, element.time)
        # Off the ends a position is clamped like any tensor, or it could be a zero that the code divides by.
        opens = not (op and op.name == "arange") if _unsure(element) else not element.is_plain
        if opens and depth and self._terms < _MOST_TERMS:
            if recipe := self._opened(element, given, depth - 1):
                return recipe
            del self.reads[known[0] :], self.inner[known[1] :]
        is_diagonal = op and op.name in DIAGONALS and self.site.may_train(element.value)
        read = (self.reader.in_storage(element) if is_diagonal else None) or element
        self.reads.append(read)
        return self._shielded(read.value, lambda tables: self._gathered(tables, read))

    def _gathered(self, tables: Tables, read: Element) -> Labeled:
        if (tables, read) not in self._tensors:
            is_shared = self.site.may_train(read.value)
            alike = [x for x in self.reads if x == read or (is_shared and _is_of_same_tensor(x, read))]
            alike = list(dict.fromkeys(alike))
            found = tables.elements(alike, {dim for x in alike for dim in _unsure(x)})
            self._tensors |= {(tables, x): tensor for x, tensor in zip(alike, found)}
        return self._tensors[tables, read]

    def _shielded(self, value: Value, recipe: Recipe) -> Recipe:
        """No gradient comes back from off the ends, where an overflow would turn its zero into NaN."""
        if self.needed == TRUE or not self.site.may_train(value) or not value.dtype.is_floating_point:
            return recipe
        return _with_gradient_where(self.needed, recipe)

    def _opened(self, element: Element, given: Conditions, depth: int) -> Recipe | None:
        term = self.reader.define(element)
        if isinstance(term, Element):
            return self._element(term, given, depth + 1)
        if is_sum(term):
            return self._scores(element)
        return self._term(term, given, depth) if term else None

    def _term(self, term: Term, given: Conditions, depth: int) -> Recipe | None:
        if isinstance(term, Element):
            return self._element(term, given, depth)
        if isinstance(term, Number):
            return lambda tables: tables.emit.number(term)
        if isinstance(term, Position):
            return lambda tables: tables.index(term.index)
        if isinstance(term, Choice):
            return self._choice(term, given, depth)
        return self._pointwise(term, given, depth) if isinstance(term, Pointwise) else None

    def _pointwise(self, term: Pointwise, given: Conditions, depth: int) -> Recipe | None:
        recipes = [recipe for operand in term.operands if (recipe := self._term(operand, given, depth))]
        if len(recipes) < len(term.operands):
            return None
        if given[1:] and term.name not in _PASS_ZEROS_BACK and self.site.may_train(self.site.value):
            # Eager computes a padded or written slice alone. Beside it, `sqrt` may give a NaN gradient.
            taken, operands = all_of(given[1:]), zip(term.operands, recipes)
            recipes = [
                own if isinstance(x, Number) else _with_gradient_where(taken, own) for x, own in operands
            ]
        if isinstance(term.operands[0], Number):
            first = recipes[0]
            dtype = term.dtype if term.dtype != torch.bool or len(recipes) == 1 else torch.float64
            recipes[0] = lambda tables: tables.number(first(tables), dtype)
        return lambda tables: combined(
            lambda *xs: evaluated(term, xs), [recipe(tables) for recipe in recipes]
        )

    def _choice(self, term: Choice, given: Conditions, depth: int) -> Recipe | None:
        picks = term.condition
        decides = condition_of(self.reader, picks) if isinstance(picks, Element) else picks
        for taken, branch in ((decides, term.then), (negation(decides), term.otherwise)):
            if never(self.site.facts, negation(taken), *given):
                return self._term(branch, given, depth)
        sides = [()] * 2 if isinstance(picks, Element) else [(decides,), (negation(decides),)]
        then, otherwise = (
            self._term(x, (*given, *own), depth) for x, own in zip((term.then, term.otherwise), sides)
        )
        if not (then and otherwise):
            return None
        which: Recipe = partial(Tables.condition, condition=decides)
        if isinstance(picks, Element):
            which = self._element(picks, given, depth)
        return lambda tables: combined(torch.where, [which(tables), then(tables), otherwise(tables)])

    def _scores(self, element: Element) -> Recipe | None:
        code = next((code for code in self.inner if code.element == element), None)
        if code is None:
            reading = Reading(self.reader)
            is_product = reading.add_totals(choice(self.needed, element, Number(_HARMLESS)))
            if not is_product or not (found := Matcher(self.site).match(reading, element, is_apply=False)):
                return None
            self.inner.append(code := replace(found, build=cache(found.build)))
        return self._shielded(element.value, lambda tables: code.build(tables.emit))


def _unsure(element: Element) -> list[int]:
    return [dim for dim, x in enumerate(element.index) if not x.within(element.value.shape[dim])]


def _is_of_same_tensor(x: Element, y: Element) -> bool:
    return x.value is y.value and x.value.storage.last_write(x.time) is y.value.storage.last_write(y.time)


def _with_gradient_where(condition: Condition, recipe: Recipe) -> Recipe:
    def select(x: torch.Tensor, holds: torch.Tensor) -> torch.Tensor:
        return torch.where(holds, x, x.detach())

    return lambda tables: combined(select, [recipe(tables), tables.condition(condition)])

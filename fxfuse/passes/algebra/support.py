"""Finds where a tensor may be other than zero, from the masks that were applied to it."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from fxfuse.ir.conditions import FALSE, TRUE, Condition, all_of, any_of, either, negation
from fxfuse.ir.terms import Choice, Element, Pointwise, Term, is_literal_zero
from fxfuse.passes.algebra.steps import as_step, folded, revives_nan
from fxfuse.passes.algebra.sums import is_addition
from fxfuse.passes.lift.integers import constant_of, manageable, opened
from fxfuse.passes.lift.masks import Masks
from fxfuse.passes.lift.memo import remembered
from fxfuse.passes.lift.reader import Reader

_DEPTH = 12


class Support:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._masks, self.memo = reader, Masks(reader.mode, reader.facts), reader.memo

    @remembered
    def of(self, term: Term, depth: int = _DEPTH) -> Condition:
        """Where this fails, the term is zero. It has flags for what only the data can tell."""
        return manageable(self._reader, self._found(term, depth)) or TRUE

    def _found(self, term: Term, depth: int) -> Condition:
        if isinstance(term, Element) and term.dtype == torch.bool:
            return self._masks.condition(term)
        if is_literal_zero(term):  # as Python's `sum` starts with
            return FALSE
        if not depth:
            return TRUE
        term = opened(self._reader, term)
        if isinstance(term, Choice):
            decides = self._masks.condition(term.condition)
            sides = (decides, term.then), (negation(decides), term.otherwise)
            return any_of(all_of([taken, self.of(side, depth - 1)]) for taken, side in sides)
        if not isinstance(term, Pointwise):
            return TRUE
        if (number := constant_of(self._reader, term)) is not None:
            return TRUE if number else FALSE
        if term.name in ("mul", "div", "cast"):
            factors = term.operands if term.name == "mul" else term.operands[:1]
            return all_of(self.of(factor, depth - 1) for factor in factors)
        if is_addition(term):
            return self._of_sum(term, depth)
        step = as_step(term) if term.dtype.is_floating_point else None
        keeps_zeros = step and folded(0, (step,)) == 0 and not revives_nan((step,))
        return self.of(step.operand, depth - 1) if step and keeps_zeros else TRUE

    def _of_sum(self, term: Pointwise, depth: int) -> Condition:
        """A band is also made by subtracting one triangle from another, of ones or of any tensor."""
        if (levels := self._masks.levels(term)) is not None:
            return any_of(when for level, when in levels.items() if level != 0)
        (first, source), (second, other) = (self._unmasked(x, depth) for x in term.operands)
        if term.name == "sub" and source == other:
            return either(first, negation(second), second)
        return any_of(self.of(operand, depth - 1) for operand in term.operands)

    def _unmasked(self, term: Term, depth: int) -> tuple[Condition, Hashable]:
        """Where masks of zeros leave the term, and a key that is equal for two readings of what they mask."""
        choice = opened(self._reader, term)
        if isinstance(choice, Choice) and depth:
            decides = self._masks.condition(choice.condition)
            sides = (
                (decides, choice.then, choice.otherwise),
                (negation(decides), choice.otherwise, choice.then),
            )
            for taken, kept, fill in sides:
                if constant_of(self._reader, fill) == 0:
                    inner, source = self._unmasked(kept, depth - 1)
                    return all_of([taken, inner]), source
        if not isinstance(term, Element) or term.value.storage.is_exposed(term.time):
            return TRUE, object()
        return TRUE, (term.value, term.index, term.value.storage.last_write(term.time))

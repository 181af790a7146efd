"""Proves that no point of some axes meets a condition, by splitting cases and eliminating variables.

It may miss a proof, but never gives a wrong one. Its time does not depend on the sizes of the axes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from fxfuse.ir.conditions import (
    FALSE,
    AllOf,
    AnyOf,
    Condition,
    NotNegative,
    all_of,
    any_of,
    in_range,
    negation,
    not_negative,
)
from fxfuse.ir.index import Axis, Index, Quotient, Remainder
from fxfuse.ir.sizes import Size
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.prove.sample import nearest_multiple, value_range

_MOST_STEPS = 2000
_MOST_ROWS = 200
_MOST_QUOTIENTS = 6

Multiples = frozenset[tuple[Any, int]]  # of axes, quotients and products of symbolic sizes
Rows = dict[Multiples, int]  # each says that the multiples plus the constant are not negative


def never(facts: Facts, *conditions: Condition) -> bool:
    """The example's sizes are assumed only as far as the proof needs them. Put the rarest condition first."""
    if FALSE in conditions:
        return True
    search = _Search(facts, uses_example=False)
    if search.refutes(conditions, (), {}):
        return True
    if not search.met_symbols:
        return False
    search = _Search(facts, uses_example=True)
    return search.refutes(conditions, (), {}) and not any(map(facts.not_negative, search.negative_sizes))


class _Search:
    def __init__(self, facts: Facts, uses_example: bool) -> None:
        self.facts, self.uses_example = facts, uses_example
        self.steps, self.met_symbols = 0, False
        self.negative_sizes: set[Size] = set()

    def refutes(self, conditions: Iterable[Condition], later: Sequence[AnyOf], known: Rows) -> bool:
        self.steps += 1
        rows, pending, choices = dict(known), list(conditions), []
        for condition in pending:
            if isinstance(condition, AllOf):
                pending += condition.parts
            elif isinstance(condition, AnyOf):
                choices.append(condition)
            elif isinstance(condition, NotNegative):
                pending += self._take(condition.index, rows)
        if FALSE in choices or (rows != known and self._is_empty(rows)):
            return True
        choices += later
        if not choices or self.steps > _MOST_STEPS:
            self.facts.gave_up |= bool(choices)
            return False
        return all(self.refutes([part], choices[1:], rows) for part in choices[0].parts)

    def _take(self, index: Index, rows: Rows) -> list[Condition]:
        """Adds `index >= 0` to the rows, or gives conditions that follow from it."""
        for atom, times in index.terms.items():
            if isinstance(atom, (Quotient, Remainder)):
                rest = index - Index.of(atom) * times
                if (cases := self._by_quotient(atom, times, rest)) is not None:
                    return [cases]
        multiples: dict[Any, int] = {}
        if self._collect(index, 1, multiples, rows):
            _add(rows, multiples)
        return []

    def _by_quotient(self, atom: Quotient | Remainder, times: Size, rest: Index) -> Condition | None:
        """One case for each value of the quotient, if it has few."""
        divisor, whole = atom.divisor, nearest_multiple(self.facts, atom)
        inner = atom.inner - whole * divisor
        least, most = (end // self.facts.example(divisor) for end in value_range(self.facts, inner))
        if most - least >= _MOST_QUOTIENTS:
            return None
        cases = [negation(in_range(inner - least * divisor, (most - least + 1) * divisor))]
        for quotient in range(least, most + 1):
            remainder = inner - quotient * divisor
            value = remainder if isinstance(atom, Remainder) else whole + quotient
            cases.append(all_of([in_range(remainder, divisor), not_negative(rest + value * times)]))
        return any_of(cases)

    def _collect(self, index: Index, scale: int, multiples: dict[Any, int], rows: Rows) -> bool:
        """Adds `scale * index` to the multiples, with the bounds of its variables. False if not linear."""
        self.met_symbols |= not isinstance(index.constant, int)
        for variable, times in _monomials(index.constant):
            multiples[variable] = multiples.get(variable, 0) + scale * times
        for atom, times in index.terms.items():
            if not isinstance(times, int):
                return False
            variable, times = atom, scale * times
            if isinstance(atom, Axis):
                self.met_symbols |= not isinstance(atom.size, int)
                _add(rows, {atom: 1})
                _add(rows, {**dict(_monomials(atom.size - 1)), atom: -1})
            elif isinstance(atom, (Quotient, Remainder)) and isinstance(atom.divisor, int):
                variable = Quotient(atom.inner, atom.divisor)
                remainder = {variable: -atom.divisor}
                if not self._collect(atom.inner, 1, remainder, rows):
                    return False
                _add(rows, remainder)
                _add(rows, _combined({None: atom.divisor - 1}.items(), 1, remainder.items(), -1))
                if isinstance(atom, Remainder):
                    multiples.update(_combined(multiples.items(), 1, remainder.items(), times))
                    continue
            else:
                return False
            multiples[variable] = multiples.get(variable, 0) + times
        return True

    def _is_empty(self, rows: Rows) -> bool:
        """Fourier-Motzkin elimination, with each row rounded as whole numbers allow."""
        while rows.get(frozenset(), 0) >= 0:
            variables = {variable for row in rows for variable, _ in row}
            points = [variable for variable in variables if isinstance(variable, (Axis, Quotient))]
            if self.uses_example and not points:
                return self._fails_in_example(rows)
            if not variables or len(rows) > _MOST_ROWS:
                return False
            rows = _without(rows, min(points or variables, key=functools.partial(_effort, rows)))
        return True

    def _fails_in_example(self, rows: Rows) -> bool:
        sizes = [sum(symbol * times for symbol, times in row) + constant for row, constant in rows.items()]
        worst = min(sizes, key=self.facts.example, default=0)
        if self.facts.example(worst) >= 0:
            return False
        self.negative_sizes.add(worst)
        return True


@functools.lru_cache(maxsize=4096)
def _monomials(size: Size) -> tuple[tuple[Any, int], ...]:
    """The constant goes under None."""
    if isinstance(size, int):
        return ((None, size),)
    terms = size.as_coefficients_dict().items()
    if not all(times.is_Integer and term.is_integer for term, times in terms):
        return ((size, 1),)
    return tuple((None if term == 1 else term, int(times)) for term, times in terms)


def _add(rows: Rows, multiples: dict[Any, int]) -> None:
    variables = [(variable, times) for variable, times in multiples.items() if times and variable is not None]
    common = math.gcd(*(times for _, times in variables)) or 1
    row = frozenset((variable, times // common) for variable, times in variables)
    constant = multiples.get(None, 0) // common
    rows[row] = min(constant, rows.get(row, constant))


def _combined(
    first: Iterable[tuple[Any, int]], first_times: int, second: Iterable[tuple[Any, int]], second_times: int
) -> dict[Any, int]:
    multiples = {variable: times * first_times for variable, times in first}
    for variable, times in second:
        multiples[variable] = multiples.get(variable, 0) + times * second_times
    return multiples


def _effort(rows: Rows, variable: Any) -> tuple[int, int, int]:
    """Eliminating a variable whose multiples are all 1 or -1 loses nothing."""
    multiples = [abs(times) for row in rows for other, times in row if other == variable]
    return max(multiples), len(multiples), getattr(variable, "serial", 0)


def _without(rows: Rows, variable: Any) -> Rows:
    kept: Rows = {}
    below: list[tuple[int, Any]] = []
    above: list[tuple[int, Any]] = []
    for row, constant in rows.items():
        times = next((times for other, times in row if other == variable), 0)
        if times:
            (below if times > 0 else above).append((abs(times), [*row, (None, constant)]))
        else:
            kept[row] = constant
    for lower_times, lower in below:
        for upper_times, upper in above:
            _add(kept, _combined(lower, upper_times, upper, lower_times))
    return kept

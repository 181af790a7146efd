"""What a match assumes of symbolic sizes. It becomes a guard only if the rewrite is applied."""

from __future__ import annotations

from typing import Any

import sympy

from fxfuse.internals.symbols import Symbols, expression_of
from fxfuse.ir.index import Index
from fxfuse.ir.sizes import Size, never_negative, tidy


class DependsOnData(Exception):
    """A size is known only at run time, so the example cannot settle a question about it."""


class Facts:
    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.assumed: list[sympy.Basic] = []
        self.pins_a_size = False
        self.gave_up = False  # a search reached its cap, so the match may have missed a proof

    def adopt(self, other: Facts) -> None:
        self.assumed += other.assumed
        self.pins_a_size |= other.pins_a_size

    def example(self, size: Any) -> Any:
        """For costs and for choices among sound rewrites. It assumes nothing."""
        value = self._symbols.example(size)
        if value is None:
            raise DependsOnData
        return value

    def not_negative(self, size: Size) -> bool:
        """The answer in the example, which is assumed from now on."""
        size = tidy(size)
        if never_negative(size) or never_negative(-size - 1):
            return never_negative(size)
        holds = self.example(size) >= 0
        self.assumed.append(sympy.Ge(size, 0) if holds else sympy.Lt(size, 0))
        return holds

    def equal(self, first: Size, second: Size) -> bool:
        """The answer in the example, which is assumed from now on."""
        difference = tidy(first - second)
        holds = self.example(difference) == 0
        if not isinstance(difference, int):
            self.assumed.append(sympy.Eq(first, second) if holds else sympy.Ne(first, second))
        return holds

    def is_zero(self, number: Any) -> bool:
        """For a scalar argument of any kind. The answer in the example is assumed from now on."""
        expression = expression_of(number)
        if not isinstance(expression, sympy.Basic):
            return bool(expression == 0)
        if expression.is_zero is not None:
            return bool(expression.is_zero)
        holds = self.example(expression) == 0
        self.assumed.append(sympy.Eq(expression, 0) if holds else sympy.Ne(expression, 0))
        return holds

    def within(self, index: Index, size: Size) -> bool:
        ends = index.bounds()
        return ends is not None and self.not_negative(ends[0]) and self.not_negative(size - 1 - ends[1])

    def pin(self, size: Size) -> int:
        """The size in the example. The rewrite then holds for that size alone."""
        value = self.example(tidy(size))
        self.pins_a_size |= not isinstance(tidy(size), int)
        self.equal(size, value)
        return value

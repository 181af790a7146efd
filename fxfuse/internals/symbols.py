"""Moves between torch's symbolic scalars, sympy expressions and graph nodes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch.fx import Proxy
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxfuse.ir.sizes import Size, tidy

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def expression_of(scalar: Any) -> Any:
    return scalar.node.expr if isinstance(scalar, SYMBOLIC) else scalar


def size_of(scalar: int | torch.SymInt) -> Size:
    return tidy(expression_of(scalar))


class _Scriptable(PythonReferenceAnalysis):
    @staticmethod
    def pow_by_natural(base: Any, power: Any) -> Any:
        """In TorchScript, a power of an int is a float."""
        return functools.reduce(operator.mul, [base] * power) if isinstance(power, int) else base**power

    @staticmethod
    def int_truediv(first: Any, second: Any) -> Any:
        """The inherited one builds a sympy expression."""
        return first / second


def proxy_for(expression: sympy.Basic, symbols: Mapping[sympy.Symbol, Proxy]) -> Any:
    """Adds the nodes that compute an expression from the nodes of its symbols."""
    return sympy_interp(_Scriptable, dict(symbols), expression)


class Symbols:
    """The symbolic sizes of one graph, and the values that they had in the example."""

    def __init__(self, environment: ShapeEnv | None) -> None:
        self._environment: Any = environment

    def example(self, expression: Any) -> Any:
        """The value in the example, or None where it depends on data."""
        if not isinstance(expression, sympy.Basic):
            return expression
        values = "backed_var_to_val" if hasattr(self._environment, "backed_var_to_val") else "var_to_val"
        result = expression.xreplace(getattr(self._environment, values))
        if result.free_symbols:
            return None
        return int(result) if result.is_integer else float(result) if result.is_number else bool(result)

    def scalar(self, size: Size) -> Any:
        """The int or SymInt to pass to torch."""
        size = tidy(size)
        return (
            size
            if isinstance(size, int)
            else self._environment.create_symintnode(size, hint=self.example(size))
        )

    def passed(self, number: Any) -> Any:
        """A number of Python's or a symbolic one of torch's, as new code passes it on."""
        return number

    def guard(self, fact: sympy.Basic) -> None:
        """Makes the compiled code valid only while a fact of the example holds."""
        if fact is not sympy.true and not self._environment.evaluate_expr(fact):
            raise AssertionError(f"{fact} does not hold for the example")

    def spell_out_products(self) -> None:
        """Torch unflattens `n` to `(a, n // a)` even when told `(a, b)`. This makes it know `n` as `a * b`.

        The guards imply that already, so the graph serves the same inputs as before.
        """
        for guard in list(self._environment.guards if self._environment else ()):
            fact = guard.expr
            for part, other in (fact.args, fact.args[::-1]) if isinstance(fact, sympy.Eq) else ():
                if not isinstance(part, FloorDiv) or Mod(*part.args) not in self._environment.divisible:
                    continue
                whole, factors = map(self._environment.replace, (part.base, part.divisor * other))
                if whole.is_Symbol and not factors.has(whole) and self.example(whole - factors) == 0:
                    self.guard(sympy.Eq(whole, factors))

    def new_size(self, example: int, name: str) -> Any:
        symbol = self._environment.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self._environment.create_symintnode(symbol, hint=example)

    def new_number(self, example: float, name: str) -> Any:
        """A symbol of any sign, for an int or a float."""
        environment = self._environment
        symbol = environment.create_unspecified_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        create = (
            environment.create_symintnode if isinstance(example, int) else environment.create_symfloatnode
        )
        return create(symbol, hint=example)

    def guards(self) -> Iterator[sympy.Basic]:
        for guard in self._environment.guards:
            yield self._environment.replace(guard.expr)


class ExampleSymbols(Symbols):
    """For new code that runs at the example's sizes alone."""

    def __init__(self, symbols: Symbols) -> None:
        super().__init__(symbols._environment)

    def scalar(self, size: Size) -> Any:
        return self.example(size)

    def passed(self, number: Any) -> Any:
        return self.example(expression_of(number))


class GrownSizes:
    """Gives the value of a size where every symbol is larger than in the example by one factor."""

    def __init__(self, growth: float) -> None:
        self._growth, self._values = growth, dict[sympy.Symbol, int]()
        self._symbols = Symbols(None)

    def __call__(self, size: int | torch.SymInt) -> int:
        if isinstance(size, int):
            return size
        self._symbols, expression = Symbols(size.node.shape_env), size.node.expr
        for symbol in expression.free_symbols - self._values.keys():
            self._values[symbol] = int((self._symbols.example(symbol) or 0) * self._growth)
        return int(expression.xreplace(self._values))

    def guard(self) -> None:
        """That none of the symbols met so far grows any further."""
        for symbol, most in self._values.items():
            if self._symbols.example(symbol) is not None:
                self._symbols.guard(sympy.Le(symbol, most))

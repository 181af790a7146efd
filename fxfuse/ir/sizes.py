"""Sizes that may be symbolic, and what can be proved of them for every value of their symbols."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # an int, or an expanded sympy expression in positive symbols
_PROBE = sympy.Integer(1_000_003)


def tidy(size: Size) -> Size:
    """The one form in which equal sizes compare equal."""
    if isinstance(size, int):
        return size
    return int(size) if size.is_Integer else _expanded(size)


@functools.lru_cache(maxsize=4096)
def _expanded(size: sympy.Expr) -> Size:
    expanded = sympy.expand(size, deep=False) if size.is_Mul else sympy.expand(size)
    return int(expanded) if expanded.is_Integer else expanded


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None unless the division is always exact."""
    if isinstance(size, int):
        if isinstance(divisor, int):
            return None if size % divisor else size // divisor
        return None if size else 0
    return _symbolic_quotient(size, divisor)


@functools.lru_cache(maxsize=4096)
def _symbolic_quotient(size: sympy.Expr, divisor: Size) -> Size | None:
    ratio = size / divisor
    if not isinstance(divisor, int) and divisor.is_Add:
        ratio = sympy.factor(size) / sympy.factor(divisor)
    return tidy(ratio) if sympy.denom(sympy.together(ratio)) == 1 else None


def never_negative(size: Size) -> bool:
    size = tidy(size)
    return size >= 0 if isinstance(size, int) else _symbolic_never_negative(size)


@functools.lru_cache(maxsize=4096)
def _symbolic_never_negative(size: sympy.Expr) -> bool:
    shifted = {s: sympy.Dummy(integer=True, nonnegative=True) + 1 for s in size.free_symbols if s.is_positive}
    return bool(size.is_nonnegative or sympy.expand(size.xreplace(shifted)).is_nonnegative)


@functools.lru_cache(maxsize=4096)
def probed(size: Size) -> int:
    """The size with one large prime for every symbol. Sizes that are always equal give the same."""
    return size if isinstance(size, int) else int(size.xreplace(dict.fromkeys(size.free_symbols, _PROBE)))

"""Flattens nested sums and differences into a list of terms."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeGuard

from fxfuse.ir.conditions import Conditions
from fxfuse.ir.terms import Pointwise, Term
from fxfuse.passes.algebra.product import Product, product_of


class Summand(NamedTuple):
    """`scale * term` where the conditions hold, and zero elsewhere. The scale lists the ops on the way."""

    term: Term
    scale: Product = Product()
    conditions: Conditions = ()

    def product(self) -> Product | None:
        """None unless the term only multiplies, divides and sums."""
        found = product_of(self.term)
        return found and self.scale.times(found)


def is_addition(term: Term | None) -> TypeGuard[Pointwise]:
    return isinstance(term, Pointwise) and term.name in ("add", "sub")


def summands_of(
    term: Term,
    opened: Callable[[Term], Summand | None] = lambda _: None,
    until: Callable[[list[Summand]], bool] | None = None,
) -> list[Summand]:
    """In the order in which the code adds them.

    `opened` says what lies behind a term, such as the sum that made an element, or gives None to keep it.
    Nothing more is opened once `until` holds of the summands so far.
    """
    pending, found = [Summand(term)], list[Summand]()
    while pending:
        term, scale, conditions = pending[-1]
        if is_addition(term):
            signed = scale.times(Product(scale=-1)) if term.name == "sub" else scale
            pending[-1:] = [Summand(x, own, conditions) for x, own in zip(term.operands, (scale, signed))]
        elif not (until and until(pending + found)) and (inner := opened(term)):
            pending[-1] = Summand(inner.term, scale.times(inner.scale), conditions + inner.conditions)
        else:
            found.append(pending.pop())
    return found[::-1]

"""What a lifter is given, and the table of lifters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.index import Index
from fxfuse.ir.sizes import Size
from fxfuse.ir.terms import Element, Number, Pointwise, Term
from fxfuse.ir.values import Op, Value
from fxfuse.passes.prove.facts import Facts


@dataclass(frozen=True)
class Request:
    """Asks what `op` puts at `index` of `result`. Its arguments are read as they are at `time`."""

    op: Op
    result: Value
    index: tuple[Index, ...]
    time: int
    facts: Facts

    @property
    def source(self) -> Value:
        return self.op.first

    @property
    def dtype(self) -> torch.dtype:
        return self.result.dtype

    def at(self, value: Value, index: Iterable[Index]) -> Element:
        return Element(value, tuple(index), self.time)

    def moved(self, dim: int, entry: Index) -> Element:
        """The first argument, at this index but for one entry."""
        return self.at(self.source, replaced(self.index, dim, entry))

    def broadcast(self, value: Value, index: Sequence[Index] | None = None) -> Element:
        return broadcast(value, self.index if index is None else index, self.time)

    def operand(self, argument: Any) -> Term:
        return self.broadcast(argument) if isinstance(argument, Value) else Number(argument)

    def pointwise(self, name: str, *operands: Term) -> Pointwise:
        return Pointwise(name, operands, self.dtype)

    def cast(self, term: Term) -> Term:
        """The term in the result's dtype."""
        return (
            term if isinstance(term, Element) and term.dtype == self.dtype else self.pointwise("cast", term)
        )

    def dim(self, name: str = "dim", rank: int | None = None) -> int:
        return self.facts.pin(size_of(self.op[name])) % max(self.source.ndim if rank is None else rank, 1)

    def size(self, name: str) -> Size:
        return size_of(self.op[name])


Lifter = Callable[[Request], Term | None]
LIFTERS: dict[str, Lifter] = {}


def lifts(*names: str, table: dict[str, Lifter] = LIFTERS) -> Callable[[Lifter], Lifter]:
    """Registers the lifter for the ATen ops of these names, in place or not."""

    def register(lifter: Lifter) -> Lifter:
        table.update(dict.fromkeys(names, lifter))
        return lifter

    return register


def replaced(entries: Sequence[Any], dim: int, *new: Any) -> tuple[Any, ...]:
    return (*entries[:dim], *new, *entries[dim + 1 :])


def broadcast(value: Value, index: Sequence[Index], time: int) -> Element:
    """The element of an operand that a pointwise op reads for this index of its result."""
    entries = zip(index[len(index) - value.ndim :], value.shape)
    return Element(value, tuple(Index() if size == 1 else entry for entry, size in entries), time)

"""Collects the reads, steps and results of a `Program`, and the inputs and sizes that go with it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor

from fxfuse.internals.symbols import SYMBOLIC, expression_of
from fxfuse.ir.cuts import Window
from fxfuse.ir.program import (
    Attention,
    Count,
    Device,
    Part,
    Place,
    Program,
    Read,
    Ref,
    Result,
    Schedule,
    Step,
    mapped,
)
from fxfuse.ir.sizes import Size, quotient, tidy
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.prove.facts import Facts

Input = Callable[[Emitter], Tensor]


class Writer:
    def __init__(self, lengths: Sequence[Size], facts: Facts, device: torch.device) -> None:
        self.sizes, self.facts, self.device, self._axes = list(lengths), facts, device, len(lengths)
        self.inputs: dict[Hashable, Input] = {}
        self.results: list[Result] = []
        self.asked: list[int] = []  # every number that `result` has given
        self._reads: list[Read] = []
        self._steps: dict[str, tuple[Ref, Step]] = {}  # by their text, since 1 is not 1.0 here

    def count(self, size: Size) -> Count:
        if isinstance(size := tidy(size), int):
            return Count(size)
        times, rest = sympy.factor(size).as_coeff_Mul()
        powers = rest.as_powers_dict().items()
        if not (
            times.is_Integer
            and all(power.is_Integer and power > 0 for _, power in map(sympy.sympify, powers))
        ):
            times, powers = 1, [(size, 1)]
        return Count(
            int(times), tuple(sorted(self._symbol(base) for base, power in powers for _ in range(power)))
        )

    def place(self, shape: Sequence[Size], window: Window) -> Place:
        dims = []
        for dim, size in enumerate(shape):
            parts, rest = [], size
            for cut in sorted(
                (x for x in window if x.dim == dim), key=lambda x: -self.facts.example(x.inner)
            ):
                if (outer := quotient(rest, tidy(cut.inner * cut.size))) != 1:
                    parts.append(Part(self.count(outer)))
                parts.append(Part(self.count(cut.size), cut.axis, self.count(cut.offset)))
                rest = cut.inner
            dims.append((*parts, Part(self.count(rest))) if rest != 1 or not parts else tuple(parts))
        return tuple(dims)

    def block_shape(self, shape: Sequence[Size], window: Window) -> list[Count]:
        def length(part: Part) -> Count:
            return part.size if part.axis is None else Count(1, (part.axis,))

        return [multiplied(*map(length, dim)) for dim in self.place(shape, window)]

    def read(self, key: Hashable, given: Input, shape: Sequence[Size], window: Window) -> Ref:
        """Reads with one key are of one input."""
        self.inputs.setdefault(key, given)
        read = Read(list(self.inputs).index(key), self.place(shape, window))
        if read not in self._reads:
            self._reads.append(read)
        return Ref(-1 - self._reads.index(read))

    def positions(self, shape: Sequence[Size], window: Window, dim: int) -> Ref:
        """Where a block's entries lie along a dim of the whole tensor."""
        size, cuts = shape[dim], frozenset(cut._replace(dim=0) for cut in window if cut.dim == dim)
        return self.read(
            ("arange", size), lambda emit: torch.arange(emit.size(size), device=self.device), [size], cuts
        )

    def step(
        self, function: str, autocast: torch.dtype | None = None, grad: bool = True, /, **args: Any
    ) -> Ref:
        step = Step(function, mapped(self._argument, args), autocast, grad)
        ref, _ = self._steps.setdefault(repr(step), (Ref(len(self._steps)), step))
        return ref

    def result(
        self,
        combiner: str,
        value: Ref,
        place: Place,
        *dtypes: torch.dtype,
        order: Sequence[int] = (),
        **args: Any,
    ) -> int:
        """Gives its number. The two results of one `max` are the parts of one."""
        result = Result(
            combiner,
            value,
            place,
            dtypes,
            tuple(order or range(len(place))),
            mapped(self._argument, args),
            False,
        )
        if result not in self.results or combiner == "sum":
            self.results.append(result)
        self.asked.append(len(self.results) - 1 - self.results[::-1].index(result))
        return self.asked[-1]

    def number(self, given: Any) -> Any:
        """A symbolic float as the example has it. The stream then holds for that value alone."""
        expression = expression_of(given)
        if not isinstance(expression, sympy.Basic):
            return given
        for symbol in expression.free_symbols:
            if symbol.is_integer:
                self.facts.pin(symbol)
            else:
                self.facts.assumed.append(sympy.Eq(symbol, self.facts.example(symbol)))
        return self.facts.example(expression)

    def program(self, schedule: Schedule, attention: Attention | None = None) -> Program:
        """Until now, reads had negative numbers."""

        def numbered(x: Any) -> Any:
            if not isinstance(x, Ref):
                return x
            return replace(x, number=-1 - x.number if x.number < 0 else x.number + len(self._reads))

        steps = (replace(x, args=mapped(numbered, x.args)) for _, x in self._steps.values())
        results = (replace(x, value=numbered(x.value), args=mapped(numbered, x.args)) for x in self.results)
        attention = attention and replace(
            attention, logits=numbered(attention.logits), sink=numbered(attention.sink)
        )
        return Program(tuple(self._reads), tuple(steps), tuple(results), schedule, attention)

    def _symbol(self, size: Size) -> int:
        if size not in self.sizes[self._axes :]:
            self.sizes.append(size)
        return self.sizes.index(size, self._axes)

    def _argument(self, given: Any) -> Any:
        if isinstance(given, torch.SymInt):
            return self.count(expression_of(given))
        if isinstance(given, SYMBOLIC):
            return self.number(given)
        return Device() if isinstance(given, torch.device) else given


def multiplied(*counts: Count) -> Count:
    times, symbols = 1, list[int]()
    for count in counts:
        times, symbols = times * count.times, [*symbols, *count.symbols]
    return Count(times, tuple(sorted(symbols)))

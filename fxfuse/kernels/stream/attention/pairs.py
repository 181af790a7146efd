"""Tells the steps that give a number for each pair of a query and a key from those that give far fewer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from fxfuse.ir.program import Program, Ref, Step, axes_of, refs_in
from fxfuse.kernels.stream.reference import Block


class Layout:
    """Which axes each value of an attention's program has."""

    def __init__(self, program: Program) -> None:
        assert program.attention is not None
        self.program, self.attention = program, program.attention
        self._axes = [axes_of(read.place) for read in program.reads]
        for step in program.steps:
            axes = set[int]().union(*map(self.axes_of, refs_in(step.args)))
            if step.function == "skew":
                axes |= {self.attention.queries, self.attention.keys}
            self._axes.append(axes)

    def axes_of(self, ref: Ref) -> set[int]:
        return self._axes[ref.number]

    def is_small(self, ref: Ref) -> bool:
        axes, queries = self.axes_of(ref), self.attention.queries
        return queries not in axes or max(axes) == queries

    def step_of(self, ref: Ref) -> Step | None:
        """None for a read."""
        number = ref.number - len(self.program.reads)
        return self.program.steps[number] if number >= 0 else None

    def skew_of(self, ref: Ref) -> Step | None:
        step = self.step_of(ref)
        return step if step and step.function == "skew" else None

    def is_product(self, ref: Ref) -> bool:
        step = self.step_of(ref)
        return bool(step and step.function == "scores" and not self.is_small(ref))

    def products(self) -> list[Step]:
        numbered = enumerate(self.program.steps, len(self.program.reads))
        return [step for number, step in numbered if self.is_product(Ref(number))]

    def tables(self) -> set[Ref]:
        """Those that the logits of each pair look something up in."""
        steps = (step for _, step in self.behind(self.attention.logits) if step)
        return {step.args["table"] for step in steps if step.function == "look_up"}

    def behind(self, ref: Ref) -> Iterator[tuple[Ref, Step | None]]:
        """Its operands, and then itself. Reads, products, skews and small values come with no step."""
        needed = {ref.number}
        for number in reversed(range(ref.number + 1)):
            if number in needed and (step := self._opened(Ref(number))):
                needed.update(x.number for x in refs_in(step.args))
        return ((Ref(number), self._opened(Ref(number))) for number in sorted(needed))

    def _opened(self, ref: Ref) -> Step | None:
        return None if self.is_small(ref) or self.is_product(ref) or self.skew_of(ref) else self.step_of(ref)


class Pairs(Layout, Block):
    """Makes a value for the whole of the inputs when it is first needed."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], sizes: Sequence[Any]) -> None:
        Layout.__init__(self, program)
        Block.__init__(
            self, program, sizes, [inputs[x.input] for x in program.reads], inputs[0].device, runs=False
        )
        self.inputs = inputs
        self.queries, self.keys = sizes[self.attention.queries : self.attention.keys + 1]

    def folded(self, ref: Ref, leaf: Callable[[Ref], Any], apply: Callable[[Step, Any], Any]) -> Any:
        """`apply` gets a step's arguments, with what this gives for each of its operands."""
        found: dict[int, Any] = {}
        for own, step in self.behind(ref):
            found[own.number] = (
                apply(step, self.given(step.args, lambda x: found[x.number])) if step else leaf(own)
            )
        return found[ref.number]

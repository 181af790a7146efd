"""Proves that a tensor takes a few known values, each where some condition holds."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from fxfuse.ir.conditions import (
    FALSE,
    TRUE,
    AllOf,
    Condition,
    Flag,
    NotNegative,
    all_of,
    any_of,
    leaf_count,
    negation,
)
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Index
from fxfuse.ir.terms import AlongAxis, Choice, Element, Number, Pointwise, Term
from fxfuse.ir.values import Mode, Op, Value
from fxfuse.passes.lift.integers import condition_of, opened, position_of
from fxfuse.passes.lift.memo import remembered
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.reader import Reader, whole
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.prove.constants import evaluated_levels
from fxfuse.passes.prove.facts import Facts

Key = TypeVar("Key")
Levels = dict[Any, Condition]

_DEPTH = 12
_MOST_LEAVES = 128  # conditions multiply, and those of Swin's nine regions would take minutes
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x, "neg": operator.neg, "abs": abs, "add": operator.add, "sub": operator.sub,
    "mul": operator.mul, "maximum": max, "minimum": min, "logical_xor": lambda x, y: bool(x) != bool(y),
    "xor": operator.xor, "log": lambda x: math.log(x) if x > 0 else math.nan if x else -math.inf,
}  # fmt: skip
COMPARISONS = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}


def rounded(number: Any, dtype: torch.dtype) -> Any:
    return torch.tensor(number, dtype=torch.float64).to(dtype).item()


def merged(cases: Iterable[tuple[Key, Condition]]) -> dict[Key, Condition]:
    found: dict[Key, Condition] = {}
    for level, condition in cases:
        if condition != FALSE:
            found[level] = any_of([found.get(level, FALSE), condition])
            if leaf_count(found[level]) > _MOST_LEAVES:
                raise Decline("the mask is pieced together from too many regions to prove anything of it")
    return found if len(found) != 1 else dict.fromkeys(found, TRUE)


def chosen(
    decides: Condition, then: dict[Key, Condition], otherwise: dict[Key, Condition]
) -> dict[Key, Condition]:
    sides = (decides, then), (negation(decides), otherwise)
    return merged((level, all_of([side, own])) for side, cases in sides for level, own in cases.items())


def _is_pieced(element: Element) -> bool:
    write = producer(element.value, element.time)
    return bool(write and write.written and write.result.is_view)


class _MaskReader(Reader):
    """Stops at a band that was written piece by piece, as each write would add conditions."""

    def may_look_through(self, op: Op, element: Element) -> bool:
        return super().may_look_through(op, element) and not (
            _is_pieced(element) and evaluated_levels(element)
        )


class Masks:
    """Reads a mask of any dtype, however it was made."""

    def __init__(self, mode: Mode, facts: Facts) -> None:
        # What is made of literals and booleans has no gradient to lose at a grad-mode switch.
        self._reader = _MaskReader(mode._replace(grad=False), facts)
        self.memo = self._reader.memo

    @remembered
    def levels(self, term: Term, depth: int = _DEPTH) -> Levels | None:
        """Each value that the term may take, and when it does."""
        if not depth or (isinstance(term, Element) and term.value.fake.requires_grad):
            return None
        if isinstance(term, Element) and term.dtype == torch.bool:
            return chosen(self.condition(term, depth), {True: TRUE}, {False: TRUE})
        return self._levels_behind(term, depth)

    def condition(self, decides: Condition | Element, depth: int = _DEPTH) -> Condition:
        """When an element is not zero. Each flag in it is as early a tensor as there is."""
        if isinstance(decides, Element):
            decides = condition_of(self._reader, decides)
        if isinstance(decides, NotNegative):
            return decides
        if not isinstance(decides, Flag):
            join = all_of if isinstance(decides, AllOf) else any_of
            return join(self.condition(part, depth) for part in decides.parts)
        levels = self._levels_behind(decides.element, depth)
        earliest = decides.element if levels else self._earliest(decides.element)
        if (levels := levels or evaluated_levels(earliest)) is None:
            return Flag(earliest, decides.wanted)
        return any_of(when for level, when in levels.items() if bool(level) == decides.wanted)

    @remembered
    def _levels_behind(self, term: Term, depth: int = _DEPTH) -> Levels | None:
        return self._computed(opened(self._reader, term), depth - 1) if depth else None

    def _earliest(self, element: Element) -> Element:
        while isinstance(earlier := self._reader.define(element), Element) and earlier.is_plain:
            element = earlier
        return element

    def _computed(self, term: Term, depth: int) -> Levels | None:
        if isinstance(term, Number):
            return {term.value: TRUE} if isinstance(term.value, (int, float)) else None
        if isinstance(term, Element):
            return evaluated_levels(term) if _is_pieced(term) else self._differences(term)
        if isinstance(term, AlongAxis):
            # `cumsum(diff(positions) != 1)` numbers packed sequences, and is zero if there is only one.
            is_zero = term.name == "cumsum" and self.levels(term.operands[0], depth) == {0: TRUE}
            return {0: TRUE} if is_zero else None
        if isinstance(term, Choice):
            then = self.levels(term.then, depth)
            otherwise = then and self.levels(term.otherwise, depth)
            return (
                chosen(self.condition(term.condition, depth), then, otherwise) if then and otherwise else None
            )
        if not isinstance(term, Pointwise) or term.name not in (*_ARITHMETIC, *COMPARISONS):
            return None
        operands = []
        for operand in term.operands:
            if (levels := self.levels(operand, depth)) is None:
                return None
            operands.append(levels.items())
        cases = [
            (_value(term, [level for level, _ in case]), all_of(when for _, when in case))
            for case in itertools.product(*operands)
        ]
        return None if any(level is None for level, _ in cases) else merged(cases)

    def _differences(self, element: Element) -> Levels | None:
        """For `diff` of evenly spaced positions."""
        op = producer(element.value, element.time)
        if op is None or op.name != "diff" or not self._reader.may_look_through(op, element):
            return None
        return None if (step := self._even_step(op)) is None else {step: TRUE}

    def _even_step(self, diff: Op) -> int | None:
        source, before = diff.first, diff["prepend"]
        if (
            diff["n"] != 1
            or diff["append"] is not None
            or diff.result.dtype not in (torch.int64, torch.int32)
        ):
            return None
        dim, index = diff["dim"] % source.ndim, whole(source, diff.time).index

        def at(value: Value, entry: Index) -> Index | None:
            return position_of(self._reader, Element(value, replaced(index, dim, entry), diff.time))

        place = Index.over(source.shape[dim] - 1)
        pairs = [(at(source, place + 1), at(source, place))]
        if before is not None:
            pairs.append((at(source, Index()), at(before, Index()) if before.shape[dim] == 1 else None))
        steps = {None if late is None or early is None else late - early for late, early in pairs}
        step = steps.pop()
        return (
            None
            if steps or step is None or step.terms or not isinstance(step.constant, int)
            else step.constant
        )


def _value(term: Pointwise, operands: list[Any]) -> Any:
    """None where Python's arithmetic may not be torch's."""
    if term.name in COMPARISONS:
        compare = COMPARISONS[term.name]
        dtypes = [x.dtype for x in term.operands if isinstance(x, Element) and x.dtype != torch.bool]
        agrees = (compare(*(rounded(x, dtype) for x in operands)) == compare(*operands) for dtype in dtypes)
        return compare(*operands) if all(agrees) else None
    if term.dtype.is_complex or any(x != x for x in operands):
        return None
    exact = _ARITHMETIC[term.name](*operands)
    return rounded(exact, term.dtype) if term.dtype.is_floating_point or abs(exact) < 128 else None

"""Follows an element back through moves, pads, joins, writes and ops with scalars, on every branch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from fxfuse.ir.conditions import FALSE, Conditions, has_flags, negation
from fxfuse.ir.terms import Element, Gathered, Number, Pointwise, Term
from fxfuse.passes.algebra.branches import Branches, branches_of, gathered
from fxfuse.passes.algebra.steps import Steps, as_step, folded, revives_nan
from fxfuse.passes.lift.integers import condition_of, constant_of
from fxfuse.passes.lift.origins import is_boolean, producer
from fxfuse.passes.lift.reader import Reader

_MOST_STEPS = 6
_VISITS_PER_OP = 32  # branches that meet again would otherwise multiply without end


class Stop(NamedTuple):
    """An element on the way, and how many conditions and steps lie between it and the start."""

    element: Element
    conditions: int
    steps: int


@dataclass(frozen=True)
class Path:
    """One branch of the way back: where the conditions hold, the start is the steps applied to `end`.

    `F.pad(x, (1, 0)).exp()[i]` has two: `exp(x[i - 1])` where `i >= 1`, and `exp(0)` elsewhere.
    """

    end: Term
    conditions: Conditions = ()
    steps: Steps = ()
    trail: tuple[Stop, ...] = ()

    def until(self, stop: Stop) -> Path:
        return Path(
            stop.element, self.conditions[: stop.conditions], self.steps[len(self.steps) - stop.steps :]
        )

    def constant(self, reader: Reader) -> float | None:
        number = constant_of(reader, self.end) if isinstance(self.end, (Pointwise, Number)) else None
        return None if number is None else folded(number, self.steps)


def paths_of(reader: Reader, term: Term) -> list[Path]:
    """Exactly one of them is taken at each point. Some may never be."""
    pending, found, visits = [Path(term)], [], 0
    seen: set[object] = {None}
    while pending:
        path, visits = pending.pop(), visits + 1
        if isinstance(path.end, Element):
            seen.add(producer(path.end.value, path.end.time))
            path = replace(path, trail=(*path.trail, Stop(path.end, len(path.conditions), len(path.steps))))
        may_go_on = visits < _VISITS_PER_OP * len(seen)
        reader.facts.gave_up |= not may_go_on
        if may_go_on and (onward := _onward(reader, path)) is not None:
            pending += reversed(onward)
            seen.update(range(2, len(onward)))  # a list of offsets is one op with many branches
        else:
            found.append(path)
    return found


def _onward(reader: Reader, path: Path) -> list[Path] | None:
    term = path.end
    if isinstance(term, Element) and (earlier := reader.define(term)) is not None:
        return [replace(path, end=earlier)]
    if isinstance(term, Gathered):
        branches = gathered(reader, term, path.conditions)
    else:
        branches = branches_of(reader, term) or (None if revives_nan(path.steps) else _masked(reader, term))
    if branches:
        taken = (branch for branch in branches if FALSE not in branch[0])
        return [replace(path, end=end, conditions=path.conditions + conditions) for conditions, end in taken]
    step = as_step(term) if len(path.steps) < _MOST_STEPS else None
    if step is None or not step.dtype.is_floating_point:
        return None
    return [replace(path, end=step.operand, steps=(step, *path.steps))]


def _masked(reader: Reader, term: Term) -> Branches | None:
    """A product with a mask that the indices give."""
    if not (isinstance(term, Pointwise) and term.name == "mul" and len(term.operands) == 2):
        return None
    for mask, other in (term.operands, term.operands[::-1]):
        if not (isinstance(mask, Element) and isinstance(other, Element)):
            continue
        if is_boolean(mask.value, mask.time) and not has_flags(kept := condition_of(reader, mask)):
            then = other if other.dtype == term.dtype else Pointwise("cast", (other,), term.dtype)
            return [((kept,), then), ((negation(kept),), Number(0))]
    return None

"""Predicates on indices, with negations pushed to the leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fxfuse.ir.index import Axis, Extreme, Formula, Index
from fxfuse.ir.sizes import Size

if TYPE_CHECKING:
    from fxfuse.ir.terms import Element


@dataclass(frozen=True)
class NotNegative(Formula):
    index: Index


@dataclass(frozen=True)
class Flag(Formula):
    """An element of a boolean tensor, known only at run time, equals `wanted`."""

    element: Element
    wanted: bool = True


@dataclass(frozen=True)
class AllOf(Formula):
    parts: tuple[Condition, ...]


@dataclass(frozen=True)
class AnyOf(Formula):
    parts: tuple[Condition, ...]


Condition = NotNegative | Flag | AllOf | AnyOf
Conditions = tuple[Condition, ...]  # all of them hold
Leaf = NotNegative | Flag
TRUE, FALSE = AllOf(()), AnyOf(())
_MOST_EXTREMES = 4  # each one doubles the cases


def not_negative(index: Index) -> Condition:
    if index.never_negative():
        return TRUE
    if (-index - 1).never_negative():
        return FALSE
    extremes = [
        (x, times) for x, times in index.terms.items() if isinstance(x, Extreme) and isinstance(times, int)
    ]
    if not 0 < len(extremes) <= _MOST_EXTREMES:
        return NotNegative(index)
    atom, times = extremes[0]
    rest = index - Index.of(atom) * times
    sides = [not_negative(rest + side * times) for side in (atom.first, atom.second)]
    return any_of(sides) if atom.largest == (times > 0) else all_of(sides)


def is_zero(index: Index) -> Condition:
    return all_of([not_negative(index), not_negative(-index)])


def in_range(index: Index, size: Size) -> Condition:
    return all_of([not_negative(index), not_negative(-index + size - 1)])


def is_among(index: Index, values: range) -> Condition:
    """The values may run backwards."""
    least, most = sorted((values[0], values[-1]))
    beyond = index - least
    return all_of([in_range(beyond, most - least + 1), is_zero(beyond.divmod(abs(values.step))[1])])


def all_of(parts: Iterable[Condition]) -> Condition:
    return _join(AllOf, FALSE, parts)


def any_of(parts: Iterable[Condition]) -> Condition:
    return _join(AnyOf, TRUE, parts)


def _join(kind: type[AllOf] | type[AnyOf], decisive: Condition, parts: Iterable[Condition]) -> Condition:
    flat = tuple(
        dict.fromkeys(p for part in parts for p in (part.parts if isinstance(part, kind) else [part]))
    )
    if decisive in flat:
        return decisive
    return flat[0] if len(flat) == 1 else kind(flat)


def negation(condition: Condition) -> Condition:
    if isinstance(condition, NotNegative):
        return NotNegative(-condition.index - 1)
    if isinstance(condition, Flag):
        return Flag(condition.element, not condition.wanted)
    return (any_of if isinstance(condition, AllOf) else all_of)(map(negation, condition.parts))


def either(decides: Condition, then: Condition, otherwise: Condition) -> Condition:
    if TRUE in (then, otherwise):
        return any_of([decides, otherwise] if then == TRUE else [negation(decides), then])
    return any_of([all_of([decides, then]), all_of([negation(decides), otherwise])])


def leaves_of(condition: Condition) -> Iterator[Leaf]:
    if isinstance(condition, (NotNegative, Flag)):
        yield condition
    else:
        for part in condition.parts:
            yield from leaves_of(part)


def leaf_count(condition: Condition) -> int:
    return sum(1 for _ in leaves_of(condition))


def substitute(condition: Condition, values: Mapping[Axis, Index]) -> Condition:
    if isinstance(condition, NotNegative):
        return not_negative(condition.index.substitute(values))
    if isinstance(condition, Flag):
        return Flag(condition.element.substitute(values), condition.wanted)
    join = all_of if isinstance(condition, AllOf) else any_of
    return join(substitute(part, values) for part in condition.parts)


def has_flags(condition: Condition) -> bool:
    return any(isinstance(leaf, Flag) for leaf in leaves_of(condition))


def without_flags(condition: Condition) -> Condition:
    """A condition that follows from this one."""
    if isinstance(condition, (AllOf, AnyOf)):
        return (all_of if isinstance(condition, AllOf) else any_of)(map(without_flags, condition.parts))
    return TRUE if isinstance(condition, Flag) else condition


def axes_of(condition: Condition) -> set[Axis]:
    parts = (leaf.element if isinstance(leaf, Flag) else leaf.index for leaf in leaves_of(condition))
    return {axis for part in parts for axis in part.axes}

"""Proves that a tensor holds a constant, a function of its indices, or a predicate on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.conditions import (
    FALSE,
    TRUE,
    Condition,
    Flag,
    all_of,
    any_of,
    either,
    is_zero,
    leaf_count,
    negation,
    not_negative,
)
from fxfuse.ir.index import Index, extreme
from fxfuse.ir.sizes import never_negative
from fxfuse.ir.terms import Choice, Element, Gathered, Number, Pointwise, Position, Term
from fxfuse.passes.lift.memo import remembered
from fxfuse.passes.lift.origins import is_boolean
from fxfuse.passes.lift.pointwise import is_whole
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.prove.constants import evaluated_levels

_DEPTH = 48  # a mask is a few ops deep; this stops the walk into a model's activations
_MOST_LEAVES = 256
_EXACT_UP_TO = {
    torch.int16: 2**15 - 1, torch.int8: 127, torch.float32: 2**24, torch.float16: 2048, torch.bfloat16: 256,
}  # fmt: skip
_ALWAYS_EXACT = (torch.int64, torch.int32, torch.float64)
_FOLDS: dict[str, Callable[..., Any]] = {
    "cast": lambda x: x, "neg": operator.neg, "add": operator.add, "sub": operator.sub, "mul": operator.mul,
}  # fmt: skip
_ON_POSITIONS = (*_FOLDS, "abs", "maximum", "minimum", "floor_divide", "trunc_divide", "remainder")
_COMPARISONS: dict[str, Callable[[Index], Condition]] = {
    "ge": not_negative,
    "gt": lambda difference: not_negative(difference - 1),
    "le": lambda difference: not_negative(-difference),
    "lt": lambda difference: not_negative(-difference - 1),
    "eq": is_zero,
    "ne": lambda difference: negation(is_zero(difference)),
}


def opened(reader: Reader, term: Term, depth: int = _DEPTH) -> Term:
    """The term with copies, and gathers by computed indices, looked through.

    An element comes back only if nothing more is known of it.
    """
    while True:
        if isinstance(term, Gathered):
            earlier: Term | None = _gathered(reader, term, depth - 1) if depth else None
        else:
            earlier = reader.define(term) if isinstance(term, Element) else None
        if earlier is None:
            return term
        term = earlier


def _gathered(reader: Reader, term: Gathered, depth: int) -> Element | None:
    """Only if every index is in range: the original raises otherwise."""
    index = []
    for entry, size in zip(term.index, term.value.shape):
        position = entry if isinstance(entry, Index) else position_of(reader, entry, depth)
        if position is None:
            return None
        if isinstance(entry, Element) and not reader.facts.within(position, size):
            if not (term.wraps_negative and reader.facts.within(position + size, 2 * size)):
                return None
            position = position.divmod(size)[1]
        index.append(position)
    return Element(term.value, tuple(index), term.time)


@remembered
def constant_of(reader: Reader, term: Term, depth: int = _DEPTH) -> float | int | bool | None:
    """The literal that every element is, rounded as the graph rounds it."""
    term = opened(reader, term, depth)
    if isinstance(term, Number):
        return term.value if isinstance(term.value, (int, float)) else None
    if not (depth and isinstance(term, Pointwise) and term.name in _FOLDS and len(term.operands) <= 2):
        return None
    operands = []
    for operand in term.operands:
        if (number := constant_of(reader, operand, depth - 1)) is None:
            return None
        operands.append(number)
    exact = _FOLDS[term.name](*operands)
    wide = torch.float64 if isinstance(exact, float) else torch.int64
    if term.dtype.is_complex or (wide == torch.int64 and not -(2**63) <= exact < 2**63):
        return None
    return torch.tensor(exact, dtype=wide).to(term.dtype).item()


@remembered
def position_of(reader: Reader, term: Term, depth: int = _DEPTH) -> Index | None:
    """The whole number that the term is, as a function of the indices."""
    term = opened(reader, term, depth)
    if isinstance(term, Position):
        return term.index
    if isinstance(term, Number):
        if isinstance(term.value, (bool, float)):
            return Index(int(term.value)) if float(term.value).is_integer() else None
        return Index(size_of(term.value)) if is_whole(term.value) else None
    if not (depth and isinstance(term, Pointwise) and term.name in _ON_POSITIONS):
        return None
    if term.dtype not in (*_ALWAYS_EXACT, *_EXACT_UP_TO):
        return None
    operands = []
    for operand in term.operands:
        if (position := position_of(reader, operand, depth - 1)) is None:
            return None
        operands.append(position)
    result = _arithmetic(term.name, *operands) if len(operands) <= 2 else None
    if result is None or result.is_unwieldy:
        reader.facts.gave_up |= result is not None
        return None
    return result if all(_fits(reader, x, term.dtype) for x in (*operands, result)) else None


def _fits(reader: Reader, position: Index, dtype: torch.dtype) -> bool:
    if dtype not in _EXACT_UP_TO:
        return dtype in _ALWAYS_EXACT
    return reader.facts.within(position + _EXACT_UP_TO[dtype], 2 * _EXACT_UP_TO[dtype] + 1)


def _arithmetic(name: str, first: Index, second: Index | None = None) -> Index | None:
    if second is None:
        return {"cast": first, "neg": -first, "abs": extreme(True, first, -first)}.get(name)
    if name in ("add", "sub"):
        return first + second if name == "add" else first - second
    if name in ("maximum", "minimum"):
        return extreme(name == "maximum", first, second)
    if name == "mul" and not (first.terms and second.terms):
        return first * second.constant if first.terms else second * first.constant
    if second.terms or not never_negative(second.constant - 1):
        return None
    if name in ("floor_divide", "remainder") or (name == "trunc_divide" and first.never_negative()):
        return first.divmod(second.constant)[name == "remainder"]
    return None


@remembered
def condition_of(reader: Reader, element: Element, depth: int = _DEPTH) -> Condition:
    """When the element is not zero. Each part that only the data can tell is a `Flag`."""
    found = _condition(reader, opened(reader, element), depth) if depth else None
    return (found and manageable(reader, found)) or _flag(element)


def _flag(element: Element) -> Condition:
    levels = evaluated_levels(element)
    return Flag(element) if levels is None else any_of(when for level, when in levels.items() if level)


def manageable(reader: Reader, condition: Condition) -> Condition | None:
    """None if it has grown too large to prove anything of."""
    if leaf_count(condition) <= _MOST_LEAVES:
        return condition
    reader.memo.give_up()
    return None


def _condition(reader: Reader, term: Term, depth: int) -> Condition | None:
    def of(operand: Term) -> Condition | None:
        if isinstance(operand, Element):
            return condition_of(reader, operand, depth - 1)
        return _condition(reader, operand, depth - 1)

    if isinstance(term, Element):
        return _flag(term)
    if (number := constant_of(reader, term)) is not None:
        return TRUE if number else FALSE
    if isinstance(term, Choice):
        decides, then, otherwise = deciding(reader, term, depth - 1), of(term.then), of(term.otherwise)
        if then is None or otherwise is None:
            return None
        return either(decides, then, otherwise)
    if not isinstance(term, Pointwise):
        return None
    if term.name in _COMPARISONS:
        return _comparison(reader, term, depth)
    name = term.name.removeprefix("logical_")
    if term.dtype != torch.bool and name == term.name:  # `and` of integers works bit by bit
        source = term.operands[0]
        from_bool = name == "cast" and isinstance(source, Element) and is_boolean(source.value, source.time)
        return of(source) if from_bool else None
    if name not in ("cast", "not", "and", "or", "mul", "add"):
        return None
    parts = [part for operand in term.operands if (part := of(operand)) is not None]
    if len(parts) < len(term.operands):
        return None
    return negation(parts[0]) if name == "not" else any_of(parts) if name in ("or", "add") else all_of(parts)


def _comparison(reader: Reader, term: Pointwise, depth: int) -> Condition | None:
    first, second = (position_of(reader, operand) for operand in term.operands)
    if first is not None and second is not None:
        dtypes = [x.dtype for x in term.operands if isinstance(x, Element)]
        exact = all(_fits(reader, side, dtype) for side in (first, second) for dtype in dtypes)
        return _COMPARISONS[term.name](first - second) if exact else None
    if first is not None and second is None and (between := _against_a_fraction(term, first)):
        return between
    if second == Index() and term.name in ("eq", "ne") and isinstance(term.operands[0], Element):
        is_set = condition_of(reader, term.operands[0], depth - 1)
        return is_set if term.name == "ne" else negation(is_set)
    return None


def _against_a_fraction(term: Pointwise, position: Index) -> Condition | None:
    """As in `distance <= window / 2`."""
    tensor, bound = term.operands
    if not (isinstance(tensor, Element) and isinstance(bound, Number) and isinstance(bound.value, float)):
        return None
    dtype = tensor.dtype if tensor.dtype.is_floating_point else torch.float32
    held = torch.tensor(bound.value, dtype=dtype).item()
    if not (math.isfinite(held) and held % 1 and held // 1 == bound.value // 1):
        return None
    return _COMPARISONS[term.name](position * 2 - (2 * math.floor(held) + 1))


def deciding(reader: Reader, choice: Choice, depth: int = _DEPTH) -> Condition:
    """When the choice takes its first branch."""
    condition = choice.condition
    return condition_of(reader, condition, depth) if isinstance(condition, Element) else condition

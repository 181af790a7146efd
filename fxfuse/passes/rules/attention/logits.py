"""Reads the input of a softmax as a sum of scaled terms under a mask."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import sympy
import torch

from fxfuse.internals.symbols import expression_of
from fxfuse.ir.conditions import TRUE, Condition, all_of, negation
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Choice, Element, Number, Pointwise, Reduce, Term, is_sum
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.algebra.product import Product, product_of
from fxfuse.passes.algebra.sources import rounds_on_purpose
from fxfuse.passes.algebra.sums import is_addition, summands_of
from fxfuse.passes.lift.masks import Masks, chosen, merged, rounded
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.prove.facts import DependsOnData
from fxfuse.passes.site import Site

_MOST_STEPS = 64  # this stops the walk into a model's activations


class Level(NamedTuple):
    """One value of a mask: `scores + mask` adds the offset, and `masked_fill` replaces the score by it."""

    offset: float
    is_added: bool


UNMASKED = Level(0.0, True)


@dataclass(frozen=True)
class Addend:
    """`scale` times `core`. The scale's factors do not vary with the key."""

    core: Element | Reduce
    scale: Product = Product()


@dataclass(frozen=True)
class Logits:
    """The sum of the addends, under a mask that takes each level where its condition holds."""

    addends: tuple[Addend, ...] = ()
    cases: dict[Level, Condition] = field(default_factory=lambda: {UNMASKED: TRUE})
    ops: tuple[Op, ...] = ()  # those that it stands for, apart from the mask's own

    @property
    def is_masked(self) -> bool:
        return list(self.cases) != [UNMASKED]

    def with_offsets(self, change: Callable[[float], float]) -> Logits:
        cases = ((level._replace(offset=change(level.offset)), when) for level, when in self.cases.items())
        return replace(self, cases=merged(cases))

    def to(self, dtype: torch.dtype) -> Logits:
        return self.with_offsets(lambda offset: rounded(offset, dtype)) if self.is_masked else self

    def plus(self, other: Logits) -> Logits | None:
        has_both = bool(self.addends and other.addends)
        fills = (level.offset for side in (self, other) for level in side.cases if not level.is_added)
        if has_both and any(fill != -math.inf for fill in fills):
            return None  # it would take the place of some addends and not of others
        cases = (
            (
                Level(mine.offset + theirs.offset, has_both or (mine.is_added and theirs.is_added)),
                all_of([first, second]),
            )
            for mine, first in self.cases.items()
            for theirs, second in other.cases.items()
        )
        return Logits(self.addends + other.addends, merged(cases), self.ops + other.ops)

    def times(self, scale: Product) -> Logits | None:
        if self.is_masked and (scale.factors or scale.divisors or scale.symbolic):
            return None  # its sign is not known
        addends = tuple(replace(addend, scale=addend.scale.times(scale)) for addend in self.addends)
        return replace(self, addends=addends).with_offsets(lambda offset: offset * scale.scale)

    def filled(self, fills: Condition, fill: Logits) -> Logits:
        replacing = {Level(level.offset, False): when for level, when in fill.cases.items()}
        return replace(self, cases=chosen(fills, replacing, self.cases))


HIDDEN = Logits(cases={Level(-math.inf, True): TRUE})


class LogitReader:
    """`key` is the position along the softmax. An element that lacks one of its axes is not opened."""

    def __init__(self, site: Site, key: Index, under_cap: bool = False) -> None:
        self._site, self._reader, self._key, self.masks = site, site.reader, key, Masks(site.mode, site.facts)
        self._under_cap, self._steps = under_cap, 0

    def read(self, element: Element) -> Logits:
        if (mask := self._mask(element)) is not None:
            return mask
        self._steps += 1
        is_open = self._steps <= _MOST_STEPS and set(self._key.axes) <= set(element.axes)
        if is_open and (unshifted := self._unshifted(element)):
            return unshifted
        term = self._reader.define(element) if is_open else None
        op = producer(element.value, element.time)
        found = self._term(term, op) if term and op else None
        if not (found and op) or self._is_one_bias(found):
            return Logits((Addend(element),))
        return replace(found, ops=(*found.ops, op))

    def read_mask(self, mask: Element) -> Logits:
        """As SDPA takes it: booleans say which keys are visible, and numbers are added."""
        if mask.dtype != torch.bool:
            return self.read(mask)
        return Logits().filled(negation(self.masks.condition(mask)), HIDDEN)

    def _is_one_bias(self, found: Logits) -> bool:
        """A sum such as `time[:, None] - time` stays whole, since scaling its terms apart would cancel.

        Only terms that share out the key's axes among them, as on a grid, are worth taking apart.
        """
        biases = [x.core for x in found.addends if isinstance(x.core, Element) and not _may_be_capped(x.core)]
        if found.is_masked or not 1 < len(biases) == len(found.addends):
            return False
        return any(set(self._key.axes) <= set(bias.axes) for bias in biases)

    def _unshifted(self, element: Element) -> Logits | None:
        """For a maximum that is subtracted before the mask. After one, it would lift a hidden row to zero."""
        dims = [dim for dim, entry in enumerate(element.index) if set(entry.axes) & set(self._key.axes)]
        if self._under_cap or len(dims) != 1:
            return None
        earlier, shift = before_shift(self._site, element, dims[0])
        found = self.read(earlier) if shift else None
        return replace(found, ops=found.ops + shift) if found and not found.is_masked else None

    def _mask(self, term: Term) -> Logits | None:
        levels = self.masks.levels(term)
        if levels is None:
            return None
        return Logits(cases={Level(float(level), True): when for level, when in levels.items()})

    def _term(self, term: Term, op: Op) -> Logits | None:
        if isinstance(term, Element):
            return self.read(term)
        if is_sum(term):
            return Logits((Addend(term),))
        if (mask := self._mask(term)) is not None:
            return mask
        if isinstance(term, Choice):
            return self._choice(term, op)
        if not isinstance(term, Pointwise) or not term.dtype.is_floating_point:
            return None
        found = self._sum(term, op) if is_addition(term) else self._scaling(term, op)
        return found and found.to(term.dtype)

    def _choice(self, term: Choice, op: Op) -> Logits | None:
        if (fill := self._mask(term.then)) is not None:
            kept = self._term(term.otherwise, op)
            return kept and kept.filled(self.masks.condition(term.condition), fill)
        if (fill := self._mask(term.otherwise)) is not None:
            kept = self._term(term.then, op)
            return kept and kept.filled(negation(self.masks.condition(term.condition)), fill)
        return None

    def _sum(self, term: Pointwise, op: Op) -> Logits | None:
        """One op at a time, since each rounds the mask's values to its dtype."""
        first, second = (
            (found := self._term(x.term, op)) and found.times(x.scale) for x in summands_of(term)
        )
        return first.plus(second) if first and second else None

    def _scaling(self, term: Pointwise, op: Op) -> Logits | None:
        if term.name not in ("cast", "neg", "mul", "div") or _narrows(term, op):
            return None
        varying = [x for x in term.operands if not self._is_even(x)]
        if len(varying) != 1 or (term.name == "div" and varying[0] is not term.operands[0]):
            return None
        operands = (Number(1) if x is varying[0] else self._folded(x) for x in term.operands)
        scale = product_of(replace(term, operands=tuple(operands)))
        if scale is None or isinstance(scale.scale, complex) or not scale.is_usable:
            return None
        found = self._term(varying[0], op)
        return found and found.times(self._pinned(scale) if found.is_masked else scale)

    def _pinned(self, scale: Product) -> Product:
        """A mask can only be scaled by a known number. This makes one of a scale such as `depth ** -0.5`."""
        lengths = {symbol for axis in self._key.axes for symbol in getattr(axis.size, "free_symbols", ())}
        factor, facts = scale.scale, self._reader.facts
        for number, divides in scale.symbolic:
            expression = expression_of(number.value)
            symbols = expression.free_symbols
            if symbols & lengths or not all(symbol.is_integer for symbol in symbols):
                return scale
            try:
                value = float(expression.xreplace({x: sympy.Integer(facts.pin(x)) for x in symbols}))
            except DependsOnData:
                return scale
            if not value:
                return scale
            factor = factor / value if divides else factor * value
        return replace(scale, scale=factor, symbolic=())

    def _is_even(self, term: Term) -> bool:
        """Whether it is the same for all keys."""
        if isinstance(term, Element):
            return set(term.axes).isdisjoint(self._key.axes)
        return isinstance(term, Number)

    def _folded(self, term: Term) -> Term:
        levels = self.masks.levels(term)
        return Number(next(iter(levels))) if levels and len(levels) == 1 else term


def before_shift(site: Site, element: Element, dim: int) -> tuple[Element, tuple[Op, ...]]:
    """A softmax gives the same for `x` as for `x - x.amax(dim, keepdim=True)`."""
    sub = producer(element.value, element.time)
    if sub is None or sub.name != "sub" or sub.result is not element.value or len(sub.reads) != 2:
        return element, ()
    x, maximum = sub.first, _attached(sub["other"])
    op = maximum.op
    if op is None or op.name not in ("amax", "max") or maximum.slot or not op.args.get("keepdim"):
        return element, ()
    dims = op["dim"] if op.name == "amax" else [op["dim"]]
    is_own = _attached(op.first) is x and [each % x.ndim for each in dims] == [dim] and sub["alpha"] == 1
    is_current = all(site.flow.is_unchanged(value, op.time, sub.time) for value in (x, maximum))
    if not (is_own and is_current and site.reader.may_look_through(sub, element)):
        return element, ()
    return Element(x, element.index, sub.time), (op, sub)


def _may_be_capped(element: Element) -> bool:
    op = producer(element.value, element.time)
    return op is not None and op.name == "tanh"


def _attached(value: Value) -> Value:
    return _attached(value.op.first) if value.op and value.op.name == "detach" else value


def _narrows(term: Pointwise, op: Op) -> bool:
    source = term.operands[0]
    if term.name != "cast" or not isinstance(source, Element) or holds(term.dtype, source.dtype):
        return False
    return op.name not in CASTS or rounds_on_purpose(op)

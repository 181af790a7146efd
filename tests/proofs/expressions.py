"""Random integer expressions, each built twice: as an `Index`, and as NumPy arrays over every point."""

import operator
import random
import types
from functools import reduce

import numpy as np
import sympy

from fxfuse.ir.conditions import AllOf, NotNegative, all_of, any_of, is_zero, negation, not_negative
from fxfuse.ir.index import Axis, Extreme, Index, Remainder, extreme
from fxfuse.passes.prove.facts import Facts

LENGTH = sympy.Symbol("n", integer=True, positive=True)
LENGTHS, EXAMPLE = (2, 3, 6, 7, 12), 6


def at(size, length):
    return int(sympy.sympify(size).subs(LENGTH, length))


def facts():
    return Facts(types.SimpleNamespace(example=lambda size: at(size, EXAMPLE)))


class Space:
    """Two or three axes. An expression is an index, and a function that gives its values at a length."""

    def __init__(self, dice, is_symbolic):
        self.dice, self.sizes = (
            dice,
            [2, 3, 4, 6, 8, 12, *[LENGTH, LENGTH, 2 * LENGTH, LENGTH + 1] * is_symbolic],
        )
        self.axes = [Axis(dice.choice(self.sizes)) for _ in range(dice.choice([2, 3]))]
        self.lengths = LENGTHS if is_symbolic else LENGTHS[:1]

    def points(self, length):
        """The values of the axes, and of the parts that they have been split into."""
        points = dict(zip(self.axes, np.indices([at(axis.size, length) for axis in self.axes])))
        pending = list(self.axes)
        for axis in pending:
            if axis.parts:
                points.update(zip(axis.parts, divmod(points[axis], at(axis.parts[1].size, length))))
                pending += axis.parts
        return points

    def expression(self, depth):
        dice = self.dice
        if not depth:
            axis, shift = dice.choice(self.axes), dice.randint(-3, 3)
            return Index.of(axis) + shift, lambda n: self.points(n)[axis] + shift
        (index, values), kind, size = self.expression(depth - 1), dice.randrange(6), dice.choice(self.sizes)
        if kind == 0:
            times = dice.choice([-2, -1, 3, size])
            return index * times, lambda n: values(n) * at(times, n)
        if kind < 3:
            return index.divmod(size)[kind - 1], lambda n: divmod(values(n), at(size, n))[kind - 1]
        other, others = self.expression(dice.randrange(depth))
        if kind == 3:
            largest = dice.random() < 0.5
            return extreme(largest, index, other), lambda n: (np.maximum if largest else np.minimum)(
                values(n), others(n)
            )
        times = size if kind == 4 else -1
        return index * times + other, lambda n: values(n) * at(times, n) + others(n)

    def condition(self, depth):
        dice = self.dice
        if not depth:
            (index, values), shift = self.expression(dice.randrange(3)), dice.randint(-6, 6)
            make, compare = dice.choice([(not_negative, operator.ge), (is_zero, operator.eq)])
            return make(index + shift), lambda n: compare(values(n) + shift, 0)
        parts = [self.condition(dice.randrange(depth)) for _ in range(dice.choice([1, 2, 2, 3]))]
        if len(parts) == 1:
            return negation(parts[0][0]), lambda n: ~parts[0][1](n)
        join, combine = dice.choice([(all_of, operator.and_)] * 3 + [(any_of, operator.or_)])
        return join(x for x, _ in parts), lambda n: reduce(combine, (truth(n) for _, truth in parts))

    def value(self, index, length, points=None):
        points = points or self.points(length)
        terms = (at(times, length) * self._atom(x, length, points) for x, times in index.terms.items())
        return sum(terms, np.zeros_like(points[self.axes[0]]) + at(index.constant, length))

    def _atom(self, atom, length, points):
        if isinstance(atom, Axis):
            return points[atom]
        if isinstance(atom, Extreme):
            sides = (self.value(side, length, points) for side in (atom.first, atom.second))
            return (np.maximum if atom.largest else np.minimum)(*sides)
        inner = self.value(atom.inner, length, points)
        return divmod(inner, at(atom.divisor, length))[isinstance(atom, Remainder)]

    def truth(self, condition, length):
        if isinstance(condition, NotNegative):
            return self.value(condition.index, length) >= 0
        every = isinstance(condition, AllOf)
        return reduce(
            operator.and_ if every else operator.or_, (self.truth(x, length) for x in condition.parts), every
        )


def spaces(count, is_symbolic):
    return (Space(random.Random(seed), is_symbolic) for seed in range(count))

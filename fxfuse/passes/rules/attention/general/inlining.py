"""Turns a tensor of queries by keys into one term over smaller tensors.

What is left has pointwise functions, positions, gathers and products of a query's vector with a key's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch

from fxfuse.ir.conditions import (
    FALSE,
    TRUE,
    AllOf,
    Condition,
    Flag,
    NotNegative,
    all_of,
    in_range,
    not_negative,
)
from fxfuse.ir.index import Index, Quotient, Remainder, bind
from fxfuse.ir.sizes import Size, product
from fxfuse.ir.terms import (
    Choice,
    Element,
    Gathered,
    Joined,
    Number,
    Pointwise,
    Position,
    Reduce,
    Term,
    applies,
    is_sum,
)
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import DTYPES
from fxfuse.passes.lift.integers import position_of
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.prove.sample import nearest_multiple, value_range
from fxfuse.passes.rules.attention.operands import before_repeats
from fxfuse.passes.rules.attention.scores import product_behind
from fxfuse.passes.site import Site

_MOST_OPENED, _DEPTH, _MOST_PIECES, _MOST_CASES = 200, 48, 4, 2
_ALWAYS_FINITE = (
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "cast",
    "where",
    "maximum",
    "minimum",
    "tanh",
    "nan_to_num",
)
_DIVISIONS = "div", "floor_divide", "trunc_divide", "remainder"
Special = Callable[[Element], Term | None]


def _parts_of(term: Term) -> Iterable[Term]:
    if isinstance(term, Gathered):
        return (Position(x) if isinstance(x, Index) else x for x in term.index)
    return [term.body] if isinstance(term, Reduce) else term.operands if isinstance(term, Pointwise) else ()


def terms_in(term: Term) -> Iterator[Term]:
    """Itself too, and each once."""
    pending, seen = [term], {id(term)}
    for each in pending:
        yield each
        new = {id(x): x for x in _parts_of(each) if id(x) not in seen}
        pending += new.values()
        seen.update(new)


def indices_in(term: Term) -> Iterator[Index]:
    for each in terms_in(term):
        if isinstance(each, Element):
            yield from each.index
        elif isinstance(each, Position):
            yield each.index


def contains(term: Term, part: Term | None) -> bool:
    return any(x is part for x in terms_in(term))


def is_of_scores(term: Term) -> bool:
    return any(isinstance(x, Reduce) or applies(x, "softmax", "dropout") for x in terms_in(term))


def keyed_factor(scores: Reduce) -> Term:
    assert isinstance(scores.body, Pointwise)
    return scores.body.operands[1]


def size_of_loop(loop: Index) -> Size:
    return product(axis.size for axis in loop.axes)


def where(picks: Term, then: Term, otherwise: Term, dtype: torch.dtype) -> Term:
    return Pointwise("where", (picks, then, otherwise), dtype)


def constant(number: float, dtype: torch.dtype) -> Term:
    return Pointwise("cast", (Number(number),), dtype)


class Inliner:
    """`special` may give a term for an element itself, as it does for the softmax."""

    def __init__(self, site: Site, query: Index, key: Index) -> None:
        self.site, self.query, self.key = site, query, key
        self.distance = Index.over(size_of_loop(query) + size_of_loop(key) - 1)
        self.opened: list[tuple[Op, Term]] = []  # each op that a term stands for
        self.strays = False  # whether an index may lie out of range, in a branch that is not taken
        self.special: Special = lambda _: None
        self._positions, self._depth = Reader(site.mode, site.facts), 0
        self._known: dict[object, tuple[int, Term]] = {}

    def is_pairwise(self, indices: Iterable[Index]) -> bool:
        axes = {axis for index in indices for axis in index.axes}
        return not axes.isdisjoint(self.query.axes) and not axes.isdisjoint(self.key.axes)

    def by_distance(self, index: Index) -> Index:
        """With the key told by its distance from the query, counted from the least distance."""
        return index.substitute(
            bind([self.key], [self.query + self.distance - (size_of_loop(self.query) - 1)])
        )

    def depends_on_distance_alone(self, term: Term) -> bool:
        return all(set(self.by_distance(x).axes).isdisjoint(self.query.axes) for x in indices_in(term))

    def inline(self, element: Element) -> Term:
        key = element.value, element.index
        if key in self._known:
            time, term = self._known[key]
            if self.site.flow.is_unchanged(element.value, *sorted((time, element.time))):
                return term
        self._depth += 1
        try:
            self._known[key] = element.time, self._inlined(element)
        finally:
            self._depth -= 1
        return self._known[key][1]

    def condition(self, condition: Condition) -> Term:
        if isinstance(condition, NotNegative):
            return Pointwise("ge", (Position(condition.index), Number(0)), torch.bool)
        if isinstance(condition, Flag):
            operands = self.inline(condition.element), Number(0)
            return Pointwise("ne" if condition.wanted else "eq", operands, torch.bool)
        name = "and" if isinstance(condition, AllOf) else "or"
        parts = [*map(self.condition, condition.parts)] or [constant(name == "and", torch.bool)]
        return functools.reduce(lambda x, y: Pointwise(name, (x, y), torch.bool), parts)

    def _inlined(self, element: Element) -> Term:
        self.strays |= bool(_unsure_bounds(element))
        is_pairwise = self.is_pairwise(element.index)
        is_data = element.value.fake.requires_grad or (element.value.is_inexact and not is_pairwise)
        position = None if is_data else position_of(self._positions, element)
        if position is not None and position.axes:
            return Pointwise("cast", (Position(position),), element.dtype)
        if not is_pairwise or len(self.opened) > _MOST_OPENED or self._depth > _DEPTH:
            return element
        if not element.value.is_view and (cases := self._by_quotient(element)):
            return cases
        if found := self.special(element):
            return found
        if self.depends_on_distance_alone(element):
            return element
        op, defined = producer(element.value, element.time), self.site.reader.define(element)
        term = defined and op and self._term(_made_safe(defined, element), op, element.dtype)
        if not (term and op) or self._is_better_read(element, term):
            return element
        self.opened.append((op, term))
        return term

    def _is_better_read(self, element: Element, term: Term) -> bool:
        """A small table is cheaper to look up once."""
        site, size = self.site, product(element.value.shape)
        is_small = isinstance(size, int) and size <= site.facts.example(product(site.value.shape))
        gathers = any(isinstance(x, Gathered) for x in terms_in(term)) and not site.options.force
        return is_small and gathers and not is_of_scores(term)

    def _by_quotient(self, element: Element) -> Term | None:
        """A pad and a view shift each row by its number. That gives a quotient with one value, or two."""
        facts = self.site.facts
        atoms = (x for entry in element.index for x in entry.terms if isinstance(x, (Quotient, Remainder)))
        for atom in (x for x in atoms if self.is_pairwise([x.inner])):
            whole = nearest_multiple(facts, atom)
            rest = atom.inner - whole * atom.divisor
            least, most = (end // facts.example(atom.divisor) for end in value_range(facts, rest))
            rest, whole, count = rest - least * atom.divisor, whole + least, most - least + 1
            is_by_row = set(whole.axes).isdisjoint(self.key.axes)
            if count <= _MOST_CASES and is_by_row and facts.within(rest, count * atom.divisor):
                cases = [
                    self.inline(_with_quotient(element, atom, whole + n, rest - n * atom.divisor))
                    for n in range(count)
                ]
                wraps = self.condition(not_negative(rest - atom.divisor))
                return cases[0] if len(cases) == 1 else where(wraps, cases[1], cases[0], element.dtype)
        return None

    def _term(self, term: Term, op: Op, dtype: torch.dtype) -> Term | None:
        if isinstance(term, Element):
            return self.inline(term)
        if isinstance(term, (Number, Position)):
            return term
        if isinstance(term, Pointwise):
            operands = [self._term(x, op, term.dtype) for x in term.operands]
            is_real = not term.dtype.is_complex and not any(x.dtype.is_complex for x in op.reads)
            if not (is_real and all(operands)):
                return None
            return replace(term, operands=tuple(filter(None, operands)))
        if isinstance(term, Choice):
            return self._choice(term, op, dtype)
        if isinstance(term, Gathered):
            index = tuple(x if isinstance(x, Index) else self.inline(x) for x in term.index)
            return replace(term, index=index)  # type: ignore[arg-type]
        if isinstance(term, Joined) and len(term.pieces) <= _MOST_PIECES:
            first, *rest = (x.at(term.position - x.start) for x in term.pieces)
            chain: Term = first
            for piece, own in zip(term.pieces[1:], rest):
                chain = Choice(not_negative(term.position - piece.start), own, chain)
            return self._term(chain, op, dtype)
        return self._product(term) if is_sum(term) and term.dtype in DTYPES else None

    def _choice(self, choice: Choice, op: Op, dtype: torch.dtype) -> Term | None:
        if choice.condition in (TRUE, FALSE):
            return self._term(choice.then if choice.condition == TRUE else choice.otherwise, op, dtype)
        decides = choice.condition
        picks = self.inline(decides) if isinstance(decides, Element) else self.condition(decides)
        then, otherwise = (self._term(x, op, dtype) for x in (choice.then, choice.otherwise))
        return then and otherwise and where(picks, then, otherwise, dtype)

    def _product(self, total: Reduce) -> Term | None:
        """The query's factor comes first. The other goes with the key, or with its distance."""
        found = product_behind(self.site, total)
        if not found or len(found.factors) != 2 or found.divisors or found.is_scaled:
            return None
        if not found.summed:
            return Pointwise("mul", tuple(map(self.inline, found.factors)), total.dtype)
        for q, k in (found.factors, found.factors[::-1]):
            if set(q.axes) & set(self.key.axes) or not set(found.summed) <= set(q.axes) & set(k.axes):
                continue
            keyed = self.inline(k) if self.is_pairwise(k.index) else before_repeats(self.site, k)
            is_relative = self.is_pairwise(indices_in(keyed))
            if not is_relative or (self.depends_on_distance_alone(keyed) and not is_of_scores(keyed)):
                scores = Reduce(found.loops, Pointwise("mul", (q, keyed), total.dtype), total.dtype, True)
                self.opened += [(op, scores) for op in found.ops]
                return scores
        return None


def _unsure_bounds(element: Element) -> list[Condition]:
    return [in_range(x, size) for x, size in zip(element.index, element.value.shape) if not x.within(size)]


def _made_safe(term: Term, element: Element) -> Term:
    """A block also computes elements that do not exist. An inf or NaN there would reach the gradients."""
    bounds = _unsure_bounds(element)
    if (
        not (bounds and isinstance(term, Pointwise))
        or term.name in _ALWAYS_FINITE
        or term.dtype == torch.bool
    ):
        return term

    def safe(x: Term) -> Term:
        if not (isinstance(x, Element) and x.value.ndim):
            return x
        return Choice(all_of(bounds), x, constant(0.5 if x.value.is_inexact else 1, x.dtype))

    kept = term.operands[: term.name in _DIVISIONS]
    return replace(term, operands=(*kept, *map(safe, term.operands[len(kept) :])))


def _with_quotient(element: Element, atom: Quotient | Remainder, whole: Index, rest: Index) -> Element:
    known = {Quotient(atom.inner, atom.divisor): whole, Remainder(atom.inner, atom.divisor): rest}

    def simplified(entry: Index) -> Index:
        terms = (known.get(x, Index.of(x)) * times for x, times in entry.terms.items())
        return sum(terms, Index(entry.constant))

    return replace(element, index=tuple(map(simplified, element.index)))

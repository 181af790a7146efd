"""Freezes a matched attention into a stream's `Program`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.internals.aten import name_of_operator, out_of_place
from fxfuse.ir.cuts import Cut
from fxfuse.ir.index import Atom, Axis, Extreme, Index, Quotient, axes_in
from fxfuse.ir.program import Attention, Count, Program, Ref, Schedule
from fxfuse.ir.sizes import Size
from fxfuse.ir.terms import Element, Gathered, Number, Pointwise, Position, Reduce, Term, applies
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.passes.edit.dropout import drawn, draws_as_eager
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.tables import Tables
from fxfuse.passes.edit.writer import Writer
from fxfuse.passes.lift.masks import COMPARISONS
from fxfuse.passes.prove.diagonals import flat
from fxfuse.passes.rules.attention.general.inlining import indices_in, is_of_scores, size_of_loop, terms_in
from fxfuse.passes.rules.attention.general.match import Match, keeps_zero
from fxfuse.passes.site import Site

_MOST_NARROW = 2**30


class _Frame(NamedTuple):
    """The last two dims of some tensors. Those of the batch come before them."""

    rows: Index
    columns: Index
    is_by_distance: bool = False


def _compared_positions(term: Pointwise) -> list[Term] | None:
    """The sides of a comparison of whole numbers, which then needs no 64-bit arithmetic."""
    sides = [
        x.operands[0] if isinstance(x, Pointwise) and (x.name, x.dtype) == ("cast", torch.int64) else x
        for x in term.operands
    ]
    return sides if term.name in COMPARISONS and all(map(_is_whole, sides)) else None


def _is_whole(term: Term) -> bool:
    if isinstance(term, Number):
        return type(term.value) is int and abs(term.value) < _MOST_NARROW
    return isinstance(term, Position)


class ProgramWriter:
    def __init__(self, site: Site, match: Match) -> None:
        self._site, self._match, self._device = site, match, site.value.fake.device
        self._inliner = inliner = match.inliner
        everything = [x for term in (match.logits, match.weights) for x in terms_in(term)]
        self._by_distance = {id(x) for x in everything if self._is_table_of_distances(x)}
        is_skewed = any(isinstance(x, Reduce) and match.is_relative(x) for x in everything)
        self._batch, self._has_distances = match.batch, bool(self._by_distance) or is_skewed
        self._axes = [*self._batch, inliner.query, inliner.key, *[inliner.distance] * self._has_distances]
        self.writer = Writer(list(map(size_of_loop, self._axes)), site.facts, self._device)
        self._scores, self._known = _Frame(inliner.query, inliner.key), dict[Hashable, Any]()
        self._softmax: Ref | None = None
        self.masks: dict[Ref, None] = {}  # the reads of queries by keys that take no gradient

    def program(self, schedule: Schedule, calls_sdpa: bool) -> Program:
        match, writer, (query, key, _) = self._match, self.writer, self._scores
        dtype = match.root.dtype
        logits, sink = self._of(match.logits, self._scores), self._sink()
        v = self._read(match.values, _Frame(key, match.value_depth), dtype)
        if calls_sdpa:
            assert match.sdpa_mask is not None
            q, k = self._factors(match.products[0])
            mask, scale = self._of(match.sdpa_mask, self._scores), self._scale()
            out = writer.step("sdpa", q=q, k=k, v=v, mask=mask, scale=scale, dtype=dtype)
        else:
            self._softmax = writer.step(
                "softmax", x=logits, sink=sink, is_safe=match.is_sdpa, dtype=match.dtype
            )
            weights = self._of(match.weights, self._scores)
            out = writer.step(
                "weighted", weights=weights, v=v, dtype=wide_dtype(dtype) if match.is_sdpa else dtype
            )
        dims = [*self._batch, query, match.value_depth]
        writer.result("sum", out, writer.place(*self._placed(dims)), dtype)
        may_skip = keeps_zero(match.weights)
        attention = Attention(
            len(self._batch), self._has_distances, logits, sink, match.dtype, match.is_sdpa, may_skip
        )
        ones = (1,) * len(self._axes)
        program = writer.program(replace(schedule, steps=ones, least_steps=ones), attention)
        result = replace(program.results[0], is_differentiable=self._site.mode.grad)
        return replace(program, results=(result,))

    def result(self, emit: Emitter, tensor: Tensor) -> Labeled:
        dims = [*self._batch, self._inliner.query, self._match.value_depth]
        return emit.ungrouped(tensor, [axes_in([dim]) for dim in dims])

    def _scale(self) -> Any:
        products = (x for x in terms_in(self._match.logits) if applies(x, "mul"))
        scaled = next(x for x in products if x.operands[0] is self._match.products[0])
        return self._of(scaled.operands[1], self._scores)

    def _sink(self) -> Ref | None:
        sinks = [self._read(x, self._scores) for x in self._match.sinks]
        return self.writer.step("sinks", sinks=sinks, dtype=self._match.dtype) if sinks else None

    def _is_table_of_distances(self, term: Term) -> bool:
        """Such a term is computed once for each distance in a block, and not once for each pair."""
        if is_of_scores(term) or self._is_dropouts(term):
            return False
        reads = (x for x in terms_in(term) if isinstance(x, (Element, Gathered)))
        looks_up = any(self._inliner.is_pairwise(indices_in(x)) for x in reads)
        return looks_up and self._inliner.depends_on_distance_alone(term)

    def _is_dropouts(self, term: Term) -> bool:
        drops = (x for x in terms_in(self._match.weights) if applies(x, "dropout"))
        return any(x.operands[1] is term for x in drops)

    def _of(self, term: Term, frame: _Frame) -> Any:
        if (key := (id(term), frame)) not in self._known:
            self._known[key] = term, self._written(term, frame)
        return self._known[key][1]

    def _written(self, term: Term, frame: _Frame) -> Any:
        if isinstance(term, Number):
            return self.writer.count(term.value) if hasattr(term.value, "free_symbols") else term.value
        if id(term) in self._by_distance and not frame.is_by_distance:
            return self._skewed(self._of(term, _Frame(Index(), self._inliner.distance, True)))
        if isinstance(term, Position):
            return self._index(self._moved(term.index, frame), frame)
        if isinstance(term, Reduce):
            q, k = self._factors(term)
            scores = self.writer.step("scores", q=q, k=k, dtype=term.dtype)
            return self._skewed(scores) if self._match.is_relative(term) else scores
        if isinstance(term, (Element, Gathered)):
            return self._looked_up(term, frame)
        assert isinstance(term, Pointwise)
        if term.name == "softmax":
            return self._softmax
        if term.name == "dropout":
            return self._dropped(term)
        operands = [self._of(x, frame) for x in _compared_positions(term) or term.operands]
        if term.op:
            return self._called(term, term.op, operands)
        if not any(isinstance(x, Ref) for x in operands):
            first = self.writer.step(
                "full", shape=[], value=operands[0], dtype=term.dtype, device=self._device
            )
            if term.name == "cast":
                return first
            operands[0] = first
        return self._pointwise(term.name, operands, term.dtype)

    def _pointwise(self, name: str, operands: Sequence[Any], dtype: torch.dtype) -> Ref:
        has_gradient = dtype.is_floating_point
        return self.writer.step("pointwise", None, has_gradient, name=name, operands=operands, dtype=dtype)

    def _called(self, term: Pointwise, op: Op, operands: list[Ref]) -> Ref:
        """Autocast may have widened the operands."""
        wide = (
            self._pointwise("cast", [ref], term.dtype)
            if op[name].is_inexact and op[name].dtype.itemsize < term.dtype.itemsize
            else ref
            for name, ref in zip(op.tensor_names, operands)
        )
        result = self.writer.step(
            name_of_operator(out_of_place(op.target)), **op.args | dict(zip(op.tensor_names, wide))
        )
        return self._pointwise("cast", [result], term.dtype)

    def _factors(self, total: Reduce) -> tuple[Ref, Ref]:
        assert isinstance(total.body, Pointwise) and isinstance(q := total.body.operands[0], Element)
        k, dtype, depth, inliner = total.body.operands[1], total.body.dtype, flat(total.axes), self._inliner
        if self._match.is_relative(total):
            keyed = self._of(k, _Frame(inliner.distance, depth, True))
        elif isinstance(k, Element):
            keyed = self._read(k, _Frame(inliner.key, depth), dtype)
        else:
            keyed = self._of(k, _Frame(inliner.key, depth))
        return self._read(q, _Frame(inliner.query, depth), dtype), keyed

    def _skewed(self, x: Ref) -> Ref:
        queries, keys = (Count(1, (len(self._batch) + n,)) for n in (0, 1))
        return self.writer.step("skew", x=x, queries=queries, keys=keys)

    def _dropped(self, term: Pointwise) -> Ref:
        (kept, place, p), writer, site = term.operands, self.writer, self._site
        assert isinstance(place, Element) and isinstance(p, Number)
        chance = writer.number(p.value)

        def numbers(emit: Emitter) -> Tensor:
            return drawn(site.sweep.editor, emit, place.value.shape, chance, self._device)

        if draws_as_eager(site.sweep.editor):
            survivors = self._looked_up(
                place, self._scores, lambda emit: Emitter(site.sweep.symbols, lambda *_: numbers(emit))
            )
        else:
            dims = (
                flat(tuple(x for x in axes_in([dim]) if x in place.axes))
                for dim in (*self._batch, *self._scores[:2])
            )
            positions = [self._index(dim, self._scores, torch.int64) for dim in dims]
            seeds = writer.read("seeds", numbers, [2], frozenset())
            survivors = writer.step("survivors", None, False, seeds=seeds, positions=positions, p=chance)
        return writer.step("dropout", x=self._of(kept, self._scores), survivors=survivors, p=chance)

    def _moved(self, index: Index, frame: _Frame) -> Index:
        return self._inliner.by_distance(index) if frame.is_by_distance else index

    def _index(self, index: Index, frame: _Frame, dtype: torch.dtype | None = None) -> Ref:
        """What depends on the query alone, or on the key alone, is read from a vector."""
        inliner, dtype = self._inliner, dtype or self._dtype_for(index)
        if not inliner.is_pairwise([index]):
            return self._input(
                (index, dtype), lambda emit: Tables(emit, self._device).index(index).to(dtype), [index], frame
            )
        pairs = {x: n for x, n in index.terms.items() if inliner.is_pairwise([Index.of(x)])}
        keys = Index(
            0, {x: n for x, n in index.terms.items() if x not in pairs and self._has_key(Index.of(x))}
        )
        terms = [self._index(x, frame, dtype) for x in (index - keys - Index(0, pairs), keys) if x != Index()]
        terms += [
            self._pointwise("mul", [self._atom(x, frame, dtype), self.writer.count(n)], dtype)
            for x, n in pairs.items()
        ]
        return functools.reduce(lambda x, y: self._pointwise("add", [x, y], dtype), terms)

    def _has_key(self, index: Index) -> bool:
        return not set(index.axes).isdisjoint(self._inliner.key.axes)

    def _atom(self, atom: Atom, frame: _Frame, dtype: torch.dtype) -> Ref:
        assert not isinstance(atom, Axis)
        if isinstance(atom, Extreme):
            sides = [self._index(side, frame) for side in (atom.first, atom.second)]
            return self._pointwise("maximum" if atom.largest else "minimum", sides, dtype)
        name = "floor_divide" if isinstance(atom, Quotient) else "remainder"
        return self._pointwise(name, [self._index(atom.inner, frame), self.writer.count(atom.divisor)], dtype)

    def _dtype_for(self, index: Index) -> torch.dtype:
        """Twice as many 32-bit numbers fit a vector, and they mix with fp32 at no cost."""
        fits = self._site.facts.within(index + _MOST_NARROW, 2 * _MOST_NARROW)
        return torch.int32 if fits else torch.int64

    def _looked_up(
        self, term: Element | Gathered, frame: _Frame, source: Callable[[Emitter], Emitter] = lambda x: x
    ) -> Ref:
        """A view where there is one. Otherwise each block gathers along the dims that a view cannot serve."""
        shape, facts, inliner = term.value.shape, self._site.facts, self._inliner
        entries: list[Any] = [self._moved(x, frame) if isinstance(x, Index) else x for x in term.index]
        picked = [
            dim for dim, x in enumerate(entries) if not isinstance(x, Index) or inliner.is_pairwise([x])
        ]
        rest = Element(
            term.value, tuple(Index() if dim in picked else x for dim, x in enumerate(entries)), term.time
        )
        is_view = rest.is_plain and {*inliner.query.axes, *inliner.key.axes} <= set(rest.axes)
        if inliner.is_pairwise(rest.index) and not (is_view and all(map(facts.within, rest.index, shape))):
            picked = sorted({*picked, *(dim for dim, x in enumerate(rest.index) if self._has_key(x))})
        whole = {dim: Index.over(shape[dim]) for dim in picked}
        element = replace(rest, index=tuple(whole.get(dim, x) for dim, x in enumerate(entries)))
        table = self._read(element, frame, whole=list(whole.values()), source=source)
        if picked:
            indices = [self._in_range(entries[dim], shape[dim], frame) for dim in picked]
            return self.writer.step("look_up", table=table, indices=indices)
        is_mask = isinstance(term, Element) and not (
            self._is_dropouts(term) or self._site.needs_grad(term.value)
        )
        if is_mask and inliner.is_pairwise(element.index):
            self.masks[table] = None
        return table

    def _in_range(self, entry: Index | Term, size: Size, frame: _Frame) -> Ref:
        """A block computes both branches of a choice, so the one that is not taken must be safe to read."""
        if isinstance(entry, Index):
            index, least = self._index(entry, frame, torch.int64), self.writer.count(0)
        elif self._inliner.strays:
            index, least = self._of(entry, frame), self.writer.count(-size)
        else:
            return self._of(entry, frame)
        raised = self._pointwise("maximum", [index, least], torch.int64)
        return self._pointwise("minimum", [raised, self.writer.count(size - 1)], torch.int64)

    def _read(
        self,
        element: Element,
        frame: _Frame,
        dtype: torch.dtype | None = None,
        whole: Sequence[Index] = (),
        source: Callable[[Emitter], Emitter] = lambda x: x,
    ) -> Ref:
        shape, facts = element.value.shape, self._site.facts
        unsure = [
            dim
            for dim, x in enumerate(element.index)
            if not (x.within(shape[dim]) or (not self._inliner.strays and facts.within(x, shape[dim])))
        ]

        def labeled(emit: Emitter) -> Labeled:
            found = Tables(source(emit), self._device).element(element, unsure)
            return found.to(dtype) if dtype else found

        if not element.value.ndim:  # it takes no part in type promotion
            return self.writer.read(
                (element, dtype), lambda emit: labeled(emit).tensor.to(self._device), [], frozenset()
            )
        return self._input((element, dtype), labeled, element.index, frame, whole)

    def _input(
        self,
        key: Hashable,
        labeled: Callable[[Emitter], Labeled],
        indices: Iterable[Index],
        frame: _Frame,
        whole: Sequence[Index] = (),
    ) -> Ref:
        axes = set(axes_in(indices))
        dims = [Index() if axes.isdisjoint(dim.axes) else dim for dim in (*self._batch, *frame[:2])]
        dims += whole

        def tensor(emit: Emitter) -> Tensor:
            found = emit.grouped(labeled(emit), [axes_in([dim]) for dim in dims])
            return found if found.device == self._device else found.to(self._device)

        return self.writer.read((key, frame), tensor, *self._placed(dims))

    def _placed(self, dims: Sequence[Index]) -> tuple[list[Any], frozenset[Cut]]:
        shape = list(map(size_of_loop, dims))
        cuts = (
            Cut(self._axes.index(x), dim, 1, shape[dim])
            for dim, x in enumerate(dims)
            if x.axes and x in self._axes
        )
        return shape, frozenset(cuts)

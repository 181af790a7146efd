"""Reads an attention from its end, as terms for its logits and for what becomes of its weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.conditions import TRUE, Condition, in_range, negation, not_negative
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Index, axes_in, radix_axes
from fxfuse.ir.sizes import product, tidy
from fxfuse.ir.terms import (
    Element,
    Gathered,
    Number,
    Pointwise,
    Reduce,
    Term,
    applies,
    is_literal_zero,
    is_sum,
)
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.passes.algebra.product import product_of
from fxfuse.passes.algebra.readers import other_reader
from fxfuse.passes.edit.dropout import can_be_drawn_apart
from fxfuse.passes.lift.band_scores import BAND_APPLY, offsets_of
from fxfuse.passes.lift.origins import producer, values_behind
from fxfuse.passes.prove.diagonals import flat
from fxfuse.passes.prove.prover import never
from fxfuse.passes.rules.attention.endings import SDPA, sdpa_operands
from fxfuse.passes.rules.attention.general.inlining import (
    Inliner,
    constant,
    contains,
    indices_in,
    keyed_factor,
    size_of_loop,
    terms_in,
    where,
)
from fxfuse.passes.rules.attention.general.softmaxes import Softmax, softmax_divided_later, softmax_of
from fxfuse.passes.rules.attention.logits import LogitReader
from fxfuse.passes.rules.attention.operands import before_repeats
from fxfuse.passes.site import Site, describe

_MOST_SINKS = 4
_ONLY_A_PART = "only a part of its weights goes to these values"


@dataclass
class Match:
    """`weights` is a term of the softmax of `logits`. The result is its product with `values`."""

    root: Element
    inliner: Inliner
    op: Op  # the softmax, or SDPA
    row: tuple[Index, ...]  # the index of the weights, with their query and key
    values: Element
    dtype: torch.dtype  # of the softmax
    logits: Term
    weights: Term
    masked: Element | None = None  # the logits or SDPA's mask, as the graph has them
    sinks: list[Element] = field(default_factory=list)
    sdpa_mask: Term | None = None
    dropout: Op | None = None
    ops: list[Op] = field(default_factory=list)  # from the scores on
    within_band: Condition = TRUE

    @property
    def is_sdpa(self) -> bool:
        return self.op.name == SDPA

    @property
    def batch(self) -> list[Index]:
        own = {*self.inliner.query.axes, *self.inliner.key.axes}
        return [Index.of(axis) for axis in axes_in(self.row) if axis not in own]

    @property
    def value_depth(self) -> Index:
        return flat(tuple(axis for axis in self.root.axes if axis not in axes_in(self.row)))

    @property
    def products(self) -> list[Reduce]:
        """That of queries and keys comes first."""
        found = [x for x in terms_in(self.logits) if isinstance(x, Reduce)]

        def rank(total: Reduce) -> tuple[bool, int]:
            axes = set(axes_in(indices_in(total))) - set(total.axes)
            return self.is_relative(total), -self.inliner.site.count(axes)

        return sorted(found, key=rank)

    def is_relative(self, scores: Reduce) -> bool:
        """Whether each query meets a vector for each distance, and not one for each key."""
        return self.inliner.is_pairwise(indices_in(keyed_factor(scores)))


def match_at(site: Site) -> Match | None:
    op = site.ops[-1]
    if op.name == SDPA:
        return _of_sdpa(site, op)
    root = site.root()
    if op.name == BAND_APPLY:
        return _of_band(site, root, op)
    total, divisor, ops = site.reader.define(root), None, [op]
    if applies(total, "div"):
        weighted, by = total.operands
        if not (isinstance(weighted, Element) and isinstance(by, Element)):
            return None
        total, divisor = site.reader.define(site.reader.follow(weighted)), by
        ops = [*site.reader.passed]
    factors = product_of(total) if is_sum(total) else None
    if not factors or len(factors.factors) != 2 or factors.divisors or factors.is_scaled:
        return None
    first_decline = None
    for weights, values in (factors.factors, factors.factors[::-1]) if factors.summed else ():
        values = before_repeats(site, values)
        for query in _queries(site, weights, values):
            try:
                reading = _Reading(site, root, query, flat(factors.summed), values, ops)
                if found := reading.match(weights, divisor):
                    return found
                break
            except Decline as decline:
                first_decline = first_decline or decline
    if first_decline:
        raise first_decline
    return None


def _queries(site: Site, weights: Element, values: Element) -> Iterator[Index]:
    """The dims of the weights that the values lack. All but one are heads that share keys, or a batch."""
    dims = [x for x in weights.index[::-1] if radix_axes(x) and set(x.axes).isdisjoint(values.axes)]
    return (flat(axes_in([x])) for x in sorted(dims, key=lambda x: -site.count(x.axes)))


class _Reading:
    def __init__(
        self, site: Site, root: Element, query: Index, key: Index, values: Element, ops: list[Op]
    ) -> None:
        self._site, self._root, self._values, self._ends = site, root, values, ops
        self.inliner = Inliner(site, query, key)
        self.softmax: Softmax | None = None
        self._marker: Term | None = None
        self._dropouts: list[Op] = []

    def match(
        self, weights: Element, divisor: Element | None = None, band: range | None = None
    ) -> Match | None:
        site, inliner = self._site, self.inliner
        inliner.special = self._special
        if divisor:
            found = softmax_divided_later(site, weights, divisor)
            term = found and self._marked(found)
        else:
            term = inliner.inline(weights)
        if not (term and (softmax := self.softmax)) or not contains(term, self._marker):
            return None
        inliner.special, op = lambda _: None, softmax.ops[-1]
        masked, after = softmax.logit(softmax.position), len(inliner.opened)
        logits = inliner.inline(masked)
        within = in_range(softmax.position, len(band)) if band else TRUE
        if band:
            logits = where(inliner.condition(within), logits, constant(-math.inf, masked.dtype), masked.dtype)
        row = (*weights.index, inliner.query, inliner.key)
        match = Match(self._root, inliner, op, row, self._values, softmax.dtype, logits, term, masked)
        match.sinks, match.within_band = [] if band else self._sinks(softmax), within
        if not match.products or not set(inliner.key.axes) <= set(self._values.axes):
            raise Decline(self._why_no_product(logits), op)
        if len(self._dropouts) > 1:
            raise Decline("its weights pass through several dropouts", op)
        match.dropout = next(iter(self._dropouts), None)
        of_weights = {*(x for x, y in inliner.opened[:after] if contains(y, self._marker)), *self._ends}
        of_scores = {x for x, y in inliner.opened if contains(y, match.products[0])}
        match.ops = [*of_scores, *softmax.ops, *of_weights]
        ends = {site.ops[-1]}
        for what, own, later in (("weights", {op, *of_weights}, ends), ("scores", set(match.ops), ends)):
            if reader := other_reader(site, own - ends, later):
                raise Decline(also_read(what, describe(reader)), op)
        if self._reads_its_own_steps(match):
            raise Decline("it reads its scores or weights in two ways, so they would still be built", op)
        return match

    def _why_no_product(self, logits: Term) -> str:
        for x in terms_in(logits):
            if isinstance(x, (Element, Gathered)) and x.value.op and (op := producer(x.value, x.time)):
                if x.value.escapes:
                    return also_read("scores")
                if isinstance(x, Gathered):
                    return "its logits are gathered from another tensor"
                if self.inliner.is_pairwise(x.index):
                    return f"{describe(op)} makes its logits, and is no product of its queries and keys"
        return "its logits are not made from a product of queries and keys in this graph"

    def _reads_its_own_steps(self, match: Match) -> bool:
        terms = [x for term in (match.logits, match.weights) for x in terms_in(term)]
        places = {id(x.operands[1]) for x in terms if applies(x, "dropout")}
        reads = (x for x in terms if isinstance(x, (Element, Gathered)) and id(x) not in places)
        for read in (*reads, match.values, *match.sinks):
            behind = values_behind([read.value], read.time, lambda _, op: op.is_view)
            if any(op in match.ops and not op.is_view for _, op in behind if op):
                return True
        return False

    def _special(self, element: Element) -> Term | None:
        op = producer(element.value, element.time)
        is_dropout = op and op.name == "dropout" and op.result is element.value
        if op and is_dropout and self._site.reader.may_look_through(op, element):
            kept = self.inliner.inline(Element(op.first, element.index, op.time))
            if not contains(kept, self._marker):
                return None
            _require_drawable(self._site, op, op["p"], op.first.fake)
            self._dropouts.append(op)
            self.inliner.opened.append((op, term := _dropped(kept, element, op["p"], element.dtype)))
            return term
        found = None if self.softmax else softmax_of(self._site, element)
        return found and self._marked(found)

    def _marked(self, softmax: Softmax) -> Term | None:
        """A softmax over the keys. One over another dim is just a factor of the weights."""
        key, others = self.inliner.key, axes_in(softmax.logits.index)
        shift = softmax.position - key
        if not set(key.axes).isdisjoint((*shift.axes, *others)):
            return None
        self.softmax, self._marker = softmax, Pointwise("softmax", (), softmax.dtype)
        return self._marker

    def _sinks(self, softmax: Softmax) -> list[Element]:
        """The logits that no value goes with."""
        site, key = self._site, self.inliner.key
        first, count = softmax.position - key, tidy(size_of_loop(softmax.loop) - size_of_loop(key))
        if first.axes or not (isinstance(count, int) and isinstance(first.constant, int)):
            raise Decline("its weights are rearranged on their way to the values", softmax.ops[-1])
        if not 0 <= first.constant <= count <= _MOST_SINKS:
            raise Decline(_ONLY_A_PART, softmax.ops[-1])
        places = (n if n < first.constant else n + size_of_loop(key) for n in range(count))
        sinks = [site.reader.follow(softmax.logit(Index(place))) for place in places]
        rows = site.count(softmax.logit(Index()).axes)
        if any(site.facts.example(product(x.value.shape)) > count * rows for x in sinks):
            raise Decline(_ONLY_A_PART, softmax.ops[-1])
        return sinks


def also_read(what: str, by: str = "other code") -> str:
    return f"{by} also reads the {what}, so they would still be built"


def _dropped(weights: Term, survivors: Element, p: object, dtype: torch.dtype) -> Term:
    """The element says which of the dropout's numbers is meant."""
    return Pointwise("dropout", (weights, survivors, Number(p)), dtype)


def _require_drawable(site: Site, op: Op, p: object, like: torch.Tensor) -> None:
    """The numbers are drawn where the attention ends, so no other op may draw any in between."""
    between = site.flow.ops[op.time + 1 : site.ops[0].time]
    if not can_be_drawn_apart(site.sweep.editor, site.sweep.symbols, p, like):
        raise Decline("only the dropout itself gives eager's random numbers here", op)
    if not all(site.flow.is_removable(x.node) for x in between):
        raise Decline("other code may draw random numbers between its dropout and its end", op)


def _of_band(site: Site, root: Element, apply: Op) -> Match | None:
    """Column w of row i stands for the key `i + offsets[w]`."""
    offsets = offsets_of(site.facts, apply)
    *batch, query, depth = root.index
    if offsets is None or offsets.step != 1 or not query.axes:
        return None
    if any(x.shape[:-2] != site.value.shape[:-2] for x in apply.reads):
        return None
    key = Index.over(keys := apply["v"].shape[-2])
    reading = _Reading(site, root, query, key, Element(apply["v"], (*batch, key, depth), apply.time), [apply])
    column = key - query - offsets.start
    found = reading.match(Element(apply["p"], (*batch, query, column), apply.time), band=offsets)
    if not (found and (softmax := reading.softmax)) or softmax.position != column:
        return None
    if size_of_loop(softmax.loop) != len(offsets) or not keeps_zero(found.weights):
        return None
    off_the_ends = negation(in_range(query + softmax.loop + offsets.start, keys))
    for (offset, _), when in LogitReader(site, softmax.loop).read(softmax.logits).cases.items():
        if offset != -math.inf and not never(site.facts, off_the_ends, when):
            raise Decline("keys off the ends take part in the softmax, so the band ops stay", found.op)
    return found


def keeps_zero(term: Term) -> bool:
    """Whether it is zero wherever the softmax is."""
    if not isinstance(term, Pointwise):
        return is_literal_zero(term)
    if term.name in ("cast", "dropout", "nan_to_num", "neg", "div"):
        return keeps_zero(term.operands[0])
    if term.name == "where":
        return all(map(keeps_zero, term.operands[1:]))
    return term.name == "softmax" or (term.name == "mul" and any(map(keeps_zero, term.operands)))


def _of_sdpa(site: Site, op: Op) -> Match | None:
    if (found := sdpa_operands(site, op)) is None or not found.row[-1].axes:
        return None
    query = found.row[-1]
    inliner, dtype, wide = Inliner(site, query, found.key), found.root.dtype, wide_dtype(found.root.dtype)
    factors = found.q, before_repeats(site, found.k)
    scores = Reduce((found.depth,), Pointwise("mul", factors, dtype), wide, True)
    logits: Term = Pointwise("mul", (scores, Number(found.scale)), wide)
    hidden, mask = constant(-math.inf, wide), found.mask and inliner.inline(found.mask)
    if found.mask and mask and found.mask.dtype == torch.bool:
        logits = where(mask, logits, hidden, wide)
    elif mask:  # autocast rounds the mask too, and fp32's minimum becomes -inf
        mask = Pointwise("cast", (mask,), dtype) if op.mode.autocast else mask
        logits = Pointwise("add", (logits, mask), wide)
    if op["is_causal"]:
        logits = where(inliner.condition(not_negative(query - found.key)), logits, hidden, wide)
    weights: Term = Pointwise("softmax", (), wide)
    row, drops = (*found.row, found.key), not site.facts.is_zero(op["dropout_p"])
    if drops:
        _require_drawable(site, op, op["dropout_p"], op.first.fake.new_empty(1))
        if not set(axes_in(found.row)) <= {*found.q.axes, *found.k.axes}:
            raise Decline("entries of its batch share their dropout", op)
        every = replace(site.value, shape=(*site.value.shape[:-1], size_of(op["key"].shape[-2])))
        weights = _dropped(weights, Element(every, row, op.time), op["dropout_p"], wide)
    values = before_repeats(site, found.v)
    match = Match(found.root, inliner, op, row, values, wide, logits, weights, found.mask)
    return replace(match, sdpa_mask=mask, dropout=op if drops else None, ops=[op])

"""Lays out the operands of an attention as `[batch, heads, length, depth]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Axis, axes_in
from fxfuse.ir.terms import Element
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.rules.attention.endings import Attention
from fxfuse.passes.rules.attention.scores import Bias, Scores
from fxfuse.passes.site import Site

Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class AttentionOperands:
    """Made after the last lifting step. `group` tells apart the query heads that share a key head."""

    scores: Scores
    values: Element | None
    batch: Axes
    heads: Axes
    group: Axes
    queries: Axes
    keys: Axes
    depth: Axes
    value_depth: Axes
    result_dtype: torch.dtype

    @property
    def rows(self) -> list[Axes]:
        return [self.batch, self.heads + self.group, self.queries]

    @property
    def dtype(self) -> torch.dtype:
        return torch.promote_types(self.scores.dtype, self.result_dtype)

    def q(self, emit: Emitter) -> Tensor:
        """Times all of the scale but its constant."""
        groups, scale = [*self.rows, self.depth], self.scores.scale
        q = _as(emit.grouped(self.scores.q, groups), self.scores.dtype)
        return _as(_times_variables(emit, q, scale, groups), self.dtype)

    def k(self, emit: Emitter, for_each_query_head: bool = False) -> Tensor:
        k = emit.grouped(self.scores.k, [*self._key_rows(for_each_query_head), self.depth])
        return _as(_as(k, self.scores.dtype), self.dtype)

    def v(self, emit: Emitter, for_each_query_head: bool = False) -> Tensor:
        assert self.values is not None
        v = emit.grouped(self.values, [*self._key_rows(for_each_query_head), self.value_depth])
        return _as(_as(v, self.result_dtype), self.dtype)

    def bias(
        self,
        emit: Emitter,
        biases: Sequence[Bias],
        keys: Axes,
        dtype: torch.dtype,
        picked: Callable[[Tensor], Tensor] = lambda whole: whole,
    ) -> Tensor:
        """The sum of what is picked from each as `[batch, heads, queries, keys]`."""
        groups = [*self.rows, keys]
        terms = []
        for bias in biases:
            term = _as(picked(emit.grouped(bias.element, groups)), dtype)
            term = _times_variables(emit, term, bias.scale, groups)
            terms.append(_as(term if bias.scale.scale == 1 else term * bias.scale.scale, dtype))
        return reduce(torch.add, terms)

    def result(self, emit: Emitter, tensor: Tensor) -> Labeled:
        last = self.keys if self.values is None else self.value_depth
        return emit.ungrouped(tensor, [*self.rows, last]).to(self.result_dtype)

    def _key_rows(self, for_each_query_head: bool) -> list[Axes]:
        return [self.batch, self.heads + self.group * for_each_query_head, self.keys]


def _as(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _times_variables(emit: Emitter, tensor: Tensor, scale: Product, groups: list[Axes]) -> Tensor:
    for element in (*scale.factors, *scale.divisors):
        other = emit.grouped(element, [*groups[:-1], ()] if element.axes else [])
        tensor = tensor * other if any(element is x for x in scale.factors) else tensor / other
    return Product(symbolic=scale.symbolic).scaled(emit, tensor)


def before_repeats(site: Site, element: Element) -> Element:
    """Keys or values as they were before each head was repeated for a group of query heads."""
    return Expander(site).narrowest(element).factors[0]


def operands_of(
    site: Site, attention: Attention, scores: Scores, values: Element | None, queries: Axes | None = None
) -> AttentionOperands:
    """Without `queries`, they are all that the keys and values do not vary with."""
    keys, row = axes_in([attention.key]), axes_in(attention.row)
    keyed = {*scores.k.axes, *(values.axes if values else ())}
    if queries is None:
        queries = tuple(axis for axis in row if axis not in keyed)
    if not keyed.isdisjoint(queries):
        raise Decline("the keys or values differ from query to query", attention.op)
    tensors = [*scores.scale.factors, *scores.scale.divisors]
    require_views(site, attention, [scores.q, scores.k, *tensors, *([values] if values else [])])
    if tensors and scores.dtype == torch.float16:
        raise Decline(
            "moving a tensor's scale from the scores to the queries may overflow fp16", attention.op
        )
    shared = tuple(axis for axis in row if axis in keyed)
    group = tuple(axis for axis in row if axis not in keyed and axis not in queries)
    heads = shared[-1:] if len(shared) > 1 or not group else ()
    value_depth = tuple(axis for axis in attention.root.axes if axis not in row and axis not in keys)
    return AttentionOperands(
        scores,
        values,
        shared[: len(shared) - len(heads)],
        heads,
        group,
        queries,
        keys,
        axes_in(scores.depth),
        value_depth,
        attention.root.dtype,
    )


def require_views(site: Site, attention: Attention, elements: Sequence[Element]) -> None:
    """An element that was read through a pad may lie outside its tensor."""
    for element in elements:
        if not element.is_plain or not all(map(site.facts.within, element.index, element.value.shape)):
            raise Decline("the scores or their mask are padded or rearranged on the way", attention.op)

"""Finds the softmax of an attention from its end: a product with the values, SDPA, or the weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from fxfuse.internals.symbols import expression_of
from fxfuse.ir.conditions import FALSE, TRUE, Condition, any_of, negation, not_negative
from fxfuse.ir.index import Index, axes_in, radix_axes
from fxfuse.ir.sizes import product, quotient
from fxfuse.ir.terms import AlongAxis, Choice, Element, Number, Pointwise, Reduce, Term, is_sum
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.algebra.product import product_of
from fxfuse.passes.algebra.sources import source_of_value
from fxfuse.passes.lift.band_scores import BAND_APPLY
from fxfuse.passes.lift.masks import Masks
from fxfuse.passes.lift.origins import MOVES, producer, values_behind
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.reductions import SOFTMAXES
from fxfuse.passes.lift.request import Request, replaced
from fxfuse.passes.rules.attention.logits import HIDDEN, Addend, LogitReader, Logits, before_shift
from fxfuse.passes.site import Site

SDPA = "scaled_dot_product_attention"
PRODUCTS = SDPA, BAND_APPLY, *MATMULS
WEIGHTS = *SOFTMAXES, "exp"  # the ops that may turn logits into weights
_DROPOUT, _NAN_TO_NUM = "dropout", "nan_to_num"  # an idle dropout is no op at all
_ON_WEIGHTS = (_DROPOUT, _NAN_TO_NUM, "masked_fill", "where")


@dataclass(frozen=True)
class Attention:
    """`root` is the sum over `key` of `softmax(logits) * values`, or the softmax if there are no values."""

    root: Element
    op: Op  # the softmax, or SDPA
    row: tuple[Index, ...]  # the index of the weights, but for the key
    key: Index
    logits: Logits
    values: Element | None = None
    weights: Element | None = None  # what the values are multiplied by
    after: tuple[Op, ...] = ()  # from the softmax to the root
    drops: bool = False
    zeroed: Condition = FALSE  # where the weights are set to zero after the softmax
    clears_nan: bool = False
    band_apply: Op | None = None  # the product with the values, if the weights are a band already

    @property
    def is_sdpa(self) -> bool:
        return self.op.name == SDPA


def since_products(values: Iterable[Value], time: int) -> Iterator[tuple[Value, Op | None]]:
    """The values and those behind them, back to the nearest products."""
    return values_behind(values, time, lambda _, op: bool(op.name) and op.name not in PRODUCTS)


def attention_at(site: Site, needs_values: bool = False) -> Attention | None:
    op = site.value.op
    if op is None or op not in site.ops or site.value.is_view or 0 in site.value.shape:
        return None
    if not site.value.dtype.is_floating_point:
        return None
    if op.name == SDPA:
        return _sdpa(site, op)
    if op.name in SOFTMAXES and not needs_values:
        root = site.root()
        return _softmax(site, root, root, op)
    return _weighted_values(site, op) if op.name in MATMULS else None


def _softmax(site: Site, root: Element, weights: Element, op: Op) -> Attention | None:
    term = site.reader.define(weights)
    if not isinstance(term, AlongAxis) or not holds(weights.dtype, op.first.dtype):
        return None
    dim, (key,) = op["dim"] % len(weights.index), term.position
    row, axes = replaced(weights.index, dim), radix_axes(key)
    if (
        not axes
        or product(axis.size for axis in axes) != op.first.shape[dim]
        or set(axes) & set(axes_in(row))
    ):
        return None
    element, shift = before_shift(site, term.own_input(), dim)
    logits = LogitReader(site, key).read(element)
    return Attention(root, op, row, key, replace(logits, ops=logits.ops + shift))


def _weighted_values(site: Site, op: Op) -> Attention | None:
    sources = [source_of_value(site, value, op.time, op).name for value in op.reads]
    if len(sources) != 2 or not any(name in (*SOFTMAXES, *_ON_WEIGHTS) for name in sources):
        return None
    root = site.root()
    total = site.reader.define(root)
    if not is_sum(total) or not (factors := product_of(total)) or len(factors.factors) != 2:
        return None
    for weights, values in (factors.factors, factors.factors[::-1]):
        found = back_to_softmax(site, root, weights)
        if found and set(total.axes) == set(found.key.axes):
            return replace(found, values=values, weights=weights, after=(*found.after, op))
    return None


def back_to_softmax(site: Site, root: Element, element: Element) -> Attention | None:
    """Through moves, dropout, masks of zeros, and casts that are no narrower than the result."""
    op = producer(element.value, element.time)
    if op is None or not site.reader.may_look_through(op, element) or not holds(element.dtype, root.dtype):
        return None
    if op.name in SOFTMAXES:
        return _softmax(site, root, element, op)
    term: Term | None = None
    if op.name == _DROPOUT or (op.name == _NAN_TO_NUM and not op["nan"]):
        term = Element(op.first, element.index, op.time) if op.result is element.value else None
    elif op.name in (*MOVES, *CASTS, *_ON_WEIGHTS):
        term = site.reader.define(element)
    term, zeroed = _unless_zero(site, term) if isinstance(term, Choice) else (term, FALSE)
    if isinstance(term, Pointwise) and term.name == "cast":
        term = term.operands[0]
    found = back_to_softmax(site, root, term) if isinstance(term, Element) else None
    return found and replace(
        found,
        after=(*found.after, op),
        drops=found.drops or op.name == _DROPOUT,
        zeroed=any_of([found.zeroed, zeroed]),
        clears_nan=found.clears_nan or op.name == _NAN_TO_NUM,
    )


def _unless_zero(site: Site, choice: Choice) -> tuple[Term | None, Condition]:
    masks = Masks(site.mode, site.facts)
    if masks.levels(choice.then) == {0: TRUE}:
        return choice.otherwise, masks.condition(choice.condition)
    if masks.levels(choice.otherwise) == {0: TRUE}:
        return choice.then, negation(masks.condition(choice.condition))
    return None, FALSE


class SdpaOperands(NamedTuple):
    root: Element
    row: tuple[Index, ...]
    key: Index
    depth: Index
    q: Element
    k: Element
    v: Element
    mask: Element | None
    scale: Any


def sdpa_operands(site: Site, op: Op) -> SdpaOperands | None:
    q, k, v, mask = (op[name] for name in ("query", "key", "value", "attn_mask"))
    if any(0 in x.shape for x in op.reads) or k.shape[-2] == 1:
        return None
    root = site.root()
    *batch, query, column = root.index
    key, depth = Index.over(k.shape[-2]), Index.over(q.shape[-1])
    request = Request(op, site.value, root.index, op.time, site.facts)

    def keyed(value: Value, last: Index) -> Element | None:
        if not op["enable_gqa"] or value.ndim < 3:
            return request.broadcast(value, [*batch, key, last])
        group = quotient(site.value.shape[-3], value.shape[-3])
        return group and request.broadcast(value, [*batch[:-1], batch[-1].divmod(group)[0], key, last])

    keys, values = keyed(k, depth), keyed(v, column)
    if keys is None or values is None:
        return None
    scale = site.facts.pin(q.shape[-1]) ** -0.5 if op["scale"] is None else op["scale"]
    queries, pairs = (
        request.broadcast(q, [*batch, query, depth]),
        mask and request.broadcast(mask, [*batch, query, key]),
    )
    return SdpaOperands(root, (*batch, query), key, depth, queries, keys, values, pairs, scale)


def _sdpa(site: Site, op: Op) -> Attention | None:
    found = sdpa_operands(site, op) if op["attn_mask"] else None
    scale = found and product_of(Number(found.scale))
    if not (found and found.mask and scale and scale.is_usable):
        return None
    root, row, key, depth, q, k, values, _, _ = found
    dot = Pointwise("mul", (q, k), root.dtype)
    scores = Logits((Addend(Reduce((depth,), dot, root.dtype, is_matmul=True), scale),))
    reader, element, mask, query = LogitReader(site, key), found.mask, found.mask.value, row[-1]
    logits: Logits | None
    if mask.dtype == torch.bool:
        logits = scores.filled(negation(reader.masks.condition(element)), HIDDEN)
    else:  # autocast rounds the mask too, and fp32's minimum becomes -inf
        logits = scores.plus(reader.read(element).to(root.dtype if op.mode.autocast else mask.dtype))
    if logits is None:
        return None
    if op["is_causal"]:
        logits = logits.filled(not_negative(key - query - 1), HIDDEN)
    drops = expression_of(op["dropout_p"]) != 0
    return Attention(root, op, row, key, logits, values, drops=drops)

"""Tells the product of queries and keys from the other terms of the logits."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fxfuse.ir.index import Index
from fxfuse.ir.terms import Element, Pointwise, Reduce
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import DTYPES
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.poles import may_be_zero
from fxfuse.passes.algebra.product import Product, product_of
from fxfuse.passes.algebra.readers import other_reader
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.pointwise import SCALINGS
from fxfuse.passes.rules.attention.endings import Attention
from fxfuse.passes.rules.attention.logits import Addend, LogitReader
from fxfuse.passes.site import Site


@dataclass(frozen=True)
class Scores:
    """`scale * sum over depth of q * k`, and with a cap, `cap * tanh` of that."""

    q: Element
    k: Element
    depth: tuple[Index, ...]
    scale: Product
    dtype: torch.dtype
    cap: Product | None = None
    ops: tuple[Op, ...] = ()  # those below the cap


@dataclass(frozen=True)
class Bias:
    element: Element
    scale: Product


def scores_and_biases(site: Site, attention: Attention) -> tuple[Scores, list[Bias]] | None:
    found = [_scores(site, attention.key, addend) for addend in attention.logits.addends]
    products = [scores for scores in found if scores]
    rest = [addend for addend, scores in zip(attention.logits.addends, found) if not scores]
    biases = [Bias(addend.core, addend.scale) for addend in rest if isinstance(addend.core, Element)]
    return (products[0], biases) if len(products) == 1 and len(biases) == len(rest) else None


def _scores(site: Site, key: Index, addend: Addend) -> Scores | None:
    core = addend.core
    if isinstance(core, Element):
        return _capped(site, key, core, addend.scale)
    found = product_behind(site, core)
    if found is None or len(found.factors) != 2 or found.divisors or core.dtype not in DTYPES:
        return None
    for q, k in (found.factors, found.factors[::-1]):
        if set(key.axes).isdisjoint(q.axes) and set(key.axes) <= set(k.axes):
            scale = addend.scale.times(replace(found, factors=(), loops=()))
            return Scores(q, k, found.loops, scale, core.dtype, ops=found.ops)
    return None


def product_behind(site: Site, total: Reduce) -> Product | None:
    if not isinstance(total.body, Element):
        return product_of(total)
    body = Expander(site).step(total.body)
    return body and body.times(Product(loops=total.loops))


def _capped(site: Site, key: Index, element: Element, cap: Product) -> Scores | None:
    op = producer(element.value, element.time)
    term = site.reader.define(element) if op and op.name == "tanh" else None
    if not (op and isinstance(term, Pointwise)) or cap.factors or cap.divisors:
        return None
    (operand,) = term.operands
    assert isinstance(operand, Element)
    inner = LogitReader(site, key, under_cap=True).read(operand)
    scores = _scores(site, key, inner.addends[0]) if len(inner.addends) == 1 and not inner.is_masked else None
    if scores is None or scores.cap:
        return None
    if any(may_be_zero(x.value, x.time) for x in scores.scale.divisors):
        return None  # tanh makes 1 of an infinite score, but infinite queries would give NaN
    return replace(scores, cap=cap, ops=(*scores.ops, *inner.ops, op))


def with_scalings(site: Site, scores: Scores) -> Scores:
    """Moves a number that multiplies q or k into the scale, which saves a pass over them."""
    q, k = (_before_scaling(site, element, scores.dtype) for element in (scores.q, scores.k))
    scale = scores.scale.times(Product(scale=q.scale * k.scale))
    return replace(scores, q=q.factors[0], k=k.factors[0], scale=scale, ops=scores.ops + q.ops + k.ops)


def _before_scaling(site: Site, element: Element, dtype: torch.dtype) -> Product:
    expander = Expander(site)
    found = expander.step(element) if expander.source(element).name in SCALINGS else None
    if not found or len(found.factors) != 1 or found.divisors or found.symbolic:
        return Product((element,))
    return found if found.factors[0].dtype == element.dtype == dtype else Product((element,))


def reader_of_scores(site: Site, attention: Attention, scores: Scores) -> Op | None:
    """An op that would keep the scores alive, or any tensor on their way to the softmax."""
    own = {*scores.ops, *attention.logits.ops}
    return other_reader(site, own, {attention.op}) if not attention.is_sdpa else None


def reader_of_weights(site: Site, attention: Attention) -> Op | None:
    """Besides the product with the values."""
    if attention.weights is None:
        return None
    return other_reader(site, {attention.op, *attention.after[:-1]}, {attention.after[-1]})

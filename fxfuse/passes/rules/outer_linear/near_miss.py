"""Finds what stands between an outer product and a linear layer, for the report."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.terms import Element, Pointwise, Term
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.algebra.expander import PRODUCTS, Expander
from fxfuse.passes.algebra.product import Product, product_of
from fxfuse.passes.algebra.readers import other_reader
from fxfuse.passes.algebra.sources import rounds_on_purpose
from fxfuse.passes.lift.origins import is_move, producer
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.rules.outer_linear.roles import roles_of
from fxfuse.passes.site import Site, describe

_MOST_STEPS = 24


def obstacle(expander: Expander, root: Element) -> str | None:
    """Why the layer that gives `root` cannot take in the outer product under it, if there is one."""
    site = expander.site
    layer = _product_in(site.reader.define(site.reader.follow(root)))
    for place, factor in enumerate(layer.factors if layer else ()):
        outer, between = _product_under(site, factor)
        if layer and outer:
            weights = layer.times(Product(), place).factors
            if (roles := roles_of(layer.times(outer, place), weights)) and roles.is_full:
                return _reason(site, between)
    return None


def _product_in(term: Term | None) -> Product | None:
    if isinstance(term, Pointwise) and term.name == "add":
        term = term.operands[0]
    return product_of(term) if term else None


def _product_under(site: Site, element: Element) -> tuple[Product | None, list[Op]]:
    """Passes every op that keeps the shape, whatever it computes. Also gives those ops, latest first."""
    passed: list[Op] = []
    while len(passed) < _MOST_STEPS and (op := producer(element.value, element.time)):
        passed.append(op)
        term = site.reader.define(element) if op.name in PRODUCTS or is_move(op) else None
        product = term and product_of(term)
        widest = [x for x in product.factors if set(x.axes) >= set(element.axes)] if product else []
        same = [value for value in op.reads if value.shape == element.value.shape]
        if product and not widest:
            return product, passed
        if op.written and not element.value.is_view:
            element = replace(element, time=op.time)
        elif widest or same:
            element = widest[0] if widest else Element(same[0], element.index, op.time)
        else:
            break
    return None, passed


def _reason(site: Site, ops: list[Op]) -> str | None:
    for op in reversed(ops):
        if op.name in CASTS and rounds_on_purpose(op):
            return f"the cast to {op.result.dtype} rounds the outer product on purpose"
        if not (op.name in PRODUCTS or is_move(op)):
            return f"{describe(op)} lies between the outer product and the linear layer, and needs all of it"
        if not holds(op.result.dtype, site.value.dtype):
            return f"the outer product is rounded to {op.result.dtype} before a wider linear layer"
    reader = other_reader(site, ops, site.ops)
    return f"the outer product is also read by {describe(reader)}" if reader else None

"""Fuses an outer product into the linear layer that reads it."""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fxfuse.errors import MemoryBudgetError
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import axes_in
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import DTYPES, wide_dtype
from fxfuse.kernels.outer_linear.design import Sizes, design_for
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.algebra.expander import PRODUCTS, Expander
from fxfuse.passes.algebra.onward import is_better_merged
from fxfuse.passes.algebra.poles import moved_poles
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.sources import TOTALS, Source, source_of_value, sources_of
from fxfuse.passes.lift.assembly import JOINS
from fxfuse.passes.lift.pointwise import CASTS, SUMS
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.views import RESHAPES
from fxfuse.passes.rules.outer_linear.descent import chunks_of
from fxfuse.passes.rules.outer_linear.fusion import Fusion, fusion_of
from fxfuse.passes.rules.outer_linear.near_miss import obstacle
from fxfuse.passes.site import Proposal, Site
from fxfuse.planner.design import Design

_ROOTS = PRODUCTS | {*SUMS, *JOINS, "copy"}
_DEPTH = 10
# An outer product that stays in a CPU's cache is quicker as written than its bytes suggest.
_CACHED_BYTES, _MARGIN_IF_CACHED = 32 * 2**20, 1.6


def outer_linear(site: Site) -> Proposal | None:
    if site.value.dtype not in DTYPES or not any(op.name in _ROOTS for op in site.ops):
        return None
    source = source_of_value(site, site.value, site.flow.times[site.node].stop, None)
    if not _may_be_layer(site, source, _DEPTH):
        return None
    root, expander = site.root(), Expander(site)
    chunks = chunks_of(expander, root)
    fusion = fusion_of(expander, chunks, root.index) if chunks else None
    if fusion is None:
        if source.name in TOTALS and (reason := obstacle(expander, root)):
            raise Decline(reason)
        return None
    if _is_factored_weight(fusion, root) or not (chunks[1:] or chunks[0].after.is_one):
        return None
    ops = {op for chunk in chunks for op in chunk.ops}
    layer = max((op for op in ops if op.name in TOTALS), key=lambda op: op.time)
    dtype, before = _work_dtype(expander, fusion, ops), cost_as_written(site, ops)
    turns = _turns(fusion, ops)
    try:
        design = _design(site, fusion, dtype, turns if before.saved_bytes else 1)
    except MemoryBudgetError:  # the planner may still meet the budget
        return None
    after = design.cost
    if is_better_merged(site, after):
        return None
    site.sweep.considered.update(ops)
    site.require_gain(before.repeated(turns), after.repeated(turns), layer)
    poles = moved_poles(site, [chunk.product for chunk in chunks], ops)
    summary = "an outer product and its linear layer" + f", in {len(chunks)} chunks," * bool(chunks[1:])
    return Proposal(
        root,
        lambda emit: fusion.build(emit.amended(poles.as_nan), dtype, site.options).to(root.dtype),
        f"{summary} as outer_linear",
        design.name,
        before,
        after,
        layer,
    )


def _may_be_layer(site: Site, source: Source, depth: int, is_term: bool = False) -> bool:
    """From names and sizes alone, since lifting every layer of a model would be slow."""
    if source.op is None or source.other_reader or source.name not in _ROOTS or not depth:
        return False
    inner = sources_of(site, source.op)
    if source.name == "copy":
        return _may_be_layer(site, inner[-1], depth - 1, is_term)
    if source.name not in MATMULS and not _broadcasts(source.op):
        return any(_may_be_layer(site, x, depth - 1, is_term or source.name in SUMS) for x in inner[:2])
    if source.name == "einsum" and len(inner) > 2:
        return True
    # A matmul sums two dims only if a reshape merged them, or a loop runs over one.
    is_merged = is_term or source.name in ("einsum", "tensordot") or source.name not in MATMULS
    return any(_may_be_outer(site, each, is_merged, _DEPTH) for each in inner)


def _may_be_outer(site: Site, source: Source, is_merged: bool, depth: int) -> bool:
    op = source.op
    if op is None or not op.reads or op.name in ("linear", "addmm") or not depth:
        return False
    is_merged = is_merged or any(move.name in RESHAPES for move in source.moves)
    if op.name in MATMULS or _broadcasts(op):
        return is_merged
    largest = max(op.reads, key=lambda value: site.facts.example(math.prod(value.shape)))
    return _may_be_outer(site, source_of_value(site, largest, op.time, op), is_merged, depth - 1)


def _broadcasts(op: Op) -> bool:
    """Whether it multiplies two tensors into a larger one."""
    if op.name not in ("mul", "multiply") or len(op.reads) != 2:
        return False
    return all(value.shape != op.result.shape or 0 in value.fake.stride() for value in op.reads)


def _is_factored_weight(fusion: Fusion, root: Element) -> bool:
    """A Kronecker or tensor-train weight makes the same network, and the planner does better on it."""
    z, weight = fusion.output["z"], fusion.chunks[0].operands["weight"].factors[0]
    is_parameter = isinstance(weight.value.storage.values[0].fake, torch.nn.Parameter)
    return bool(z) and axes_in(root.index)[-1] not in z and not is_parameter


def _turns(fusion: Fusion, ops: set[Op]) -> int:
    """How often a loop applies this weight, if its chunks cannot be one call. Each saves its own product."""
    weight = fusion.chunks[0].operands["weight"].factors[0].value
    layers = [op for op in weight.storage.uses() if op.name in MATMULS]
    return max(len(layers) // max(sum(op in ops for op in layers), 1), 1)


def _work_dtype(expander: Expander, fusion: Fusion, ops: set[Op]) -> torch.dtype:
    dtype, work = expander.dtype, expander.work_dtype(Product(ops=tuple(ops)))
    operands = [chunk.operands[name] for chunk in fusion.chunks for name in ("a", "b", "weight")]
    if dtype == torch.float16:  # a sum or a factor that the original kept in range may overflow
        is_moved = any(op.name == "mean" for op in ops) or any(x.divisors or x.factors[1:] for x in operands)
        return wide_dtype(work) if is_moved else work
    is_exact = all(_was(expander, factor, dtype) for operand in operands for factor in operand.factors)
    return dtype if dtype == torch.bfloat16 and is_exact else work


def _was(expander: Expander, element: Element, dtype: torch.dtype) -> bool:
    casts = [move for move in expander.source(element).moves if move.name in CASTS]
    return dtype in (element.dtype, *(cast.first.dtype for cast in casts))


def _design(site: Site, fusion: Fusion, dtype: torch.dtype, turns: int) -> Design:
    """Of one call. The original would keep the products of so many turns at once."""
    sizes = Sizes._make(
        sum(site.count(x.axes(role)) for x in (fusion.chunks if role == fusion.cut else fusion.chunks[:1]))
        for role in "nijmcez"
    )
    budget, trains = site.options.memory_budget, site.needs_grad(site.value)
    design = design_for(sizes, dtype, site.machine, site.planned_kernels, budget, trains=trains)
    outer_bytes = sizes.batch * sizes.i * sizes.j * sizes.c * sizes.e * dtype.itemsize
    if site.machine.on_gpu or turns * outer_bytes >= _CACHED_BYTES:
        return design
    return replace(design, cost=replace(design.cost, seconds=design.cost.seconds * _MARGIN_IF_CACHED))

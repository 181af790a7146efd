"""What an attention costs as written."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.sizes import product
from fxfuse.kernels.attention.design import AttentionSizes, flash_cost, softmax_cost
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.rules.attention.endings import Attention
from fxfuse.passes.rules.attention.operands import AttentionOperands
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, loop_cost


def as_written(site: Site, attention: Attention, operands: AttentionOperands) -> Cost:
    """A mask is often shared by many layers, so making it is left out."""
    scores = count_scores(site, operands, site.count(operands.keys))
    if not attention.is_sdpa:
        ops = (*operands.scores.ops, *attention.logits.ops, attention.op, *attention.after)
        return cost_as_written(site, ops) + softmax_cost(site.machine, scores)
    mask = attention.op["attn_mask"]
    size = site.facts.example(product(mask.shape)) * operands.dtype.itemsize  # booleans become numbers
    reading = loop_cost(site.machine, scores * operands.dtype.itemsize, size)
    attending = flash_cost(site.machine, sizes_of(site, operands))
    if site.mode.grad and mask.fake.requires_grad:  # its gradient is as large as the scores
        reading = reading.with_gradients(3)
    return attending + replace(reading, temporary_bytes=size, scratch_bytes=size)


def count_scores(site: Site, operands: AttentionOperands, keys_per_query: int) -> int:
    return site.count(axis for axes in operands.rows for axis in axes) * keys_per_query


def sizes_of(site: Site, operands: AttentionOperands) -> AttentionSizes:
    heads = operands.batch + operands.heads + operands.group
    groups = heads, operands.queries, operands.keys, operands.depth, operands.value_depth
    return AttentionSizes._make((*map(site.count, groups), operands.dtype, site.needs_grad(site.value)))

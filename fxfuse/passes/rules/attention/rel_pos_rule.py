"""Turns attention with a term for each row and column of a grid of keys into `rel_pos_attention`."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

import torch

from fxfuse.ir.conditions import FALSE
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import axes_in
from fxfuse.kernels.rel_pos.design import attention_design
from fxfuse.kernels.rel_pos.op import rel_pos_attention
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.rules.attention.cost import as_written, sizes_of
from fxfuse.passes.rules.attention.endings import Attention, attention_at
from fxfuse.passes.rules.attention.operands import before_repeats, operands_of, require_views
from fxfuse.passes.rules.attention.rel_pos_bias import biased_scores, grid_of
from fxfuse.passes.rules.attention.scores import (
    Scores,
    reader_of_scores,
    reader_of_weights,
    scores_and_biases,
    with_scalings,
)
from fxfuse.passes.site import Proposal, Site, describe


def rel_pos(site: Site) -> Proposal | None:
    if any(op.name == "add" for op in site.ops):
        return biased_scores(site)
    attention = attention_at(site, needs_values=True)
    found = attention and scores_and_biases(site, attention)
    if not attention or not attention.values or not found:
        return None
    scores, biases = found
    elements = [bias.element for bias in biases]
    if not grid_of(site, axes_in([attention.key]), elements):
        return None
    if obstacle := _obstacle(site, attention, scores):
        raise Decline(f"{obstacle}, so the scores are still built", attention.op)
    scores = with_scalings(site, scores)
    scores = replace(scores, k=before_repeats(site, scores.k))
    operands = operands_of(site, attention, scores, before_repeats(site, attention.values))
    require_views(
        site, attention, [x for b in biases for x in (b.element, *b.scale.factors, *b.scale.divisors)]
    )
    grid = grid_of(site, operands.keys, elements)  # the last steps may have split an axis
    assert grid is not None
    dtypes = [] if attention.is_sdpa and site.mode.autocast else [element.dtype for element in elements]
    dtype, kernels = reduce(torch.promote_types, dtypes, operands.dtype), site.options.kernels
    before = as_written(site, attention, operands)
    design = attention_design(
        sizes_of(site, operands)._replace(dtype=dtype), site.machine, site.planned_kernels
    )
    site.require_gain(before, design.cost)

    def build(emit: Emitter) -> Labeled:
        rows = [bias for bias in biases if set(bias.element.axes).isdisjoint(grid.columns)]
        columns = [bias for bias in biases if not set(bias.element.axes).isdisjoint(grid.columns)]
        result = rel_pos_attention(
            operands.q(emit).to(dtype),
            operands.k(emit).to(dtype),
            operands.v(emit).to(dtype),
            operands.bias(emit, rows, grid.rows, dtype),
            operands.bias(emit, columns, grid.columns, dtype),
            scale=float(scores.scale.scale),
            kernels=kernels,
        )
        return operands.result(emit, result)

    summary = f"attention with {grid.describe(site)}"
    return Proposal(attention.root, build, summary, design.name, before, design.cost, attention.op)


def _obstacle(site: Site, attention: Attention, scores: Scores) -> str | None:
    if attention.drops:
        return "dropout is active"
    if attention.logits.is_masked or attention.zeroed != FALSE or attention.clears_nan:
        return "the scores or the weights are also masked"
    if scores.cap:
        return "the scores are capped by tanh"
    if reader := reader_of_weights(site, attention):
        return f"{describe(reader)} reads the weights"
    reader = reader_of_scores(site, attention, scores)
    return f"{describe(reader)} also reads the scores" if reader else None

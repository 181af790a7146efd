"""Turns attention under a band mask into `window_attention`."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from fxfuse.ir.findings import Decline
from fxfuse.ir.index import axes_in
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.kernels.attention.design import head_obstacle
from fxfuse.kernels.attention.reference import for_each_query_head
from fxfuse.kernels.window_attention.causal import causal_sdpa
from fxfuse.kernels.window_attention.design import CAUSAL_SDPA, design_for
from fxfuse.kernels.window_attention.op import HEADS_INSIDE, checked
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.layout import memory_order
from fxfuse.passes.lift.band_scores import BAND_APPLY
from fxfuse.passes.rules.attention.banded import with_band_ops
from fxfuse.passes.rules.attention.cost import as_written, count_scores, sizes_of
from fxfuse.passes.rules.attention.endings import Attention, attention_at
from fxfuse.passes.rules.attention.operands import AttentionOperands, before_repeats, operands_of
from fxfuse.passes.rules.attention.over_band import attention_over_band, has_band_scores
from fxfuse.passes.rules.attention.scores import (
    Bias,
    Scores,
    reader_of_scores,
    reader_of_weights,
    scores_and_biases,
    with_scalings,
)
from fxfuse.passes.rules.attention.window import WindowMask, has_positions, window_of
from fxfuse.passes.site import Proposal, Site, describe
from fxfuse.planner.cost import holding


def window_attention(site: Site) -> Proposal | None:
    attention = attention_at(site)
    if attention and has_band_scores(attention):
        return None  # `band_attention` starts from the product with the values
    found = attention and scores_and_biases(site, attention)
    if attention and not found and has_positions(attention) and _has_escaped(attention):
        raise Decline("other code also reads the scores, so they would still be built", attention.op)
    if not attention or not found:
        return None
    scores, biases = found
    if not has_positions(attention):
        return None
    if reader := reader_of_scores(site, attention, scores):
        raise Decline(f"{describe(reader)} also reads the scores, so they would still be built", attention.op)
    obstacle = _obstacle(attention, scores, biases, reader_of_weights(site, attention))
    if (attention.drops or biases) and obstacle and _is_left_to_attention(site, attention):
        return None
    operands, window = _proved(site, attention, scores if obstacle else with_scalings(site, scores))
    if obstacle:
        return with_band_ops(site, attention, operands, window, biases, obstacle)
    site.sweep.considered.add(attention.op)
    return _fused(site, attention, operands, window)


def band_attention(site: Site) -> Proposal | None:
    """For the band ops that the band rule has put in, or that the user calls."""
    apply = site.ops[-1]
    found = attention_over_band(site, apply) if apply.name == BAND_APPLY else None
    if found is None:
        return None
    attention, scores = found
    if reader := reader_of_scores(site, attention, scores) or reader_of_weights(site, attention):
        reason = f"{describe(reader)} also reads the scores or the weights, so the band ops stay"
        raise Decline(reason, attention.op)
    depths = site.count(axes_in(scores.depth)), site.facts.example(site.value.shape[-1])
    if apply["kernels"] == "triton" and (obstacle := head_obstacle(*depths)):
        raise Decline(obstacle, attention.op)
    return _fused(site, attention, *_proved(site, attention, scores))


def _proved(site: Site, attention: Attention, scores: Scores) -> tuple[AttentionOperands, WindowMask]:
    scores = replace(scores, k=before_repeats(site, scores.k))
    values = attention.values and before_repeats(site, attention.values)
    window = window_of(site, attention, scores.dtype)
    return operands_of(site, attention, scores, values, window.band.queries), window


def _has_escaped(attention: Attention) -> bool:
    cores = (addend.core for addend in attention.logits.addends)
    return any(isinstance(core, Element) and core.value.escapes and core.value.op for core in cores)


def _is_left_to_attention(site: Site, attention: Attention) -> bool:
    """That rule builds neither the weights for a dropout nor a bias, as the band ops must."""
    return (
        "attention" not in site.options.disable
        and attention.values is not None
        and not reader_of_weights(site, attention)
    )


def _obstacle(attention: Attention, scores: Scores, biases: list[Bias], reader: Op | None) -> str | None:
    """Why the softmax must stay explicit."""
    if attention.drops:
        return "dropout is active"
    if reader or attention.values is None:
        return f"{describe(reader) if reader else 'other code'} reads the weights"
    if scores.cap:
        return "the scores are capped by tanh"
    return "a bias is added to the scores" if biases else None


def _fused(site: Site, attention: Attention, operands: AttentionOperands, window: WindowMask) -> Proposal:
    left, right, shift = window.reach(site, operands)
    example, step = site.facts.example, window.band.step
    kernels = attention.band_apply["kernels"] if attention.band_apply else site.options.kernels
    design = design_for(
        sizes_of(site, operands), example(left), example(right), site.machine, site.planned_kernels,
        dilation=step, shift=example(shift), padded=window.is_padded,
    )  # fmt: skip
    after = design.cost
    if attention.band_apply:  # they do the same products and store the band twice, so this always gains
        band = count_scores(site, operands, example(attention.band_apply["p"].shape[-1]))
        before = after + holding(2 * band * operands.dtype.itemsize)
    else:
        before = as_written(site, attention, operands)
        site.require_gain(before, after)

    def attended(emit: Emitter, v: Tensor) -> Tensor:
        q, scale = operands.q(emit), float(operands.scores.scale.scale)
        if calls_sdpa:
            return causal_sdpa(q, operands.k(emit), v, scale)
        k, padding = operands.k(emit), window.padding(emit, operands, q.device)
        reach = emit.size(left), emit.size(right), step, emit.size(shift)
        given = checked(q, k, v, padding, *reach, scale, window.blind or "zero", kernels)
        heads_inside = memory_order(q, site.sweep.symbols) == HEADS_INSIDE
        # The editor copies the result itself, where later code may write to it.
        return torch.ops.fxfuse.window_attention.default(*given, False, heads_inside)[0]

    def build(emit: Emitter) -> Labeled:
        result = attended(emit, v := operands.v(emit))
        if attention.clears_nan:  # a softmax gives a whole row of NaN or none, so zeros then meet the values
            cleared = (v.detach() * 0).sum(-2, keepdim=True)
            result = result.where(~result.isnan(), for_each_query_head(cleared, result))
        return operands.result(emit, result)

    # It must be causal for all sizes. SDPA has no second derivative, so eager lowering trains with the op.
    is_causal = window.band.first is None and window.band.last == 0
    calls_sdpa = (
        design.name == CAUSAL_SDPA and is_causal and (site.machine.fuses or not site.may_train(site.value))
    )
    summary = f"attention to {window.describe(site)}"
    return Proposal(attention.root, build, summary, design.name, before, after, attention.op)

"""What an attention costs as written, and as a flash kernel."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.sizes import product
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.rules.attention.endings import Attention
from fxfuse.passes.rules.attention.operands import AttentionOperands
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, loop_cost

_SOFTMAX_FLOPS = 24  # a loop does as many in the time that a softmax takes for one score
_FLASH_RATE = 0.75  # of a large matmul's
_FLASH_GRADIENTS = 2.5  # the backward computes the scores again
_CALLS = {False: 70, True: 4}  # an op's overhead in launches, by whether it is on a GPU


def as_written(site: Site, attention: Attention, operands: AttentionOperands) -> Cost:
    """A mask is often shared by many layers, so making it is left out."""
    scores = count_scores(site, operands, site.count(operands.keys))
    if not attention.is_sdpa:
        ops = (*operands.scores.ops, *attention.logits.ops, attention.op, *attention.after)
        return cost_as_written(site, ops) + softmax_cost(site, scores)
    mask = attention.op["attn_mask"]
    size = site.facts.example(product(mask.shape)) * operands.dtype.itemsize  # booleans become numbers
    reading = loop_cost(site.machine, scores * operands.dtype.itemsize, size)
    attending = _flash(site, operands, scores)
    if site.mode.grad and mask.fake.requires_grad:  # its gradient is as large as the scores
        reading = reading.with_gradients(3)
    return attending + replace(reading, temporary_bytes=size, scratch_bytes=size)


def flash_cost(site: Site, operands: AttentionOperands, keys_per_query: int) -> Cost:
    calls = Cost(_CALLS[site.machine.on_gpu] * site.machine.launch_seconds)
    scores = count_scores(site, operands, keys_per_query)
    return _flash(site, operands, scores) + calls.with_gradients(site.needs_grad(site.value))


def softmax_cost(site: Site, scores: int) -> Cost:
    return Cost(scores * _SOFTMAX_FLOPS / site.machine.loop_flops)


def count_scores(site: Site, operands: AttentionOperands, keys_per_query: int) -> int:
    return site.count(axis for axes in operands.rows for axis in axes) * keys_per_query


def _flash(site: Site, operands: AttentionOperands, scores: int) -> Cost:
    depth = site.count(operands.depth) + site.count(operands.value_depth)
    flops, machine = 2 * scores * depth, site.machine
    seconds = flops / (_FLASH_RATE * machine.matmul_rate(operands.dtype))
    softmax = softmax_cost(site, scores).seconds
    seconds = max(seconds, softmax / 4) if machine.on_gpu else seconds + softmax / 2
    seconds += 2 * count_scores(site, operands, depth) * operands.dtype.itemsize / machine.bandwidth
    return Cost(seconds * (1 + _FLASH_GRADIENTS * site.needs_grad(site.value)), flops)

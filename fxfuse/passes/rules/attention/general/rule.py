"""Rewrites any attention where that pays, and says why of each that it leaves."""

from __future__ import annotations

import contextlib
import functools
from dataclasses import replace

import torch

from fxfuse.ir.findings import Decline
from fxfuse.ir.program import Program, Schedule
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Gathered
from fxfuse.ir.values import Op
from fxfuse.kernels.stream.attention.choice import kernel_for
from fxfuse.kernels.stream.attention.design import BLOCKS, FLEX, FLEX_TILE, tile_for
from fxfuse.kernels.stream.attention.tiles import tile_bounds
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.lift.origins import values_behind
from fxfuse.passes.lift.pointwise import DIVIDES
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.reductions import SOFTMAXES
from fxfuse.passes.rules.attention.endings import PRODUCTS, SDPA, WEIGHTS, since_products
from fxfuse.passes.rules.attention.general.cost import Estimate
from fxfuse.passes.rules.attention.general.inlining import keyed_factor, terms_in
from fxfuse.passes.rules.attention.general.match import Match, also_read, match_at
from fxfuse.passes.rules.attention.general.program import ProgramWriter
from fxfuse.passes.site import Proposal, Site
from fxfuse.planner.blocks import block_bytes
from fxfuse.planner.choice import WORTH_SAVING_AT_NO_COST
from fxfuse.units import MIB, in_bytes

_LEAST_SCORES_BYTES = 2 * MIB
_OPERANDS = 4  # queries, keys, values and the result
_ENDS = *PRODUCTS, *DIVIDES


def early_attention(site: Site) -> Proposal | None:
    """The band rule would take windows in buckets apart. Other rules may mend what is declined here."""
    with contextlib.suppress(Decline):
        match = _match(site)
        if match and not (_gathers_relative_keys(match) and "contraction" not in site.options.disable):
            return _unless_left_to_streams(site, match)
    return None


def later_attention(site: Site) -> Proposal | None:
    match = _match(site)
    return _unless_left_to_streams(site, match) if match else None


def _gathers_relative_keys(match: Match) -> bool:
    """A contraction first multiplies each query with the table, whose rows are fewer than the distances."""
    relative = (keyed_factor(x) for x in match.products if match.is_relative(x))
    return any(isinstance(x, Gathered) for keys in relative for x in terms_in(keys))


def _unless_left_to_streams(site: Site, match: Match) -> Proposal | None:
    estimate = Estimate(site, match)
    return None if estimate.is_dense and _suits_a_stream(site) else _proposal(site, match, estimate)


def unstreamed_attention(site: Site) -> Proposal | None:
    """What `later_attention` left to the streams, and they did not take."""
    try:
        match = _match(site) if site.ops[-1].name in _ENDS and _suits_a_stream(site) else None
    except Decline:  # `later_attention` has said so
        return None
    if match and (estimate := Estimate(site, match)).is_dense:
        return _proposal(site, match, estimate)
    return None


def _match(site: Site) -> Match | None:
    softmax = _softmax_behind(site)
    if softmax is None or (not site.options.force and _is_too_small(site, softmax)):
        return None
    match = match_at(site)
    if match is None and softmax.name in SOFTMAXES and _escapes(site, softmax):
        raise Decline(also_read("weights"), softmax)
    return match


def _proposal(site: Site, match: Match, estimate: Estimate) -> Proposal:
    site.sweep.considered.update(match.ops)
    if obstacle := estimate.why_sdpa_stays():
        raise Decline(obstacle, match.op)
    writer = ProgramWriter(site, match)
    program = _planned(site, writer, estimate)
    assert program.attention is not None
    kernel = program.attention.kernel
    before, after = estimate.as_written(), estimate.rewritten(kernel)
    site.require_gain(before, after, match.op)
    build = functools.partial(_built, site, match, writer, program)
    return Proposal(match.root, build, estimate.describe(), kernel, before, after, match.op, plans=(program,))


def _suits_a_stream(site: Site) -> bool:
    """With large operands, a stream saves more, since it takes in the layers around the attention too."""
    if site.options.force or "stream" in site.options.disable or site.machine.on_gpu:
        return False
    size = site.facts.example(product(site.value.shape)) * site.value.dtype.itemsize
    return _OPERANDS * size >= WORTH_SAVING_AT_NO_COST


def _softmax_behind(site: Site) -> Op | None:
    """A quick look by the names of ops, since most matmuls end no attention."""
    end, value = site.ops[-1], site.value
    if end.name not in _ENDS or value.op is not end or not value.dtype.is_floating_point or 0 in value.shape:
        return None
    if end.name == SDPA:
        return end
    reads = end.reads
    if end.name in DIVIDES:
        behind = values_behind(reads[:1], end.time, lambda _, op: op.is_view)
        matmul = next((op for _, op in behind if op and op.name in MATMULS), None)
        if matmul is None or len(reads) != 2:
            return None
        reads = matmul.reads
    return next((op for _, op in since_products(reads, end.time) if op and op.name in WEIGHTS), None)


def _escapes(site: Site, softmax: Op) -> bool:
    """In training, no rule looks through a tensor that the caller may put a hook on."""
    end = site.ops[-1]
    between = values_behind(end.reads, end.time, lambda _, op: op.time > softmax.time)
    return any(x.escapes and op and op.time >= softmax.time for x, op in between)


def _is_too_small(site: Site, softmax: Op) -> bool:
    shape = softmax.result.shape
    shape = (*shape[:-1], softmax["key"].shape[-2]) if softmax.name == SDPA else shape
    size = site.facts.example(product(shape)) * softmax.result.dtype.itemsize
    if size >= min(_LEAST_SCORES_BYTES, site.options.memory_budget or _LEAST_SCORES_BYTES):
        return False
    if softmax.name != "exp" and len(shape) > 2:
        raise Decline(f"its scores take only {in_bytes(size)}; force=True applies it", softmax)
    return True


def _planned(site: Site, writer: ProgramWriter, estimate: Estimate) -> Program:
    options, on_gpu = site.options, site.machine.on_gpu
    most = min(block_bytes(on_gpu), options.memory_budget or block_bytes(on_gpu))
    schedule = Schedule((), (), (), most, options.force, site.sweep.editor.for_inductor)
    program = writer.program(schedule, estimate.needs_sdpas_kernel)
    sizes, kernel = estimate.sizes, BLOCKS
    if site.machine.fuses:
        kernel = kernel_for(program, sizes, site.machine)
    tile = FLEX_TILE if kernel == FLEX else tile_for(sizes.queries, sizes.keys, options.force)
    assert program.attention is not None
    numbers = (-1 - ref.number for ref in writer.masks)
    bounds = tuple((number, len(writer.writer.inputs) + n) for n, number in enumerate(numbers))
    return replace(program, attention=replace(program.attention, kernel=kernel, tile=tile, bounds=bounds))


def _built(site: Site, match: Match, writer: ProgramWriter, program: Program, emit: Emitter) -> Labeled:
    assert program.attention is not None
    inputs = [given(emit) for given in writer.writer.inputs.values()]
    masks = [inputs[program.reads[number].input] for number, _ in program.attention.bounds]
    inputs += [tile_bounds(mask.detach(), program.attention.tile) for mask in masks]
    if match.dropout:
        site.flow.unpin({match.dropout.node})
    sizes = list(map(emit.size, writer.writer.sizes))
    (result,) = torch.ops.fxfuse.stream(inputs, sizes, program.to_text(), [])
    return writer.result(emit, result)

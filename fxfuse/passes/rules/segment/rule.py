"""Replaces each spelling of a segmented multiply with `segment_mul`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fxfuse.internals.guards import can_guard_apart, guard_apart
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import axes_in
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.product import product_of
from fxfuse.passes.algebra.readers import keepers_of
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.lift.pointwise import DIVIDES
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.lift.request import broadcast, replaced
from fxfuse.passes.rules.segment.cost import Costs
from fxfuse.passes.rules.segment.cuts import Frame, consecutive
from fxfuse.passes.rules.segment.match import SegmentScaling, is_scaling
from fxfuse.passes.rules.segment.pieces import joined_match, product_behind
from fxfuse.passes.rules.segment.repeated import may_be_repeated, repeated_segments
from fxfuse.passes.rules.segment.writes import Loop, bystanders, in_place_match, loop_ending_at
from fxfuse.passes.site import Proposal, Site, describe
from fxfuse.planner.cost import Cost

_CATS = ("cat", "concat", "concatenate")


def segment(site: Site) -> Proposal | None:
    op, dtype = site.ops[-1], site.value.dtype
    if dtype == torch.bool or (dtype.is_floating_point and dtype.itemsize == 1):
        return None
    if op.name in _CATS:
        return _concatenated(site, op)
    proposal = _repeated(site, op) if is_scaling(op) or op.name == "einsum" else None
    if proposal is None and op.written and op not in site.sweep.considered:
        loop = loop_ending_at(site, op)
        return (_in_place(site, loop) or _assembled(site, loop)) if loop else None
    return proposal


def _repeated(site: Site, op: Op) -> Proposal | None:
    """`packed * weights.repeat_interleave(lengths)`."""
    if op.result is not site.value:
        return None
    if len(op.reads) != 2 or not any(may_be_repeated(value, op.time) for value in op.reads):
        return None
    root, divide = site.root(), op.name in DIVIDES
    operands = _operands(site, op, root)
    for source, weights in (operands, operands[::-1])[: 2 - divide] if operands else ():
        packed, factor = source.value, weights.value
        segments = repeated_segments(site, weights) if may_be_repeated(factor, op.time) else None
        if segments is None or not set(segments.rows.axes) <= set(source.axes):
            continue
        if op.written and (op.written != [packed] or packed.node is None):
            continue
        match = SegmentScaling(source, root.index, segments, divide, root.dtype)
        if op.written and not _is_a_view(match):
            raise Decline("the segments run across dims that cannot be merged in place")
        keepers = _keepers(site)
        if reader := keepers.get(factor.storage.values[0].op or op):
            raise Decline(f"the repeated weights are also read by {describe(reader)}")
        temporaries = [x.result for x, keeper in keepers.items() if not (keeper or x.is_view or x.written)]
        before = Costs(site, match).repeating(temporaries, bool(op.written))
        return _proposal(site, root, match, "repeated weights", before, op, [op] if op.written else [])
    return None


def _operands(site: Site, op: Op, root: Element) -> tuple[Element, ...]:
    """Empty for an einsum that sums, or whose operands autocast may round."""
    if op.name != "einsum":
        return tuple(broadcast(value, root.index, op.time) for value in op.reads)
    term = Reader(site.mode, site.facts, site.value).define(root)
    found = product_of(term) if term and not op.mode.autocast else None
    return found.factors if found and not found.loops else ()


def _is_a_view(match: SegmentScaling) -> bool:
    axes, value = axes_in(match.index), match.packed.value
    rows = axes_in([match.segments.rows])
    is_one_dim = any(set(rows) <= set(entry.axes) for entry in match.index)
    in_order = tuple(axis for group in match.groups for axis in group) == axes
    return in_order and (is_one_dim or value.fake.is_contiguous())


def _keepers(site: Site) -> dict[Op, Op | None]:
    """Another scaling by the same weights is rewritten in its turn, and so keeps nothing."""
    passed = site.reader.passed
    scalings = {use for op in passed for use in op.result.storage.uses() if is_scaling(use)}
    return keepers_of(site, passed, {*scalings, *site.ops})


def _concatenated(site: Site, op: Op) -> Proposal | None:
    """`cat([piece * weight for piece, weight in zip(packed.split(lengths), weights)])`."""
    products = [product for value in op.first if (product := product_behind(site, value, op.time))]
    if len(products) < max(len(op.first), 2) or op.written or op.result is not site.value:
        return None
    root = site.root()
    if any(value.ndim != root.value.ndim for value in op.first):
        return None
    dim = op["dim"] % root.value.ndim
    match = joined_match(site, root, _frame(root, dim), products)
    if match is None:
        return None
    return _proposal(
        site, root, match, f"{len(products)} scaled slices", Costs(site, match).joining(), products[0]
    )


def _frame(root: Element, dim: int) -> Frame:
    return Frame(replaced(root.index, dim, root.index[dim] * 0), dim)


def _assembled(site: Site, loop: Loop) -> Proposal | None:
    """`out[start:stop] = packed[start:stop] * weight`, for slices that fill a new tensor."""
    root, dim, turns = site.root(), loop.cuts.frame.dim, loop.by_position(site)
    out = root.value
    if out is not loop.cuts.parent or any(turn.write.name != "copy" for turn in turns) or out.op is None:
        return None
    if out.ndim != len(loop.cuts.frame.shared) or any(map(site.needs_grad, out.op.reads)):
        return None
    frame, targets = _frame(root, dim), [turn.write.result for turn in turns]
    filled = consecutive(site, frame, targets, root.index[dim], root.time)
    if filled != root or not site.facts.equal(sum(turn.size for turn in turns), out.shape[dim]):
        return None
    site.reader.passed.update(loop.writes)
    match = joined_match(site, root, frame, [turn.product for turn in turns])
    if match is None:
        return None
    site.sweep.considered.update(loop.writes)
    before = Costs(site, match).writing(in_place=False)
    return _proposal(site, root, match, f"a loop over {len(turns)} slices", before, turns[0].product)


def _in_place(site: Site, loop: Loop) -> Proposal | None:
    """`packed[start:stop] *= weight`."""
    found = in_place_match(site, loop)
    if found is None:
        return None
    match, loop = found
    site.sweep.considered.update(loop.writes)
    target = loop.cuts.parent.storage.values[0]
    pairs = [(target.node, other.node) for other in bystanders(site, loop)]
    before = Costs(site, match).writing(in_place=True)
    summary = f"a loop over {len(loop.turns)} slices"
    proposal = _proposal(site, match.packed, match, summary, before, loop.turns[0].product, loop.writes)
    if not all(can_guard_apart(*pair) for pair in pairs):
        raise Decline("a tensor that the loop reads may share memory with the one that it scales")

    def build(emit: Emitter) -> Labeled | torch.Tensor:
        for pair in pairs:
            guard_apart(*pair)
        return proposal.build(emit)

    return replace(proposal, build=build)


def _proposal(
    site: Site,
    root: Element,
    match: SegmentScaling,
    spelling: str,
    before: Cost,
    op: Op,
    writes: Sequence[Op] = (),
) -> Proposal:
    in_place, kernels = bool(writes), site.options.kernels
    if in_place and site.mode.grad and not site.sweep.is_guarded:
        raise Decline(
            "an update in place must know whether later calls need gradients, and only Dynamo tells", op
        )
    design = Costs(site, match).as_op(in_place)
    site.require_gain(before, design.cost)

    def build(emit: Emitter) -> Labeled:
        return match.emit(emit, kernels, in_place).to(root.dtype)

    summary = f"{spelling} as one segment_mul{'_' * in_place}"
    return Proposal(root, build, summary, design.name, before, design.cost, op, writes=tuple(writes))

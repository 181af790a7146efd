"""Compares a band product with the code that it would replace."""

from __future__ import annotations

from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.band.match import Match, leaves
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.site import Decline, Proposal, Site, describe
from fxfuse.planner.cost import Cost, holding, loop_cost


def proposal_for(site: Site, root: Element, match: Match) -> Proposal:
    matches, keepers = [*match.rows.inner, match], _keepers(site, match)
    for total in (op for each in matches for op in each.reading.totals):
        if keeper := keepers[total]:
            raise Decline(
                f"the product is also read by {describe(keeper)}, so it must be computed anyway", total
            )
    before = _before(site, match, [op for op, keeper in keepers.items() if keeper is None])
    after = sum((_after(site, each) for each in matches), Cost())
    if match.rows.inner:
        after += holding(_band_bytes(site, match))
    op = match.reading.totals[-1] if match.reading.totals else None
    if not site.gains(before, after):
        site.sweep.considered.update(op for op, keeper in keepers.items() if keeper is None)
    site.require_gain(before, after, op)
    names = " and ".join("band_apply" if each.is_apply else "band_scores" for each in matches)
    summary = f"{len(match.keys.offsets)} diagonals as {names}"
    return Proposal(
        root, lambda emit: match.build(emit).to(root.dtype), summary, match.design().name, before, after, op
    )


def _keepers(site: Site, match: Match) -> dict[Op, Op | None]:
    """For each op that was looked through, a reader that keeps it alive."""
    dead, end = site.sweep.editor.liveness.dead, site.flow.times[site.node].stop
    kept = {value.storage for value in match.values}
    keepers: dict[Op, Op | None] = {}
    for op in sorted(site.reader.passed, key=lambda op: -op.time):
        storage = op.result.storage
        until = end if storage is site.value.storage else len(site.flow.ops)
        uses = (
            []
            if op.is_view
            else [x for x in storage.uses() if op.time < x.time < until and x.node not in dead]
        )
        found = next(filter(None, (keepers.get(use, use) for use in uses)), None)
        keepers[op] = site.ops[-1] if storage in kept else found
    return keepers


def _band_bytes(site: Site, match: Match) -> int:
    axes = match.rows.element.axes if match.is_apply else match.axes
    return site.count(leaves(axes)) * match.reading.dtype.itemsize


def _gradients(site: Site, match: Match) -> int:
    return min(2, sum(map(site.needs_grad, match.values)))


def _after(site: Site, match: Match) -> Cost:
    design = match.design()
    cost = Cost(design.seconds, design.flops, design.scratch_bytes, design.scratch_bytes)
    return cost.with_gradients(_gradients(site, match))


def _before(site: Site, match: Match, ops: list[Op]) -> Cost:
    """Windows are copied for a matmul, unless Inductor makes one loop of it all."""
    cost, design = cost_as_written(site, ops), match.design()
    if not match.reads_windows:
        return cost
    copied = _band_bytes(site, match) * match.depth
    copy = loop_cost(site.machine, copied, copied) + holding(copied)
    is_matmul = any(op.name in MATMULS for op in match.reading.totals)
    if not site.machine.fuses or (is_matmul and site.machine.on_gpu):
        return (cost + copy.with_gradients(_gradients(site, match))) if is_matmul else cost
    fused = Cost(design.fused_seconds, cost.flops).with_gradients(_gradients(site, match))
    # The gradient of the windows is stored whole, and then scattered.
    return fused + copy if site.needs_grad(match.keys.operand.element.value) else fused

"""Compares band products with the code that they would replace."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.findings import Decline
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.algebra.readers import keepers_of
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.lift.origins import values_behind
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.reductions import SOFTMAXES
from fxfuse.passes.rules.band.match import BandProduct, Code
from fxfuse.passes.site import Proposal, Site, describe
from fxfuse.planner.cost import Cost, holding, temporary_copy_cost

_LOOP_SLOWDOWN = 3  # of a loop over offsets under Inductor, against one multiply and sum of windows
_SHORT_LOOP = 32  # a longer one is always rewritten, since Inductor is slow to compile it


def proposal_for(site: Site, root: Element, code: Code) -> Proposal:
    needed = {value.storage for value in code.values} - {site.value.storage}
    keepers, last = keepers_of(site, site.reader.passed, code.sharers, needed), code.matches[-1]
    totals = [op for match in code.matches for op in match.reading.totals]
    for total in totals:
        if keeper := keepers[total]:
            raise Decline(f"the product is also read by {describe(keeper)}, so it is computed anyway", total)
    dying = [op for op, keeper in keepers.items() if keeper is None]
    before = _before(site, last, dying)
    before = replace(before, seconds=before.seconds * code.share, flops=round(before.flops * code.share))
    after = sum((match.design().cost for match in code.matches), Cost())
    after += holding(sum(match.band_bytes for match in code.matches[:-1]))
    line = last.reading.totals[-1] if last.reading.totals else None
    leads_on = last.is_apply and after.seconds <= before.seconds and _applies_a_softmax(site, code)
    if len(set(totals)) <= _SHORT_LOOP and not leads_on and not site.gains(before, after):
        site.sweep.considered.update(dying)
        site.require_gain(before, after, line)
    names = " and ".join("band_apply" if match.is_apply else "band_scores" for match in code.matches)
    width = len(last.keys.offsets)
    summary = f"{width} diagonal{'s' * (width > 1)} as {names}"
    return Proposal(
        root, lambda emit: code.build(emit).to(root.dtype), summary, last.design().name, before, after, line
    )


def _applies_a_softmax(site: Site, code: Code) -> bool:
    """The attention rules can then take it further, and never store the weights."""
    behind = values_behind(code.values, site.ops[-1].time, lambda _, op: op.name not in (*TOTALS, *SOFTMAXES))
    return any(op and op.name in SOFTMAXES for _, op in behind)


def _before(site: Site, match: BandProduct, ops: list[Op]) -> Cost:
    """Windows are copied for a matmul, unless Inductor makes one loop of it all."""
    cost = cost_as_written(site, ops)
    is_matmul = any(op.name in MATMULS for op in match.reading.totals)
    if not (copied := match.window_bytes):
        if is_matmul or not site.machine.fuses or site.machine.on_gpu:
            return cost
        # The turns of a loop are fused, and find the rows in the cache.
        return replace(cost, seconds=min(cost.seconds, _LOOP_SLOWDOWN * match.design().fused.seconds))
    copy = temporary_copy_cost(site.machine, copied)
    is_shared = copied < match.band_bytes * match.depth  # by a batch, which makes it a true matmul
    if not site.machine.fuses or (is_matmul and (site.machine.on_gpu or is_shared)):
        return cost + copy.with_gradients(match.gradients) if is_matmul else cost
    fused = replace(match.design().fused, flops=cost.flops)
    # The gradient of the windows is stored whole, and then scattered.
    return fused + copy if site.needs_grad(match.keys.operand.element.value) else fused

"""Whether a value's readers would do better without it, so that a rule should leave it to them."""

from __future__ import annotations

from fxfuse.ir.values import Op
from fxfuse.passes.algebra.as_written import cost_as_written, memory_order_of, network_of
from fxfuse.passes.algebra.expander import PRODUCTS, Expander
from fxfuse.passes.algebra.readers import spared
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.site import Site
from fxfuse.planner.choice import Trade
from fxfuse.planner.cost import Cost
from fxfuse.planner.plan import ranked_plans


def is_better_merged(site: Site, own: Cost) -> bool:
    """`own` is the cost of the site's value under the rule that asks."""
    readers = _later_readers(site, site.ops[-1])
    totals = [_total_after(site, op) for op in readers]
    result = site.count(site.root().axes) * site.value.dtype.itemsize
    held = Cost(own.seconds * (len(readers) == 1), scratch_bytes=own.scratch_bytes + result)
    return bool(totals) and all(op and _gains_by_merging(site, op, held) for op in totals)


def _later_readers(site: Site, op: Op) -> list[Op]:
    dead = site.sweep.editor.liveness.dead
    return [x for x in op.result.storage.uses() if x.time > op.time and x.node not in dead]


def _total_after(site: Site, op: Op) -> Op | None:
    """The sum that the op is, or that it alone leads to by products."""
    while op.name in PRODUCTS and op.name not in TOTALS and len(readers := _later_readers(site, op)) == 1:
        op = readers[0]
    return op if op.name in TOTALS else None


def _gains_by_merging(earlier: Site, total: Op, held: Cost) -> bool:
    site = Site.at(earlier.sweep, total.node)
    if site is None:
        return False
    root, expander = site.root(), Expander(site)
    if not (first := expander.step(root)):
        return False
    product = expander.expanded(first)
    repeats = (expander.repeated(product, place) for place in range(len(product.factors)))
    merged = next((x for x in (product, *repeats) if x and earlier.ops[-1] in x.ops), None)
    if merged is None or merged.divisors:
        return False
    network, _ = network_of(site, merged.factors, memory_order_of(site, root), root.dtype)
    later = [op for op in spared(site, merged.ops) if op.time > earlier.ops[-1].time]
    before, after = cost_as_written(site, later) + held, ranked_plans(network, site.machine)[0].cost
    return after.seconds < before.seconds and Trade(before, after, site.machine).pays("time")

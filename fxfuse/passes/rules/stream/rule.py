"""Finds each huge temporary that the other rules left, and streams the region around it where that pays."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fxfuse.ir.findings import Decline
from fxfuse.ir.program import Program
from fxfuse.ir.sizes import product
from fxfuse.kernels.stream.design import steps_for
from fxfuse.options import Options
from fxfuse.passes.rules.stream.cost import AsWritten
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.plans import Plan, plan_for
from fxfuse.passes.rules.stream.regions import Region, is_large, narrow_region, regions_around, sources_of
from fxfuse.passes.rules.stream.splice import Splicer
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.site import Applied, Site, Sweep, describe
from fxfuse.planner.blocks import block_bytes, count_of
from fxfuse.planner.choice import WORTH_SAVING_AT_NO_COST, Trade
from fxfuse.planner.cost import Cost
from fxfuse.units import counted, in_bytes

_LEVEL_IN_TIME = 1.1  # a smaller loss is within the error of the estimates
_MEMORY_WEIGHT = 2  # among plans that pay, a tenth of the memory is worth a fifth of the time


@dataclass(frozen=True)
class _Choice:
    site: Site
    plan: Plan
    before: Cost
    after: Cost


def stream(sweep: Sweep) -> Iterator[Applied | Decline]:
    if not sweep.options.force and not _may_hold_much(sweep):
        return
    graph, tried, choices = Graph(sweep), set[Version](), list[_Choice]()
    for seed in sorted(filter(lambda x: _is_seed(graph, x), graph.versions), key=lambda x: -graph.count(x)):
        if seed in tried or seed in graph.taken:
            continue
        regions = regions_around(graph, seed)
        choice, decline = None, None
        try:
            choice = _choose(graph, seed, regions)
        except Decline as found:
            decline = found
        if choice is None and (choice := _choose_narrow(graph, seed)):
            regions, decline = [frozenset(choice.plan.made)], None
        tried |= {x for x in regions[0] if is_large(graph, x, seed)}
        if choice:
            graph.taken |= choice.plan.made
            choices.append(choice)
        if decline:
            yield decline
    splicer, programs = Splicer(graph), dict[int, tuple[Program, list[int]]]()
    streams = [(each, choice) for choice in choices for each in choice.plan.streams]
    for each, choice in sorted(streams, key=lambda pair: graph.positions[pair[0].node]):
        programs[id(each)] = splicer.splice(each, choice.site.facts)
    for choice in sorted(choices, key=lambda x: graph.positions[x.site.node]):
        yield _applied(graph, choice, [programs[id(each)] for each in choice.plan.streams])


def _least_bytes(options: Options, on_gpu: bool = False) -> int:
    """A smaller tensor would hardly be more than one block."""
    least = block_bytes(True) if on_gpu else WORTH_SAVING_AT_NO_COST
    return min(least, options.memory_budget or least)


def _may_hold_much(sweep: Sweep) -> bool:
    made = (
        value for op in sweep.editor.flow.ops for value in op.results if value.shape and not value.is_view
    )
    sizes = ((sweep.symbols.example(product(x.shape)) or 0) * x.dtype.itemsize for x in made)
    return any(size >= _least_bytes(sweep.options) for size in sizes)


def _is_seed(graph: Graph, version: Version) -> bool:
    options, size = graph.sweep.options, graph.bytes(version)
    if version.is_view or version.op is None or version.value.storage.values[0].op is None:
        return False
    is_huge = size >= _least_bytes(options) and graph.is_stored(version)
    if is_huge and (options.force or size >= _least_bytes(options, graph.site_of(version).machine.on_gpu)):
        return True
    if not options.force or graph.count(version) < 2 or not graph.signature(version):
        return False
    is_broadcast = all(graph.count(x) < graph.count(version) for x in sources_of(version))
    return is_broadcast or not graph.is_loop(version)


def _choose(graph: Graph, seed: Version, regions: list[Region]) -> _Choice | None:
    if best := _best(graph, seed, regions):
        if best.site.gains(best.before, best.after):
            return best
        if (trade := Trade(best.before, best.after, best.site.machine)).is_worth_telling:
            raise Decline(trade.why_declined(), seed.op)
    _decline_if_blocked(graph, seed, regions[0], best is not None)
    return None


def _choose_narrow(graph: Graph, seed: Version) -> _Choice | None:
    """It still stores one large tensor, so it may cost no time unless a budget needs it."""
    options = graph.sweep.options
    best = None if options.force else _best(graph, seed, [narrow_region(graph, seed)], is_narrow=True)
    if best is None or not best.site.gains(best.before, best.after):
        return None
    is_level = best.after.seconds <= _LEVEL_IN_TIME * best.before.seconds
    return best if options.memory_budget or is_level else None


def _best(graph: Graph, seed: Version, regions: list[Region], is_narrow: bool = False) -> _Choice | None:
    site, scope = graph.site_of(seed), frozenset().union(*regions)
    plans = [plan_for(graph, x, seed, site.machine, is_narrow) for x in regions if graph.signature(seed)]
    if not (plans := [plan for plan in plans if _removes_a_tensor(graph, plan)]):
        return None
    prices = AsWritten(graph, site.machine, scope)
    before = prices.cost(scope)
    return min(
        (_Choice(site, plan, before, _cost_of(graph, plan, prices, scope)) for plan in plans), key=_rank
    )


def _removes_a_tensor(graph: Graph, plan: Plan) -> bool:
    inner = (x for each in plan.streams for x in each.body.inner_versions())
    return any(graph.sweep.options.force or graph.is_stored(x) for x in inner)


def _cost_of(graph: Graph, plan: Plan, prices: AsWritten, scope: Region) -> Cost:
    """The old code that stays holds its tensors while the streams run."""
    rest = prices.cost(scope - plan.made, plan.results)
    streams = sum((each.blocking.cost for each in plan.streams), Cost())
    dropouts = (x for x in plan.made if x.op and x.op.name == "dropout" and graph.has_eagers_numbers)
    masks = sum(map(graph.count, dropouts))
    return replace(rest + streams, scratch_bytes=rest.scratch_bytes + streams.scratch_bytes + masks)


def _rank(choice: _Choice) -> tuple[bool, float]:
    before, after = choice.before, choice.after
    held = after.scratch_bytes / max(before.scratch_bytes, 1)
    return not choice.site.gains(before, after), after.seconds / before.seconds + _MEMORY_WEIGHT * held


def _decline_if_blocked(graph: Graph, seed: Version, region: Region, has_a_plan: bool) -> None:
    """Names an op that keeps a large tensor, unless the region ends in the caller's hands anyway."""
    large = [x for x in sorted(region, key=lambda x: x.serial) if is_large(graph, x, seed)]
    readers = [op for x in large for view in x.views() for op in view.other_readers]
    returned = [
        view for x in large for view in x.views() if any(op.node.op == "output" for op in view.other_readers)
    ]
    if returned and not any(is_large(graph, view, seed) for view in returned):
        raise Decline(
            "the caller gets a view of a large tensor, which keeps all of it: return a clone", returned[0].op
        )
    if returned:
        return
    near = (y for x in large for y in (x, *x.views(), *x.consumers()))
    unknown = [*readers, *(x.op for x in near if x.op and x not in graph.taken and not graph.signature(x))]
    size = in_bytes(graph.bytes(seed))
    if unknown:
        op = min(unknown, key=lambda x: x.time)
        raise Decline(f"{describe(op)} cannot run a block at a time, so a tensor of {size} stays", op)
    if not has_a_plan and any(2 * graph.count(x) <= graph.count(seed) for x in region):
        raise Decline(f"the ops that make and read a tensor of {size} have no axis to cut in common", seed.op)


def _applied(graph: Graph, choice: _Choice, programs: list[tuple[Program, list[int]]]) -> Applied:
    site, streams = choice.site, choice.plan.streams
    shape = ", ".join(str(graph.example(size)) for size in site.value.shape)
    ends = dict.fromkeys(describe(x.op) for x in sorted(choice.plan.results, key=lambda x: x.serial) if x.op)
    notes = ["the gradients are made in the forward"] * any(x.makes_gradients_early for x in streams)
    notes += ["the large result is built once, for the caller"] * any(x.body.returned for x in streams)
    budget = site.options.memory_budget
    if budget is not None and (least := max(x.blocking.cost.scratch_bytes for x in streams)) > budget:
        notes.append(f"no blocks meet memory_budget, so it holds {in_bytes(least)}")
    summary = f"a tensor of [{shape}], made and reduced a block at a time up to {' and '.join(ends)}"
    how = "; then ".join(_blocks(program, sizes, site.machine.on_gpu) for program, sizes in programs)
    return Applied(
        site, summary, how, choice.before, choice.after, tuple(notes), tuple(x for x, _ in programs)
    )


def _blocks(program: Program, sizes: list[int], on_gpu: bool) -> str:
    steps = steps_for(program.schedule, sizes, on_gpu)
    count = math.prod(map(count_of, sizes, steps))
    return f"{counted(count, 'block')} of {' by '.join(f'{x} in {y}' for x, y in zip(steps, sizes))}"

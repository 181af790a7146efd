"""Finds a graph's loops, from the innermost, and rolls those that Inductor would make worse."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from torch.fx import Node

from fxfuse.ir.findings import Decline, Findings
from fxfuse.ir.program import Program
from fxfuse.ir.sizes import product
from fxfuse.options import Options
from fxfuse.passes.driver import Driver
from fxfuse.passes.prove.facts import DependsOnData
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.loops.checkpoints import Unwrapped, like_checkpoints
from fxfuse.passes.rules.stream.loops.cost import MANY_TURNS, LoopCost, least_bytes
from fxfuse.passes.rules.stream.loops.finding import gathers_in
from fxfuse.passes.rules.stream.loops.gathers import Gather
from fxfuse.passes.rules.stream.loops.loop import Edit, Loop
from fxfuse.passes.rules.stream.loops.slices import Differ
from fxfuse.passes.rules.stream.loops.turns import NESTED_STREAM
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.site import Applied, Sweep
from fxfuse.units import counted

_DEEPEST_NEST, _MOST_ODD_TURNS = 4, 3


class _Found(NamedTuple):
    loop: Loop
    all_turns: int  # of the gather that it was found in


def roll_loops(driver: Driver, kind: str, options: Options, takes_large_turns: bool) -> Findings:
    findings = Findings()
    for _ in range(_DEEPEST_NEST):
        bodies = like_checkpoints(driver)
        if not (findings.rewrites or options.force or _may_make_much([driver, *bodies.values()], options)):
            break
        with driver.trusting(list(bodies)):
            found = driver.run_over_graph(kind, partial(_rolled, bodies, takes_large_turns), options)
        findings = Findings(findings.rewrites + found.rewrites, [] if takes_large_turns else found.declined)
        if not found.rewrites:
            break
    return findings


def _may_make_much(drivers: Sequence[Driver], options: Options) -> bool:
    ops = [op for driver in drivers for op in driver.flow.ops]
    sizes = (product(x.shape) * x.dtype.itemsize for op in ops for x in op.results if not x.is_view)
    total = sum(drivers[0].symbols.example(size) or 0 for size in sizes)
    return total >= least_bytes(options) or any(op.name == NESTED_STREAM for op in ops)


def _rolled(
    bodies: Mapping[Node, Driver], takes_large_turns: bool, sweep: Sweep
) -> Iterator[Applied | Decline]:
    graph, found = Graph(sweep), list[_Found]()
    unwrapped = Unwrapped(graph, bodies)
    for gather in gathers_in(graph, unwrapped.outlines):
        try:
            for loop in _loops_in(unwrapped, [gather]):
                found = _with(found, _Found(loop, len(gather)))
        except Decline as decline:
            if _is_worth_telling(graph, gather):
                yield decline
    taken, edits, applied, lengths = set[Version](), list[Edit](), list[Applied](), set[int]()
    costs = [(x.loop, LoopCost(*x)) for x in sorted(found, key=lambda x: len(x.loop.turns.made))]
    # An inner loop has fewer steps than the one around it. Small loops come last, as they only follow others.
    for loop, cost in sorted(costs, key=lambda pair: not pair[1].is_large):
        follows = graph.for_inductor and len(loop) >= MANY_TURNS and len(loop) in lengths
        own = loop.inside.union(*(x.links for x in loop.gathers))
        if not (cost.is_large or follows) or not taken.isdisjoint(loop.inside):
            continue
        if not (takes_large_turns or cost.has_small_turns) or not cost.pays():
            continue
        try:
            loop.require_no_other_reader()
            node = loop.place()
        except Decline as decline:
            yield decline
            continue
        program = loop.program(cost.turn.scratch_bytes)
        taken |= own
        lengths.add(len(loop))
        edits += loop.edits(node, program)
        applied.append(_applied(loop, cost, program))
    for _, edit in sorted(edits, key=lambda x: graph.positions[x[0]]):
        edit()
    yield from sorted(applied, key=lambda x: graph.positions[x.site.node])


def _loops_in(unwrapped: Unwrapped, gathers: Sequence[Gather]) -> Iterator[Loop]:
    """The longest runs of turns that are one body. A first or a last turn that is not stays as it is."""
    start, misses, count = 0, 0, len(gathers[0])
    while count - start > 1 and misses < _MOST_ODD_TURNS:
        stop = count
        while stop - start > 1:
            try:
                yield Loop(unwrapped, [x.during(start, stop) for x in gathers])
                break
            except Differ as differ:
                stop = start + differ.turns
            except DependsOnData:
                return
        start, misses = (stop, 0) if stop - start > 1 else (start + 1, misses + 1)


def _with(found: list[_Found], new: _Found) -> list[_Found]:
    """Results that share what a turn computes become one loop, over the turns that both have."""
    for old in found:
        first, second = old.loop.turns.turn_of, new.loop.turns.turn_of
        pairs = {(first[x], second[x]) for x in first.keys() & second.keys()}
        if len(pairs) < 2 or len(shifts := {x - y for x, y in pairs}) > 1:
            continue
        (shift,) = shifts
        start, stop = max(shift, 0), min(len(old.loop), len(new.loop) + shift)
        gathers = [x.during(start, stop) for x in old.loop.gathers]
        gathers += [x.during(start - shift, stop - shift) for x in new.loop.gathers]
        if loop := next(_loops_in(old.loop.unwrapped, gathers), None):
            return _with([x for x in found if x is not old], _Found(loop, max(old.all_turns, new.all_turns)))
    return [*found, new]


def _is_worth_telling(graph: Graph, gather: Gather) -> bool:
    size = sum(graph.bytes(x) for column in gather.columns for x in column)
    return len(gather) > 2 and (len(gather) >= MANY_TURNS or size >= least_bytes(graph.sweep.options))


def _applied(loop: Loop, cost: LoopCost, program: Program) -> Applied:
    cost.site.facts.adopt(loop.turns.facts)
    notes = ("the gradients are made in the forward",) * loop.makes_gradients_early
    summary = f"a loop of {len(loop)} turns, compiled once and run a turn at a time"
    how = f"{counted(len(loop), 'block')}, as the model cuts them"
    return Applied(cost.site, summary, how, cost.before, cost.after, notes, (program,))

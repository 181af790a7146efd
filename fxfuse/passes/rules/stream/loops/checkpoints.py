"""Looks through the checkpoints that wrap a loop's turns, as if their bodies stood in the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from fxfuse.ir.findings import Decline
from fxfuse.ir.values import Op
from fxfuse.passes.driver import Driver
from fxfuse.passes.flow.flow import Flow
from fxfuse.passes.flow.targets import name_of
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.site import describe


def like_checkpoints(driver: Driver) -> dict[Node, Driver]:
    """Those that only compute new tensors, and have the ops of another."""
    calls = {call: x for call, x in driver.called.items() if name_of(call) == "tag_activation_checkpoint"}
    outlines = {call: _outline(body.flow) for call, body in calls.items() if _is_pure(body.flow)}
    counts = Counter(outlines.values())
    return {call: calls[call] for call, outline in outlines.items() if counts[outline] > 1}


def _outline(flow: Flow) -> tuple[str, ...]:
    return tuple(op.name for op in flow.ops)


def _is_pure(flow: Flow) -> bool:
    *ops, end = flow.ops
    storages = [x.storage for x in end.reads]
    if not all(op.name and (flow.is_removable(op.node) or op.name == "dropout") for op in ops):
        return False
    touched = [*storages, *(x.storage for op in ops for x in op.written)]
    return len(set(storages)) == len(storages) and all(x.values[0].op for x in touched)


def drawing_at_random(op: Op) -> Decline:
    return Decline(f"{describe(op)} draws random numbers in each turn of a loop, so that stays unrolled", op)


class Unwrapped:
    """A graph together with the bodies of such checkpoints."""

    def __init__(self, graph: Graph, bodies: Mapping[Node, Driver]) -> None:
        self.graph, self._bodies = graph, bodies
        self._inner: dict[Version, tuple[Graph, Op]] = {}  # with the call of its body
        self._same: dict[Version, Version] = {}
        self.results: dict[Op, list[Version]] = {}  # of each call
        self.outlines: dict[Version, int] = {}  # equal where two may be the same value of different turns
        numbers: dict[object, int] = {}
        for version in graph.versions:
            if version.op and version.op.node in bodies:
                self.results.setdefault(version.op, []).append(version)
            self.outlines[version] = numbers.setdefault(self._outline(version), len(numbers))

    def _outline(self, version: Version) -> object:
        op, operands = version.op, tuple(self.outlines[x] for x in version.operands)
        if op and op.node in self._bodies:
            return _outline(self._bodies[op.node].flow), op.results.index(version.value), operands
        if op is None or not op.name:
            return version
        return op.target, version.is_view or version.value.slot, operands

    def across(self, version: Version) -> Version | None:
        """The same tensor on the earlier side of a checkpoint's border, if it has just crossed one."""
        if version.op in self.results and version not in self._same and version.op:
            self._open(version.op)
        return self._same.get(version)

    def graph_of(self, version: Version) -> Graph:
        return self._inner[version][0] if version in self._inner else self.graph

    def call_around(self, version: Version) -> Op | None:
        return self._inner[version][1] if version in self._inner else None

    def _open(self, call: Op) -> None:
        body, sweep = self._bodies[call.node], self.graph.sweep
        if self.graph.has_eagers_numbers and (draws := [x for x in body.flow.ops if x.name == "dropout"]):
            raise drawing_at_random(draws[0])
        with body.editing(self.graph.for_inductor) as editor:
            graph = Graph(replace(sweep, editor=editor))
        flow, results = graph.flow, self.results[call]
        inputs = [x for node in body.module.graph.find_nodes(op="placeholder") for x in flow.values[node]]
        given = dict(zip(inputs, results[0].operands, strict=True))
        returned = {x.value: x for x in graph.versions if flow.ops[-1] in x.other_readers}
        outputs = dict(zip(call.results, flow.ops[-1].reads, strict=True))
        self._inner |= dict.fromkeys(graph.versions, (graph, call))
        self._same |= {x: given[x.value] for x in graph.versions if x.value in given}
        self._same |= {x: returned[outputs[x.value]] for x in results}

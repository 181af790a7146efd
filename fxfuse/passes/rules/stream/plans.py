"""Chooses a region's results, the axes to cut for them, and which of them share a loop."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch.fx import Node

from fxfuse.ir.cuts import Cut
from fxfuse.ir.sizes import quotient, tidy
from fxfuse.passes.rules.stream.bodies import Body
from fxfuse.passes.rules.stream.cost import Blocking, StreamCost
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.placement import node_for
from fxfuse.passes.rules.stream.reductions import can_cut_a_factor, is_reduced, reducible_labels
from fxfuse.passes.rules.stream.regions import Region, is_large, leaves, sources_of
from fxfuse.passes.rules.stream.results import combiner_of
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.planner.blocks import step_bytes
from fxfuse.planner.machine import Machine

_NARROW_BLOCKS = 8
_MOST_ROUNDS, _MOST_CUTS, _MOST_AXES = 8, 12, 3
_LEAST_GAIN = 0.95  # of the time, for one more axis or a cut through a maximum
_FORCED_BLOCKS = 5  # the shortest axis that gives three blocks with a shorter last one


@dataclass(frozen=True)
class Stream:
    body: Body
    node: Node  # it runs just before this
    blocking: Blocking
    makes_gradients_early: bool


@dataclass
class Plan:
    streams: list[Stream] = field(default_factory=list)
    as_written: set[Version] = field(default_factory=set)  # what the old code still makes

    @property
    def results(self) -> set[Version]:
        return {result for stream in self.streams for result in stream.body.results}

    @property
    def made(self) -> set[Version]:
        return {x.version for stream in self.streams for x in stream.body.made if not x.version.is_view}


def plan_for(graph: Graph, region: Region, seed: Version, machine: Machine, is_narrow: bool) -> Plan:
    """What the old code makes anyway is read and not made again, and that may change the rest."""
    inside = {x for x in region if graph.may_be_inside(x)}
    wanted = {x for x in region if leaves(x, region)}
    for _ in range(_MOST_ROUNDS):
        plan = _Planner(graph, region, frozenset(inside), seed, machine, is_narrow).plan(wanted)
        read = {x.base for stream in plan.streams for x in stream.body.read_versions()} & region
        inner = {x for stream in plan.streams for x in stream.body.inner_versions()}
        overwritten = {
            x
            for x in plan.results
            if any(y.value.storage is x.value.storage and y.time > x.time for y in plan.made)
        }
        clashes = inner & (plan.as_written | read | overwritten)
        if not clashes and read <= plan.as_written | plan.results:
            return Plan() if overwritten else plan
        inside, wanted = inside - clashes, wanted | read
    return Plan()


class _Planner:
    def __init__(
        self, graph: Graph, region: Region, inside: Region, seed: Version, machine: Machine, is_narrow: bool
    ) -> None:
        self._graph, self._region, self._inside = graph, region, inside
        self._seed, self._machine, self._is_narrow = seed, machine, is_narrow
        self._bodies_of = functools.cache(self._bodies)
        self._returned = {x for x in inside if self._is_returned(x)}

    def plan(self, wanted: set[Version]) -> Plan:
        plan, results, seen = Plan(), [], set(wanted)
        pending = sorted((-x.serial, x) for x in wanted)
        while pending:
            _, version = heapq.heappop(pending)
            if self._bodies_of(version):
                results.append(version)
                continue
            plan.as_written.add(version)
            for source in set(sources_of(version)) & self._region - seen:
                seen.add(source)
                heapq.heappush(pending, (-source.serial, source))
        results.sort(key=lambda x: x in self._returned)
        if self._returned.issuperset(results):
            return Plan()
        while results:
            plan.streams.append(self._best_stream(results[0], results[1:]))
            results = [x for x in results if x not in plan.results]
        return plan

    def _is_returned(self, version: Version) -> bool:
        """Whether it is large, and nothing but the caller reads it from outside."""
        readers = [op for view in version.views() for op in view.other_readers]
        is_returned = bool(readers) and all(op.node.op == "output" for op in readers)
        consumers = version.consumers()
        is_read_within = bool(consumers) and self._region.issuperset(consumers)
        return is_returned and is_read_within and is_large(self._graph, version, self._seed)

    def _bodies(self, result: Version) -> list[Body]:
        """One for each axis along which the result can be made from blocks of something larger."""
        graph, signature, found = self._graph, self._graph.signature(result), []
        if signature is None or (result.op and result.op.written and result.value.is_view):
            return []
        labels = [*range(result.value.ndim), *reducible_labels(result, signature)]
        cuts = [Cut(0, x, 1, signature.sizes[x]) for x in labels if signature.sizes[x] != 1]
        for cut in cuts:
            body = self._body({result: frozenset([cut])}, (cut.size,))
            for inner, size in body.finer if can_cut_a_factor(result, signature, cut.dim) else ():
                finer = Cut(0, cut.dim, tidy(cut.inner * inner), size)
                if quotient(cut.size, tidy(inner * size)) and finer not in cuts and len(cuts) < _MOST_CUTS:
                    cuts.append(finer)
            large = [x for x in body.inner_versions() if self._is_large(x)]
            stored = sum(map(graph.count, filter(graph.is_stored, large))) * self._is_narrow
            reduces = 2 * graph.count(result) <= max([stored, *map(graph.count, large)])
            if body.is_sound and (reduces or result in self._returned) and node_for(body):
                found.append(body)
        return found

    def _body(self, results: dict[Version, frozenset[Cut]], lengths: tuple[object, ...]) -> Body:
        return Body(self._graph, self._inside, results, lengths, self._returned.intersection(results))

    def _is_large(self, version: Version) -> bool:
        return not version.is_view and is_large(self._graph, version, self._seed)

    def _best_stream(self, first: Version, others: list[Version]) -> Stream:
        singles = [self._joined(body, others) for body in self._bodies_of(first)]
        ranked = sorted((self._priced(body) for body in singles), key=lambda pair: pair[0])
        best = ranked[0]
        while len(best[1].body.lengths) < _MOST_AXES:
            wider = min(
                map(self._priced, self._with_another_axis(best[1].body, singles)),
                key=lambda x: x[0],
                default=None,
            )
            if wider is None or (*wider[0][:-1], wider[0][-1] / _LEAST_GAIN) >= best[0]:
                break
            best = wider
        return best[1]

    def _joined(self, body: Body, others: list[Version]) -> Body:
        """With every other result that is made from the same blocks."""
        for result in others:
            shared = {x for x in body.made if self._is_large(x.version)}
            for own in self._bodies_of(result):
                if own.lengths == body.lengths and not shared.isdisjoint(own.made):
                    joined = self._body(body.results | own.results, body.lengths)
                    if joined.is_sound and node_for(joined):
                        body = joined
                        break
        return body

    def _with_another_axis(self, body: Body, singles: list[Body]) -> Iterator[Body]:
        axis = len(body.lengths)
        for single in (x for x in singles if x.results.keys() == body.results.keys()):
            cuts = {x: {cut._replace(axis=axis) for cut in window} for x, window in single.results.items()}
            wider = self._body(
                {x: window | cuts[x] for x, window in body.results.items()}, body.lengths + single.lengths
            )
            if wider.is_sound and wider.inner_versions() >= body.inner_versions() and node_for(wider):
                yield wider

    def _priced(self, body: Body) -> tuple[tuple[float, ...], Stream]:
        """The least rank is the best: memory first, then a shared loop, then time."""
        graph, options = self._graph, self._graph.sweep.options
        # A narrow region's result is as large as its seed, so blocks of that size would free little.
        small = max(graph.bytes(self._seed) // _NARROW_BLOCKS, step_bytes(self._machine.on_gpu))
        budget = options.memory_budget or (small if self._is_narrow else None)
        cost, node = StreamCost(body, self._machine, budget), node_for(body)
        assert node is not None
        blocking, left = cost.best(), {x.base for x in body.read_versions()} & self._inside
        excess = blocking.excess + sum(graph.bytes(x) for x in left if self._is_large(x))
        is_short = options.force and min(map(graph.example, body.lengths)) < _FORCED_BLOCKS
        # Which of several equals a top-k takes is eager's choice only where it sees the whole row.
        picks_anew = any(x.op and x.op.name == "topk" and is_reduced(x, y) for x, y in body.results.items())
        seconds = blocking.cost.seconds * (1 + 2 * sum(map(graph.bytes, left)) / graph.bytes(self._seed))
        # Merging maxima takes passes and indices that the estimate leaves out.
        if any(is_reduced(*x) and combiner_of(graph, *x) in ("max", "amax") for x in body.results.items()):
            seconds /= _LEAST_GAIN
        rank = excess, blocking.misses_budget, -len(body.results), is_short, picks_anew, seconds
        return rank, Stream(body, node, blocking, cost.makes_gradients_early)

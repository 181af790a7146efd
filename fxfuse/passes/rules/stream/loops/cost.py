"""What a loop costs unrolled and as a stream, and whether to roll it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import cached_property

from fxfuse.options import Options
from fxfuse.passes.rules.stream.cost import AsWritten
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.loops.gathers import Accumulated, Listed
from fxfuse.passes.rules.stream.loops.loop import Loop
from fxfuse.passes.rules.stream.loops.turns import NESTED_STREAM
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.planner.blocks import block_bytes
from fxfuse.planner.choice import WORTH_SAVING_AT_NO_COST
from fxfuse.planner.cost import Cost, holding, loop_cost

MANY_TURNS = 32  # from here on, Inductor takes too long to compile them all
_BACKWARD_SHARE = 3  # a forward and a backward take this many times the forward


def least_bytes(options: Options, on_gpu: bool = False) -> int:
    """A loop whose turns together make less stays as it is."""
    least = block_bytes(True) if on_gpu else WORTH_SAVING_AT_NO_COST // 2
    return min(least, options.memory_budget or least)


class LoopCost:
    """`all_turns` also counts those of like loops that fill the same tensor, as nested loops do."""

    def __init__(self, loop: Loop, all_turns: int) -> None:
        self._loop, self._all_turns, self._options = loop, all_turns, loop.graph.sweep.options
        self.site = loop.graph.site_of(loop.gathers[0].last)
        self._first = [x[0] for x in loop.turns.made if not x[0].is_view]
        self._sizes = [loop.unwrapped.graph_of(x).bytes(x) for x in self._first if not _writes(x)]
        self._least_bytes = least_bytes(self._options, self.site.machine.on_gpu)
        self._is_nest = any(x.op and x.op.name == NESTED_STREAM for x in self._first)

    @property
    def is_large(self) -> bool:
        is_large = sum(self._sizes) * self._all_turns >= self._least_bytes
        return (
            is_large or (self._is_nest and len(self._loop) > 2) or self._options.force and bool(self._first)
        )

    @cached_property
    def turn(self) -> Cost:
        loop, machine, cost = self._loop, self.site.machine, Cost()
        regions: dict[Graph, set[Version]] = defaultdict(set)
        for version in self._first:
            graph = loop.unwrapped.graph_of(version)
            if graph.signature(version):
                regions[graph].add(version)
            else:
                cost += loop_cost(machine, *[graph.bytes(version)] * 2) + holding(graph.bytes(version))
        for graph, region in regions.items():
            cost += AsWritten(graph, machine, frozenset(region)).cost(region)
        return cost

    @property
    def before(self) -> Cost:
        """Inductor may fuse like ops of all turns, and add all their parts in one kernel."""
        loop, turn = self._loop, self.turn
        sums = (x.entries[0].parts[-1] for x in loop.gathers if isinstance(x, Accumulated))
        parts = sum(loop.graph.bytes(x) for x in sums if loop.graph.is_stored(x))
        turn = replace(turn, temporary_bytes=turn.temporary_bytes + parts)
        if loop.checkpoints:
            turn = replace(turn, seconds=turn.seconds + self._again_seconds, saved_bytes=0)
        return turn.repeated(len(loop))

    @property
    def after(self) -> Cost:
        loop, turn = self._loop, self.turn
        seconds = turn.seconds + self._again_seconds * (not loop.makes_gradients_early)
        return Cost(seconds * len(loop), turn.flops * len(loop), turn.scratch_bytes, turn.scratch_bytes)

    @property
    def _again_seconds(self) -> float:
        return self.turn.seconds / _BACKWARD_SHARE * self._loop.trains

    @property
    def has_small_turns(self) -> bool:
        """A larger one gains from being cut into blocks first."""
        most = block_bytes(self.site.machine.on_gpu)
        return self._options.force or self.turn.scratch_bytes <= min(
            most, self._options.memory_budget or most
        )

    def pays(self) -> bool:
        loop, before, after = self._loop, self.before, self.after
        lists = (loop.graph.bytes(x.last) * len(x) for x in loop.gathers if isinstance(x, Listed))
        if sum(lists) > max(self._sizes, default=0):  # eager holds one entry at a time
            return False
        if self._options.force or self.site.gains(before, after):
            return True
        if not loop.graph.for_inductor:
            return False
        is_large = before.temporary_bytes // len(loop) * self._all_turns >= self._least_bytes
        is_as_fast = after.seconds <= before.seconds * (1 + 1e-9)
        return self._all_turns >= MANY_TURNS or (is_as_fast and (is_large or self._is_nest))


def _writes(version: Version) -> bool:
    return bool(version.op and version.op.written)

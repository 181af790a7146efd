"""Meets `memory_limit` with streams and recomputing together, or says why it cannot."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch.fx import GraphModule

from fxfuse.errors import MemoryBudgetError, MemoryLimitError
from fxfuse.internals.lowering import copy_for_backend
from fxfuse.internals.symbols import GrownSizes
from fxfuse.ir.memory import Held, StepMemory
from fxfuse.options import Tightened
from fxfuse.passes.pipeline import run_passes
from fxfuse.planner.blocks import block_bytes
from fxfuse.step.account import Footprint, footprint_of
from fxfuse.step.compile import Compiler
from fxfuse.step.ledger import Ledger
from fxfuse.step.planning import Goal, Plan, plan_for
from fxfuse.units import MIB, in_bytes

_MARGIN = 1.03  # for the error of the estimate, and the allocator's rounding
# Each has a block's share of the peak under the usual rules, and the rules to leave out. A stream in an
# attention's place takes in the projections around it too.
_TIGHTER = ((16, ()), (64, ()), (64, ("attention",)), (256, ("attention",)))
_WORTH_ANOTHER_TRY = 0.1  # the share of the time that recomputing takes
_SHARE_OF_ONE_GRAPH = 64  # of the room that is left, what one of several graphs may save at no cost
_ROOM_TO_GROW, _GROWTHS = 1.5, tuple(2 ** (n / 4) for n in range(40, -1, -1))
_ROWS_NAMED = 6


class Fitted(NamedTuple):
    compiler: Compiler  # with the options under which the rules are to run
    goal: Goal
    plan: Plan


def fitted(gm: GraphModule, compiler: Compiler, ledger: Ledger | None) -> Fitted:
    """There is a ledger if the call has other graphs too. This leaves the graph as it is."""
    limit = compiler.options.memory_limit
    assert limit is not None
    room = int(limit / _MARGIN) - (ledger.held_bytes() if ledger else 0)
    share = max(room, 0) // _SHARE_OF_ONE_GRAPH if ledger else None
    fitting, leanest = list[Fitted](), None
    for attempt in _attempts(gm, compiler, room, share):
        schedule = attempt.plan.chosen
        leanest = min(leanest or schedule, schedule, key=lambda x: x.peak_bytes)
        if schedule.peak_bytes <= room:
            fitting.append(attempt)
            is_slower = schedule.seconds > fitting[0].plan.chosen.seconds
            if is_slower or schedule.recomputing_seconds < _WORTH_ANOTHER_TRY * schedule.seconds:
                break
    if not fitting:
        assert leanest is not None
        so_far = ledger or Ledger()
        so_far.enter(footprint_of(leanest), ())
        raise _error(limit, so_far.memory(), is_whole=ledger is None)
    best = min(fitting, key=lambda x: x.plan.chosen.seconds)
    _guard_sizes(best.plan, room if share is None else share)
    return best


def checked(
    run: Callable[..., Any], footprint: Footprint, limit: int | None, ledger_of_call: Callable[[], Ledger]
) -> Callable[..., Any]:
    """Enters each run of a graph in its call's ledger. It raises before one that would pass the limit."""

    def run_checked(*inputs: Any) -> Any:
        ledger = ledger_of_call()
        ledger.enter(footprint, inputs)
        if limit is not None and ledger.peak_bytes > int(limit / _MARGIN):
            raise _error(limit, ledger.memory(), is_whole=False)
        outputs = run(*inputs)
        ledger.leave(inputs, outputs)
        return outputs

    return run_checked


def _attempts(gm: GraphModule, compiler: Compiler, room: int, most_saved: int | None) -> Iterator[Fitted]:
    """They do not depend on the limit, so the least one that an error names can be met."""
    yield (first := _attempt(gm, compiler, room, most_saved))
    usual, options = first.plan.unplanned, compiler.options
    scale = 2 ** usual.peak_bytes.bit_length() // 2
    most = min(options.memory_budget or scale, block_bytes(usual.step.machine.on_gpu) // 2)
    for budget, disabled in dict.fromkeys((max(min(scale // share, most), 1), x) for share, x in _TIGHTER):
        tighter = Tightened(**vars(replace(options, disable=options.disable.union(disabled))))
        with suppress(MemoryBudgetError):
            other = replace(compiler, options=replace(tighter, block_budget=budget))
            yield _attempt(gm, other, room, most_saved)


def _attempt(gm: GraphModule, compiler: Compiler, room: int, most_saved: int | None) -> Fitted:
    copied = copy_for_backend(gm)
    findings = run_passes(copied, compiler.inputs, compiler.options)
    graphs = compiler.traced(copied, findings)
    goal = replace(compiler.goal(findings), most_bytes=room, most_saved_bytes=most_saved)
    plan = plan_for(graphs, goal)
    if plan.chosen.step.has_symbolic_sizes:  # else each longer input would compile again
        roomier = replace(goal, most_bytes=int(room / _ROOM_TO_GROW))
        if (other := plan_for(graphs, roomier)).fits(int(room / _ROOM_TO_GROW)):
            goal, plan = roomier, other
    return Fitted(compiler, goal, plan)


def _guard_sizes(plan: Plan, most_bytes: int) -> None:
    """The compiled code serves symbolic sizes only as far as they can grow within the limit."""
    if plan.chosen.step.has_symbolic_sizes:
        for sizes in map(GrownSizes, _GROWTHS):
            if plan.uncertainty * plan.chosen.peak_at(sizes) <= most_bytes:
                break
        sizes.guard()


def _error(limit: int, memory: StepMemory, is_whole: bool) -> MemoryLimitError:
    least = math.ceil((memory.peak_bytes + 1) * _MARGIN)
    least = math.ceil(least / MIB) * MIB if least >= 100 * MIB else least
    reach = "this call" if is_whole else "this call, up to a graph break,"
    head = (
        f"memory_limit is {in_bytes(limit)}, but the least that {reach} can meet is {least} bytes "
        f"({in_bytes(least)}). These are alive at its peak:"
    )
    return MemoryLimitError("\n".join([head, *map(_line, memory.at_peak[:_ROWS_NAMED])]), least)


def _line(row: Held) -> str:
    where = " ".join(filter(None, (row.module, row.file and f"{row.file}:{row.line}")))
    return f"  {in_bytes(row.total_bytes)}: {row.op}{f' at {where}' * bool(where)}, {row.why}"

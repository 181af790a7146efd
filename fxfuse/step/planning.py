"""Chooses between Inductor's own way to run a step and the schedules that hold less."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch

from fxfuse.internals.fakes import tensors_in
from fxfuse.internals.lowering import Lowered
from fxfuse.internals.tracing import size_hint
from fxfuse.planner.choice import WORTH_SAVING_AT_NO_COST, WORTH_SOME_TIME
from fxfuse.planner.machine import Machine, machine_for
from fxfuse.step.calls import value_of
from fxfuse.step.fusion import Step
from fxfuse.step.recompute import leaner_schedules, without_needless_drops
from fxfuse.step.schedule import Schedule

_LEAST_SHARE_FREED = 0.2  # a smaller one is within the estimate's error
_ALWAYS_SPARE, _MOST_SPARE = 0.05, 0.5  # of a step's time
_MEMORY_WEIGHT = 1  # a tenth of the peak is worth a tenth of the time
_ENOUGH_GAIN = 4  # by default, no time is spent on a peak that is already so many times lower than as written
_FREE_HAND = 2  # left to itself, Inductor may hold so many times the estimate


@dataclass(frozen=True)
class Goal:
    target: str | None
    fuses: bool
    may_recompute: bool  # a limit may in any case
    # Recomputing may spend what the rewrites won. That varies by process, so it is left out of cache keys.
    seconds_won: float = field(repr=False)
    saved_bytes_won: int
    most_bytes: int | None = None
    most_saved_bytes: int | None = None

    def machine(self, graphs: Lowered) -> Machine:
        devices = (x.device for node in graphs.forward.graph.nodes for x in tensors_in(value_of(node)))
        device = max(devices, key=lambda x: x.type != "cpu", default=torch.device("cpu"))
        return machine_for(device, self.target, self.fuses)


@dataclass(frozen=True)
class Plan:
    unplanned: Schedule
    chosen: Schedule

    @property
    def changes_the_graphs(self) -> bool:
        return self.chosen is not self.unplanned

    @property
    def uncertainty(self) -> int:
        return _FREE_HAND if self.chosen.step.machine.fuses and not self.changes_the_graphs else 1

    def fits(self, most_bytes: int) -> bool:
        return self.uncertainty * self.chosen.peak_bytes <= most_bytes


def is_worth_planning(graphs: Lowered, goal: Goal) -> bool:
    tensors = (x for node in graphs.forward.graph.nodes if node.args for x in tensors_in(value_of(node)))
    made = sum((size_hint(x.numel()) or 0) * x.element_size() for x in tensors)
    return goal.most_bytes is not None or made > WORTH_SOME_TIME


def unplanned(graphs: Lowered, machine: Machine) -> Schedule:
    from fxfuse.internals.scheduler import reorder_for_locality

    if graphs.backward is None and machine.fuses:  # as Inductor will
        reorder_for_locality(graphs.forward.graph)
    return Schedule(Step(graphs, machine, is_planned=False))


def plan_for(graphs: Lowered, goal: Goal) -> Plan:
    """Where no schedule meets `most_bytes`, it gives the leanest."""
    machine = goal.machine(graphs)
    orders = [Schedule(Step(graphs, machine, is_planned=machine.fuses))]
    default = unplanned(graphs, machine)
    if not (default.step.can_be_rewritten and is_worth_planning(graphs, goal)):
        return Plan(default, default)
    if graphs.backward is None and machine.fuses:
        orders.append(Schedule(Step(graphs, machine, is_planned=True)))
    first = min(orders, key=lambda x: x.peak_bytes)
    plan = Plan(default, _by_default(default, first, goal) if machine.fuses else default)
    if goal.most_bytes is None:
        return plan
    if goal.most_saved_bytes is not None and plan.chosen.saved_bytes > goal.most_saved_bytes:
        first = _saving_little(first, goal.most_saved_bytes)
    elif plan.fits(goal.most_bytes):
        return plan
    return Plan(default, _within(first, goal.most_bytes))


def _by_default(default: Schedule, first: Schedule, goal: Goal) -> Schedule:
    if default.peak_bytes <= WORTH_SAVING_AT_NO_COST:
        return default

    def pays(schedule: Schedule) -> bool:
        is_free = schedule.seconds <= (1 + _ALWAYS_SPARE) * first.seconds
        least = WORTH_SAVING_AT_NO_COST if is_free else WORTH_SOME_TIME
        return default.peak_bytes - schedule.peak_bytes >= max(least, _LEAST_SHARE_FREED * default.peak_bytes)

    def price(schedule: Schedule) -> float:
        return schedule.seconds / first.seconds + _MEMORY_WEIGHT * schedule.peak_bytes / default.peak_bytes

    spare = min(max(goal.seconds_won, 0) + _ALWAYS_SPARE * first.seconds, _MOST_SPARE * first.seconds)
    enough, options = (default.peak_bytes + goal.saved_bytes_won) // _ENOUGH_GAIN, []
    for schedule in leaner_schedules(first, first.seconds + spare):
        options += [schedule] * pays(schedule)
        if not goal.may_recompute or schedule.peak_bytes <= enough:
            break
    best = min(options, key=price, default=default)
    fewer = without_needless_drops(best, max(best.peak_bytes, enough))
    return fewer if pays(fewer) else best


def _within(first: Schedule, most_bytes: int) -> Schedule:
    for schedule in leaner_schedules(first):
        if schedule.peak_bytes <= most_bytes:
            return schedule if first.drops else without_needless_drops(schedule, most_bytes)
    return schedule


def _saving_little(first: Schedule, most_saved_bytes: int) -> Schedule:
    """With as much again held between the passes, only what is saved is at the peak."""
    for schedule in leaner_schedules(Schedule(first.step, between_passes=2 * first.peak_bytes)):
        if schedule.saved_bytes <= most_saved_bytes:
            break
    return Schedule(first.step, schedule.drops)

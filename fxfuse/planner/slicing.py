"""Cuts labels into blocks until a contraction's scratch fits a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fxfuse.planner.blocks import count_of
from fxfuse.planner.cost import Cost, loop_cost
from fxfuse.planner.design import fastest_within
from fxfuse.planner.machine import Machine
from fxfuse.planner.network import Network
from fxfuse.planner.plan import Plan, plan_for, ranked_plans

_MOST_FLOPS = 2  # times those of the unsliced plan
_MOST_BLOCKS = 2**16
_ORDERS_TRIED = 3


@dataclass(frozen=True)
class Slicing:
    """`plan` is for one block, whose sizes are those of the plan's network."""

    plan: Plan
    blocks: int
    cost: Cost


@functools.lru_cache(maxsize=1024)
def slicing_for(network: Network, machine: Machine, budget: int) -> Slicing:
    return fastest_within(_slicings(network, machine), lambda x: x.cost, budget, "this contraction")


def least_budget(network: Network, machine: Machine) -> int:
    return min(slicing.cost.scratch_bytes for slicing in _slicings(network, machine))


@functools.lru_cache(maxsize=256)
def _slicings(network: Network, machine: Machine) -> tuple[Slicing, ...]:
    """They do not depend on the budget, so the least that an error gives can be met."""
    machine = replace(machine, fuses=False)
    plans = ranked_plans(network, machine)
    most_flops = _MOST_FLOPS * plans[0].cost.flops
    cheap = [plan for plan in plans if plan.cost.flops <= most_flops][:_ORDERS_TRIED]
    return tuple(slicing for plan in cheap for slicing in _halvings(plan, machine, most_flops))


def _halvings(whole: Plan, machine: Machine, most_flops: int) -> Iterator[Slicing]:
    """Each halves the label that frees the most memory for the time that it adds."""
    current = _sliced(whole, whole.network.sizes, machine)
    while True:
        yield current
        sizes, before = current.plan.network.sizes, current.cost
        halved = ((*sizes[:n], (size + 1) // 2, *sizes[n + 1 :]) for n, size in enumerate(sizes) if size > 1)
        options = [
            option
            for option in (_sliced(whole, smaller, machine) for smaller in halved)
            if option.cost.flops <= most_flops and option.blocks <= _MOST_BLOCKS
        ]
        if not options:
            return
        current = max(options, key=lambda option: _worth(before, option.cost))


def _worth(before: Cost, after: Cost) -> float:
    """Negative for a first cut that adds copies of the blocks, which only later cuts make up for."""
    freed = 1 - after.temporary_bytes / max(before.temporary_bytes, 1)
    return freed / (max(after.seconds / before.seconds - 1, 0.0) + 0.02) if freed > 0 else freed


def _sliced(whole: Plan, sizes: tuple[int, ...], machine: Machine) -> Slicing:
    network = whole.network
    plan = plan_for(replace(network, sizes=sizes), whole.order, machine)
    counts = list(map(count_of, network.sizes, sizes))
    blocks, result = math.prod(counts), plan.network.bytes(network.output)
    sums_blocks = any(count > 1 for label, count in enumerate(counts) if label not in network.output)
    # A block's result, and its running sum in fp32 or wider.
    held = result + sums_blocks * result * max(4 // network.dtype.itemsize, 1)
    # A block is no longer dense, so a matmul may copy it.
    held += sum(
        plan.network.bytes(labels)
        for labels in network.operands
        if len(labels) > 2 and any(counts[label] > 1 for label in labels)
    )
    each = plan.cost + loop_cost(machine, result * (1 + sums_blocks), result)
    cost = Cost(
        each.seconds * blocks,
        each.flops * math.prod(network.sizes) // math.prod(sizes),
        each.temporary_bytes + held,
        each.scratch_bytes + held,
    )
    return Slicing(plan, blocks, cost)

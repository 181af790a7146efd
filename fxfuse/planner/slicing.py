"""Cuts labels into blocks until a contraction's scratch fits a budget."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fxfuse.planner.blocks import count_of
from fxfuse.planner.cost import Cost, copy_slowdown, loop_cost
from fxfuse.planner.design import fastest_within
from fxfuse.planner.machine import Machine
from fxfuse.planner.network import Network
from fxfuse.planner.plan import Plan, plan_for, ranked_plans

_MOST_FLOPS = 2  # times those of the unsliced plan
_ALIKE_FLOPS = 1.1  # which of such orders ranks first must not decide the least budget
_MOST_BLOCKS = 2**16
_CACHE_LINE_BYTES = 64
_ORDERS_TRIED = 6
_WEIGHTS_OF_TIME = (0.1, 1, 2, 3, 5, 10)


@dataclass(frozen=True)
class Slicing:
    """`plan` is for one block, whose sizes are those of the plan's network."""

    plan: Plan
    blocks: int
    cost: Cost


@functools.lru_cache(maxsize=1024)
def slicing_for(network: Network, machine: Machine, budget: int) -> Slicing:
    """A saved graph has a budget that was met when another order ranked first, so FLOPs give way to it."""
    slicings = _slicings(network, machine, least_budget(network, machine) > budget)
    return fastest_within(slicings, lambda x: x.cost, budget, "this contraction")


def least_budget(network: Network, machine: Machine) -> int:
    return min(slicing.cost.scratch_bytes for slicing in _slicings(network, machine, False))


@functools.lru_cache(maxsize=256)
def _slicings(network: Network, machine: Machine, from_any_order: bool) -> tuple[Slicing, ...]:
    """They do not depend on the budget, so the least that an error gives can be met."""
    machine = replace(machine, fuses=False)
    plans = ranked_plans(network, machine)
    alike = (x for x in plans if from_any_order or x.cost.flops <= _ALIKE_FLOPS * plans[0].cost.flops)
    most_flops = _MOST_FLOPS * max(plan.cost.flops for plan in alike)
    cheap = [plan for plan in plans if plan.cost.flops <= most_flops][:_ORDERS_TRIED]
    level = [(plan, _sliced(plan, network.sizes, machine)) for plan in cheap]
    found: list[Slicing] = []
    while level:  # each has one more halving than the last
        found += [slicing for _, slicing in level]
        cuts = {(whole, sizes): None for whole, slicing in level for sizes in _halvings(slicing)}
        options = ((whole, _sliced(whole, sizes, machine)) for whole, sizes in cuts)
        level = _most_promising(
            [x for x in options if x[1].cost.flops <= most_flops and x[1].blocks <= _MOST_BLOCKS]
        )
    return tuple(found)


def _halvings(slicing: Slicing) -> Iterator[tuple[int, ...]]:
    sizes = slicing.plan.network.sizes
    return ((*sizes[:n], (size + 1) // 2, *sizes[n + 1 :]) for n, size in enumerate(sizes) if size > 1)


def _most_promising(options: list[tuple[Plan, Slicing]]) -> list[tuple[Plan, Slicing]]:
    """The best by each of several weights of time against memory."""

    def price(weight: float, option: tuple[Plan, Slicing]) -> float:
        cost = option[1].cost
        return weight * math.log(cost.seconds) + math.log(cost.scratch_bytes + cost.temporary_bytes + 1)

    kept, rest = [], list(options)
    for weight in _WEIGHTS_OF_TIME[: len(options)]:
        rest.sort(key=functools.partial(price, weight))
        kept.append(rest.pop(0))
    return kept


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
    each += _for_gaps(plan, counts, machine)
    cost = Cost(
        each.seconds * blocks,
        each.flops * math.prod(network.sizes) // math.prod(sizes),
        each.temporary_bytes + held,
        each.scratch_bytes + held,
    )
    return Slicing(plan, blocks, cost)


def _for_gaps(block: Plan, counts: list[int], machine: Machine) -> Cost:
    """A block lies in short runs within its tensor, and a matmul copies it to merge a dim that is cut."""
    network, passes = block.network, 0.0
    for number, labels in enumerate((*network.operands, network.output)):
        if cut := [place for place, label in enumerate(labels) if counts[label] > 1]:
            groups = [x for step in block.steps if number in step.tensors for x in step.groups or ()]
            is_copied = number < len(network.operands) and any(
                counts[label] > 1 for group in groups for label in group[1:] if label in labels
            )
            run = network.count(labels[cut[-1] :])
            slowdown = copy_slowdown(machine, run, counts[labels[-1]])
            unread = max(_CACHE_LINE_BYTES / (run * network.dtype.itemsize) - 1, 0)
            passes += (2 * is_copied + slowdown - 1 + unread) * network.bytes(labels)
    return Cost(passes / machine.bandwidth)

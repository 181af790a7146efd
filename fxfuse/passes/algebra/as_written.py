"""What a set of ops costs as it stands, after Inductor's fusion where that applies."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.index import Axis, Index
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Pointwise, Term, Total
from fxfuse.ir.values import Op, Value
from fxfuse.passes.algebra.product import product_of
from fxfuse.passes.lift.facts import Facts
from fxfuse.passes.lift.products import MATMULS, REDUCTIONS
from fxfuse.passes.lift.step import RULES, Step
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, loop_cost
from fxfuse.planner.network import Network
from fxfuse.planner.plan import plan_for, ranked_plans

_BILINEAR_SLOWDOWN = 2  # torch loops over its outputs


def memory_order_of(site: Site, element: Element) -> tuple[Axis, ...]:
    """The axes of a plain element, outermost first."""
    strides = map(size_of, element.value.fake.stride())
    offset = sum((entry * stride for entry, stride in zip(element.index, strides)), Index())
    return tuple(sorted(element.axes, key=lambda axis: -site.facts.example(offset.terms.get(axis, 0))))


def network_of(
    site: Site, factors: Sequence[Element], output: Sequence[Axis], dtype: torch.dtype
) -> tuple[Network, list[Axis]]:
    """Also the axis behind each label. The output keeps those axes that some factor has."""
    orders = [memory_order_of(site, factor) for factor in factors]
    labels = {axis: label for label, axis in enumerate(dict.fromkeys(a for order in orders for a in order))}
    network = Network(
        tuple(tuple(labels[axis] for axis in order) for order in orders),
        tuple(labels[axis] for axis in output if axis in labels),
        tuple(site.facts.example(axis.size) for axis in labels),
        dtype,
        trained=frozenset(place for place, x in enumerate(factors) if site.needs_grad(x.value)),
        converted=frozenset(place for place, x in enumerate(factors) if x.axes and x.dtype != dtype),
    )
    return network, list(labels)


def fuses_onward(site: Site, value: Value, since: int) -> bool:
    """Whether Inductor would compute a pointwise value inside its readers, and never store it."""
    readers = [op for op in value.storage.uses() if op.time >= since]
    is_loop = (op.name and op.name not in MATMULS and "::" not in op.name for op in readers)
    return site.machine.fuses and all(is_loop)


def cost_as_written(site: Site, ops: Collection[Op]) -> Cost:
    """The latest of the ops gives the result, which is no temporary."""
    stages = sorted({op for op in ops if not op.is_view}, key=lambda op: op.time)
    cost, stored, unstored = Cost(), [], set()
    for op in stages:
        size, result = _bytes(site, op.result), op.result
        if op.name in MATMULS:
            cost += _matmul_cost(site, op)
        else:
            is_stored = op.name in REDUCTIONS or not fuses_onward(site, result, op.time + 1)
            stage = _loop_cost(site, op, [x for x in op.reads if x.storage not in unstored], is_stored)
            cost += stage if is_stored or op is not stages[-1] else Cost(flops=stage.flops)
            if not is_stored:
                unstored.add(result.storage)
                continue
        unstored.discard(result.storage)
        if op is not stages[-1] and not op.written:
            stored.append(size)
    # As for a plan: autograd saves them all, and the largest gets a gradient.
    saved, largest = sum(stored) + 2 * max(stored, default=0), max(stored, default=0)
    trains = any(site.needs_grad(op.result) for op in stages)
    scratch = cost.scratch_bytes + (saved if trains else largest)
    return replace(cost, temporary_bytes=cost.temporary_bytes + sum(stored), scratch_bytes=scratch)


def _count(site: Site, value: Value) -> int:
    """Of the elements in memory."""
    strides = map(size_of, value.fake.stride())
    return site.facts.example(product(size for size, stride in zip(value.shape, strides) if stride != 0))


def _bytes(site: Site, value: Value) -> int:
    return _count(site, value) * value.dtype.itemsize


def _loop_cost(site: Site, op: Op, reads: list[Value], is_stored: bool) -> Cost:
    steps = _count(site, op.first if op.name in REDUCTIONS else op.result)
    read = sum(_bytes(site, value) for value in reads)
    cost = loop_cost(site.machine, read, _bytes(site, op.result) * is_stored, steps)
    if not is_stored:
        cost = replace(cost, seconds=cost.seconds - site.machine.launch_seconds)
    return cost.with_gradients(sum(map(site.needs_grad, op.reads)))


def _matmul_cost(site: Site, op: Op) -> Cost:
    result = Element(op.result, tuple(map(Index.over, op.result.shape)), op.time)
    term = RULES[op.name](Step(op, op.result, result.index, op.time, Facts(site.sweep.symbols)))
    total = _total_in(term)
    found = total and product_of(total)
    if not found:
        return Cost()
    network, _ = network_of(site, found.factors, memory_order_of(site, result), result.dtype)
    count = len(network.operands)
    if count > 2 and (op.name == "bilinear" or is_unplanned_einsum(site, op)):
        order = tuple((count + n - 2 if n > 1 else 0, n) for n in range(1, count))
        cost = plan_for(network, order, site.machine, only_matmuls=True).cost
        return replace(cost, seconds=cost.seconds * (_BILINEAR_SLOWDOWN if op.name == "bilinear" else 1))
    return ranked_plans(network, site.machine, only_matmuls=True)[0].cost


def is_unplanned_einsum(site: Site, op: Op) -> bool:
    """Torch contracts it from left to right, as TorchScript does any in a graph that `rewrite` returns."""
    return op.name == "einsum" and len(op.reads) > 2 and (op["path"] is None or not site.sweep.is_guarded)


def _total_in(term: Term | None) -> Total | None:
    while isinstance(term, Pointwise):
        term = term.operands[0]
    return term if isinstance(term, Total) else None

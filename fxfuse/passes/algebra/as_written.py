"""What a set of ops costs as it stands, after Inductor's fusion where that applies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Pointwise, Reduce, Term, is_sum
from fxfuse.ir.values import Op, Storage, Value
from fxfuse.passes.algebra.product import product_of
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.lift.assembly import GATHERS
from fxfuse.passes.lift.pointwise import SCALINGS
from fxfuse.passes.lift.products import MATMULS, REDUCTIONS
from fxfuse.passes.lift.request import LIFTERS, Request
from fxfuse.passes.lift.views import RESHAPES
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, copy_cost, loop_cost
from fxfuse.planner.network import Labels, Network
from fxfuse.planner.plan import becomes_a_loop, groups_of, plan_for, ranked_plans

# Torch loops over the outputs of `bilinear`, and does not choose layouts for the steps of an einsum.
_UNPLANNED_SLOWDOWN = {"bilinear": 2, "einsum": 1.25}
_BATCHED = ("bmm", "matmul", "einsum")
_LIBRARY_WORDS = ("::", "conv", "attention", "sort", "topk", "cumsum", "cdist", "scatter")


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
    return site.machine.fuses and all(is_loop(site, op) for op in value.storage.uses() if op.time >= since)


def is_loop(site: Site, op: Op) -> bool:
    if op.name in _BATCHED and not site.machine.on_gpu and not site.needs_grad(op.result):
        network = _network_of_call(site, op) if len(op.reads) == 2 and op.result.ndim > 1 else None
        return network is not None and _is_batch_of_vectors(site, network)
    is_library_call = op.name in MATMULS or any(word in op.name for word in _LIBRARY_WORDS)
    return bool(op.name) and not is_library_call


def _is_batch_of_vectors(site: Site, network: Network) -> bool:
    left, right = network.operands
    return becomes_a_loop(site.machine, groups_of(left, right, network.output))


def cost_as_written(site: Site, ops: Collection[Op]) -> Cost:
    """The latest of the ops gives the result, which is no temporary."""
    stages = sorted({op for op in ops if not op.is_view}, key=lambda op: op.time)
    cost, memory = Cost(), _Memory()
    for op in stages:
        reads = [value for value in op.reads if value.storage not in memory.unstored]
        is_stored = op.name in TOTALS or not fuses_onward(site, op.result, op.time + 1)
        if op.name in MATMULS:
            stage = _matmul_cost(site, op, reads)
        else:
            stage = _loop_cost(site, op, reads, is_stored)
        cost += stage if is_stored or op is not stages[-1] else Cost(flops=stage.flops)
        memory.read(site, op, stage.scratch_bytes)
        if not is_stored:
            memory.fuse(op)
        elif op is not stages[-1] and not op.written:
            memory.store(op, _bytes(site, op.result))
        else:
            memory.unstored.pop(op.result.storage, None)
    saved, scratch = sum(memory.sizes[storage] for storage in memory.saved), memory.peak()
    if any(site.needs_grad(op.result) for op in stages):  # as for a plan, the largest gets a gradient
        scratch = max(scratch, cost.scratch_bytes + saved + 2 * max(memory.sizes.values(), default=0))
    stored = cost.temporary_bytes + sum(memory.sizes.values())
    return replace(cost, temporary_bytes=stored, scratch_bytes=scratch, saved_bytes=cost.saved_bytes + saved)


class _Memory:
    """The temporaries of some ops, followed in the order in which they run."""

    def __init__(self) -> None:
        self.sizes: dict[Storage, int] = {}
        self.unstored: dict[Storage, set[Storage]] = {}  # with what is read in their place
        self.saved: set[Storage] = set()
        self._spans: dict[Storage, tuple[int, int]] = {}  # from its write to its last read
        self._inner_bytes: dict[int, int] = {}  # by the time of the op that holds them

    def _behind(self, op: Op) -> set[Storage]:
        return {x for value in op.reads for x in self.unstored.get(value.storage, (value.storage,))}

    def read(self, site: Site, op: Op, inner_bytes: int) -> None:
        self._inner_bytes[op.time] = inner_bytes
        for storage in self._behind(op) & self._spans.keys():
            self._spans[storage] = self._spans[storage][0], op.time
        for value in op.reads if op.name in (*MATMULS, *SCALINGS) else ():
            if value.storage in self.sizes and any(site.needs_grad(x) for x in op.reads if x is not value):
                self.saved.add(value.storage)

    def fuse(self, op: Op) -> None:
        self.unstored[op.result.storage] = self._behind(op)

    def store(self, op: Op, size_bytes: int) -> None:
        self.sizes[op.result.storage], self._spans[op.result.storage] = size_bytes, (op.time, op.time)

    def peak(self) -> int:
        changes: Counter[int] = Counter()
        spans = [(self._spans[storage], size) for storage, size in self.sizes.items()]
        for (first, last), size in (*spans, *(((time, time), x) for time, x in self._inner_bytes.items())):
            changes[first] += size
            changes[last + 1] -= size
        return max(accumulate(changes[time] for time in sorted(changes)), default=0)


def _count(site: Site, value: Value) -> int:
    """Of the elements in memory."""
    strides = map(size_of, value.fake.stride())
    return site.facts.example(product(size for size, stride in zip(value.shape, strides) if stride != 0))


def _bytes(site: Site, value: Value) -> int:
    return _count(site, value) * value.dtype.itemsize


def _steps(site: Site, op: Op) -> int:
    if op.name in GATHERS:  # each index is worked out once, however long the row that it picks
        return sum(_count(site, indices) for indices in op.reads[1:])
    return _count(site, op.first if op.name in REDUCTIONS else op.result)


def _loop_cost(site: Site, op: Op, reads: list[Value], is_stored: bool) -> Cost:
    read = sum(_bytes(site, value) for value in reads)
    cost = loop_cost(site.machine, read, _bytes(site, op.result) * is_stored, _steps(site, op))
    if op.name in RESHAPES and not site.machine.fuses and _changes_the_innermost_dim(op):
        cost = copy_cost(site.machine, read, _bytes(site, op.result), run=1)
    if not is_stored:
        cost = replace(cost, seconds=cost.seconds - site.machine.launch_seconds)
    trained = [value for value in op.reads if site.needs_grad(value)]
    if op.name not in ("add", "sub"):
        return cost.with_gradients(len(trained))
    # A sum hands its gradient on as it is. Only an operand that was broadcast needs a pass over it.
    if is_stored and any(_count(site, value) < _count(site, op.result) for value in trained):
        cost += loop_cost(site.machine, _bytes(site, op.result), 0)
    return cost


def _changes_the_innermost_dim(copy: Op) -> bool:
    old, new = (
        [size_of(stride) for size, stride in zip(x.shape, x.fake.stride()) if size != 1][-1:]
        for x in (copy.first, copy.result)
    )
    return new == [1] != old


def _network_of_call(site: Site, op: Op) -> Network | None:
    result = Element(op.result, tuple(map(Index.over, op.result.shape)), op.time)
    total = _total_in(
        LIFTERS[op.name](Request(op, op.result, result.index, op.time, Facts(site.sweep.symbols)))
    )
    found = total and product_of(total)
    if not found:
        return None
    network, axis_of = network_of(site, found.factors, memory_order_of(site, result), result.dtype)
    if op.name == "matmul" and min(value.ndim for value in op.reads) > 2:
        batch = axes_in(result.index[:-2])
        return _with_whole_batch(network, tuple(axis_of.index(axis) for axis in batch if axis in axis_of))
    return network


def copies_a_broadcast(op: Op) -> bool:
    """Whether an operand is the same along some of a matmul's batch dims, so that torch may copy it."""
    if op.name not in _BATCHED or len(op.reads) != 2 or min(x.ndim for x in op.reads) < 3:
        return False
    dims = (pair for x in op.reads for pair in zip(x.shape, map(size_of, x.fake.stride())))
    if any(size != 1 and stride == 0 for size, stride in dims):
        return True
    batch = sum(size != 1 for size in op.result.shape[:-2])
    return op.name == "matmul" and any(0 < sum(size != 1 for size in x.shape[:-2]) < batch for x in op.reads)


def _with_whole_batch(network: Network, batch: Labels) -> Network:
    """`matmul` copies an operand for each entry of the batch that it lacks."""
    lacking = [tuple(label for label in batch if label not in own) for own in network.operands]
    operands = tuple((*missing, *own) for missing, own in zip(lacking, network.operands))
    copied = {place for place, missing in enumerate(lacking) if 0 < len(missing) < len(batch)}
    return replace(network, operands=operands, converted=network.converted | copied)


def _matmul_cost(site: Site, op: Op, stored_reads: list[Value]) -> Cost:
    network = _network_of_call(site, op)
    if network is None:
        return Cost()
    count = len(network.operands)
    if count > 2 and (op.name == "bilinear" or is_unplanned_einsum(site, op)):
        order = tuple((count + n - 2 if n > 1 else 0, n) for n in range(1, count))
        cost = plan_for(network, order, site.machine, only_matmuls=True).cost
        return replace(cost, seconds=cost.seconds * _UNPLANNED_SLOWDOWN[op.name])
    if len(stored_reads) < len(op.reads):  # it is a loop, with the making of an operand fused into it
        read, flops = sum(_bytes(site, x) for x in stored_reads), 2 * network.count(range(len(network.sizes)))
        return loop_cost(site.machine, read, _bytes(site, op.result), flops)
    plan = ranked_plans(network, site.machine, only_matmuls=True)[0]
    if count == 2 and plan.steps:  # torch leaves the result as its one product does, and copies nothing
        plan = plan_for(replace(network, output=plan.steps[-1].result), plan.order, site.machine, True)
    return plan.cost


def is_unplanned_einsum(site: Site, op: Op) -> bool:
    """Torch contracts it from left to right, as TorchScript does any in a graph that `rewrite` returns."""
    return op.name == "einsum" and len(op.reads) > 2 and (op["path"] is None or not site.sweep.is_guarded)


def _total_in(term: Term | None) -> Reduce | None:
    while isinstance(term, Pointwise):
        term = term.operands[0]
    return term if is_sum(term) else None

"""Turns an order into matmuls and loops, costs them, and picks the fastest order."""

from __future__ import annotations

import functools
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import permutations, takewhile
from typing import NamedTuple

import opt_einsum

from fxfuse.planner.cost import VECTOR_LENGTH, Cost, copy_cost, copy_slowdown, loop_cost, matmul_cost
from fxfuse.planner.machine import Machine
from fxfuse.planner.network import Labels, Network
from fxfuse.planner.orders import Order, candidate_orders
from fxfuse.units import in_bytes

_ABOUT_EQUAL = 1.05
_LOOP_MARGIN = 3  # a loop of Inductor's reaches its rate only in a good layout
# Measured on Inductor's loops for a CPU. A GPU's are taken to lose less.
_UNROLLED_SUM, _UNROLLED_SLOWDOWN = 8, 5  # a sum of fewer terms is written out, and gathers each of them
_STRIDED_SLOWDOWN = {False: 30, True: 4}  # where no axis gives whole vectors, by whether it is on a GPU
_CACHED_BYTES = 4 * 2**20


class Groups(NamedTuple):
    """Of `[batch, rows, depth] @ [batch, depth, columns]`."""

    batch: Labels
    rows: Labels
    columns: Labels
    depth: Labels


def groups_of(left: Labels, right: Labels, kept: Labels) -> Groups:
    return Groups(
        batch=tuple(label for label in left if label in right and label in kept),
        rows=tuple(label for label in left if label not in right),
        columns=tuple(label for label in right if label not in left),
        depth=tuple(label for label in left if label not in kept),
    )


@dataclass(frozen=True)
class PlanStep:
    """Multiplies one or two tensors and sums what `result` lacks: by a matmul if it has groups."""

    tensors: tuple[int, ...]
    result: Labels
    groups: Groups | None = None

    def transposed(self) -> PlanStep:
        assert self.groups
        batch, rows, columns, depth = self.groups
        return PlanStep(self.tensors[::-1], (*batch, *columns, *rows), Groups(batch, columns, rows, depth))


@dataclass(frozen=True)
class Plan:
    """Tensors are numbered: the operands, then each step's result."""

    network: Network
    order: Order
    steps: tuple[PlanStep, ...]
    scaled: int  # the smallest tensor, which takes the scale
    cost: Cost

    def __str__(self) -> str:
        """The sizes, then a line for each step, as einsum would spell it."""
        network, tensors = self.network, [*self.network.operands, *(step.result for step in self.steps)]
        lines = [", ".join(f"{_spelled((label,))}={size}" for label, size in enumerate(network.sizes))]
        for step in self.steps:
            equation = f"{','.join(_spelled(tensors[n]) for n in step.tensors)}->{_spelled(step.result)}"
            kind = "matmul" if step.groups else "loop"
            lines.append(f"{equation} by a {kind}, into {in_bytes(network.bytes(step.result))}")
        return "\n".join(lines)

    def formula(self) -> str:
        """On one line, such as `(ab @ (cb @ cd)) -> ad`."""
        names = list(map(_spelled, self.network.operands))
        for step in self.steps:
            joined = (" @ " if step.groups else " * ").join(names[n] for n in sorted(step.tensors))
            names.append(f"({joined})" if len(step.tensors) > 1 else f"sum({joined})")
        return f"{names[-1]} -> {_spelled(self.network.output)}"


def _spelled(labels: Labels) -> str:
    return "".join(map(opt_einsum.get_symbol, labels)) or "1"


@functools.lru_cache(maxsize=1024)
def ranked_plans(network: Network, machine: Machine, only_matmuls: bool = False) -> tuple[Plan, ...]:
    """The best first. At about equal time, less memory wins."""
    plans = [plan_for(network, order, machine, only_matmuls) for order in candidate_orders(network)]
    near = _ABOUT_EQUAL * min(plan.cost.seconds for plan in plans)
    return tuple(sorted(plans, key=lambda p: (max(p.cost.seconds, near), p.cost.scratch_bytes)))


def becomes_a_loop(machine: Machine, groups: Groups) -> bool:
    """On a CPU, Inductor multiplies a batch of matrices by vectors in a loop of its own."""
    return (
        machine.fuses and not machine.on_gpu and bool(groups.batch) and not (groups.rows and groups.columns)
    )


def plan_for(network: Network, order: Order, machine: Machine, only_matmuls: bool = False) -> Plan:
    builder = _Builder(network, machine, only_matmuls)
    numbers = [builder.summed_alone(number) for number in range(len(network.operands))]
    for first, second in order:
        numbers.append(builder.contract(numbers[first], numbers[second]))
    return builder.finish(order, numbers[-1])


@dataclass
class _Tensor:
    labels: Labels
    trains: bool
    unstored: int | None = None  # the bytes behind it, if Inductor computes it within its reader
    held: int = 0  # scratch that is freed once it has been read
    is_made: bool = False  # by a step, so that it is new memory if autograd saves it
    other_layout: Labels | None = None  # a matmul gives its transpose at the same cost
    batch: Labels = ()  # of the matmul that made it


@dataclass
class _Tally:
    cost: Cost = field(default_factory=Cost)
    live: int = 0
    peak: int = 0
    saved: int = 0
    stored: list[int] = field(default_factory=list)

    def store(self, size_bytes: int) -> int:
        self.live += size_bytes
        self.peak = max(self.peak, self.live)
        self.stored.append(size_bytes)
        return size_bytes


class _Builder:
    def __init__(self, network: Network, machine: Machine, only_matmuls: bool) -> None:
        self.network, self.machine, self.only_matmuls = network, machine, only_matmuls
        self.tensors = [
            _Tensor(
                labels,
                place in network.trained,
                network.bytes(labels) if place in network.converted else None,
            )
            for place, labels in enumerate(network.operands)
        ]
        self.readers = Counter(label for labels in (*network.operands, network.output) for label in labels)
        self.steps: list[PlanStep] = []
        self.tally = _Tally()
        self.peak_but_for_result = 0

    def summed_alone(self, number: int) -> int:
        labels = self.tensors[number].labels
        kept = tuple(label for label in labels if self.readers[label] > 1)
        return number if kept == labels else self._loop((number,), kept, labels)

    def contract(self, first: int, second: int) -> int:
        small, large = sorted((first, second), key=lambda n: self.network.count(self.tensors[n].labels))
        own, other = self.tensors[large].labels, self.tensors[small].labels
        self.readers.subtract(label for label in own if label in other)
        space = (*(label for label in other if label not in own), *own)
        kept = tuple(label for label in space if self.readers[label] > 1)
        if kept != space:
            options = [
                (*self._matmul_costs(large, a, small, b, kept), a, b)
                for a in self._layouts(large)
                for b in self._layouts(small)
            ]
            cost, groups, copied, a, b = min(options, key=lambda option: option[0].seconds)
            if self._is_faster_in_two_loops(large, small, kept, space, cost):
                return self._loop((self._loop((large, small), space, space),), kept, space)
            may_loop = self.machine.fuses and not self.only_matmuls  # eager would store every product
            looped = self.loop_cost((large, small), kept, space)
            is_faster = not may_loop or cost.seconds <= _LOOP_MARGIN * looped.seconds
            if is_faster and not becomes_a_loop(self.machine, groups):
                self._choose(large, a)
                self._choose(small, b)
                step = PlanStep((large, small), (*groups.batch, *groups.rows, *groups.columns), groups)
                gathers = map(self._gathered_gradients, (step, step.transposed()))
                straight, flipped = ((x + y).seconds for x, y in zip(self._orientations(groups), gathers))
                step = step.transposed() if flipped < straight else step
                return self._add(step, cost, copied, may_flip=flipped == straight)
        # Eager lays a product out like its larger factor, unless that lacks a label.
        is_free = self.machine.fuses or len(space) > len(own)
        is_last = set(kept) == set(self.network.output) and kept == space and is_free
        return self._loop((large, small), *((self.network.output,) * 2 if is_last else (kept, space)))

    def _is_faster_in_two_loops(
        self, large: int, small: int, kept: Labels, space: Labels, matmul: Cost
    ) -> bool:
        """Eager can multiply and then sum, where a matmul would first have to transpose as large a tensor."""
        own, other = self.tensors[large].labels, self.tensors[small].labels
        if (
            self.machine.fuses
            or self.only_matmuls
            or space != own
            or not (own[-1] in other and own[-1] in kept)
        ):
            return False
        product = self.loop_cost((large, small), space, space)
        total = self.loop_cost((large,), kept, space)
        disorder = self._disorder([self.tensors[large], self.tensors[small]], space)
        slowdown = copy_slowdown(self.machine, self.network.count(takewhile(kept.__contains__, own[::-1])), 1)
        return product.seconds + disorder.seconds + total.seconds * slowdown < matmul.seconds

    def finish(self, order: Order, number: int) -> Plan:
        network, tally, last = self.network, self.tally, self.tensors[number]
        if network.output in self._layouts(number):
            self._choose(number, network.output)
        is_copied = last.unstored is not None or last.labels != network.output
        if is_copied and not network.fuses_onward:
            tally.cost += self._copy_cost(last, last.labels, network.output).with_gradients(last.trains)
        if last.held and not is_copied:
            tally.stored.pop()
            tally.peak = self.peak_but_for_result
        scaled = min(range(len(self.tensors)), key=lambda n: network.count(self.tensors[n].labels))
        if network.is_scaled and not (scaled == number and network.fuses_onward):
            tally.cost += self._copy_cost(self.tensors[scaled]).with_gradients(bool(network.trained))
            tally.peak += tally.store(network.bytes(self.tensors[scaled].labels))
        # Autograd saves them all, and the largest gets a gradient, perhaps with a permuted copy.
        in_training = sum(tally.stored) + 2 * max(tally.stored, default=0)
        scratch = in_training if network.trained else tally.peak
        cost = replace(
            tally.cost, temporary_bytes=sum(tally.stored), scratch_bytes=scratch, saved_bytes=tally.saved
        )
        return Plan(network, order, tuple(self.steps), scaled, cost)

    def _layouts(self, number: int) -> list[Labels]:
        tensor = self.tensors[number]
        return [tensor.labels] if tensor.other_layout is None else [tensor.labels, tensor.other_layout]

    def _choose(self, number: int, layout: Labels) -> None:
        if layout != self.tensors[number].labels:
            place = number - len(self.network.operands)
            self.steps[place], self.tensors[number].labels = self.steps[place].transposed(), layout

    def _read_bytes(self, tensor: _Tensor) -> int:
        return self.network.bytes(tensor.labels) if tensor.unstored is None else tensor.unstored

    def _copy_cost(self, tensor: _Tensor, old: Labels = (), new: Labels = ()) -> Cost:
        """From one layout to another."""
        size = self.network.bytes(tensor.labels)
        return copy_cost(self.machine, self._read_bytes(tensor), size, *self._run_and_stride(old, new))

    def _run_and_stride(self, old: Labels, new: Labels) -> tuple[int, int]:
        old, new = (
            tuple(label for label in labels if self.network.sizes[label] > 1) for labels in (old, new)
        )
        if old == new:
            return sys.maxsize, 1
        run = [label for label, _ in takewhile(lambda pair: pair[0] == pair[1], zip(old[::-1], new[::-1]))]
        return self.network.count(run), self.network.count(old[old.index(new[-1]) + 1 :])

    def _gradients(self, numbers: tuple[int, ...]) -> int:
        return sum(self.tensors[number].trains for number in numbers)

    def _orientations(self, groups: Groups) -> list[Cost]:
        """Of the matmul and of the one that gives its transpose."""
        batch, rows, columns, depth = map(self.network.count, groups)
        sides = (rows, columns), (columns, rows)
        return [matmul_cost(self.machine, self.network.dtype, batch, *each, depth) for each in sides]

    def _gathered_gradients(self, step: PlanStep) -> Cost:
        """A gradient may come back with an earlier batch innermost, so that BLAS gathers each matrix."""
        assert step.groups
        size = sum(
            self.network.bytes(tensor.labels)
            for number, inner in zip(step.tensors, (step.groups.depth, step.groups.columns))
            if (tensor := self.tensors[number]).trains and inner and inner[-1] in tensor.batch
        )
        return copy_cost(self.machine, size, size, run=1) if size and not self.machine.fuses else Cost()

    def _matmul_costs(
        self, first: int, left: Labels, second: int, right: Labels, kept: Labels
    ) -> tuple[Cost, Groups, list[int]]:
        groups = groups_of(left, right, kept)
        cost = min(self._orientations(groups), key=lambda cost: cost.seconds)
        cost, copied = cost.with_gradients(self._gradients((first, second))), []
        for number, layout, free in ((first, left, groups.rows), (second, right, groups.columns)):
            tensor = self.tensors[number]
            if tensor.unstored is not None or not _is_matrix_view(layout, groups.batch, free, groups.depth):
                packed = _packed_order(layout, groups.batch, free, groups.depth)
                cost += self._copy_cost(tensor, layout, packed).with_gradients(tensor.trains)
                copied.append(self.network.bytes(layout))
            elif layout[: len(groups.batch)] != groups.batch:  # each matrix is scattered over memory
                cost += Cost(2 * self.network.bytes(layout) / self.machine.bandwidth)
        return cost, groups, copied

    def loop_cost(self, numbers: tuple[int, ...], kept: Labels, space: Labels) -> Cost:
        tensors, machine = [self.tensors[number] for number in numbers], self.machine
        flops = self.network.count(space) * (len(numbers) - 1 + (kept != space))
        read = sum(self._read_bytes(x) * self._readings(x, kept) for x in tensors)
        if machine.fuses and kept != space and len(numbers) > 1:
            machine = replace(
                machine, loop_flops=machine.loop_flops / self._loop_slowdown(tensors, kept, space)
            )
        return loop_cost(machine, read, self.network.bytes(kept), flops).with_gradients(
            self._gradients(numbers)
        )

    def _readings(self, tensor: _Tensor, kept: Labels) -> int:
        """A tensor that leaves the cache is read again for each turn of the loops around its own."""
        if not self.machine.fuses or self._read_bytes(tensor) <= _CACHED_BYTES:
            return 1
        around = takewhile(lambda label: label not in tensor.labels, kept)
        return self.network.count(around)

    def _loop_slowdown(self, tensors: list[_Tensor], kept: Labels, space: Labels) -> float:
        """A loop reaches its rate along a summed axis, or the result's last, that no operand strides over."""
        summed = tuple(label for label in space if label not in kept)
        for run in (summed, kept[-1:]):
            along = [x.labels for x in tensors if set(run) & set(x.labels)]
            if self.network.count(run) >= VECTOR_LENGTH and all(labels[-1] in run for labels in along):
                return 1
        is_contiguous = all(x.labels[-1] in summed for x in tensors if x.labels)
        if is_contiguous or self.network.count(summed) < _UNROLLED_SUM:
            return 1 if self.machine.on_gpu else _UNROLLED_SLOWDOWN
        return _STRIDED_SLOWDOWN[self.machine.on_gpu]

    def _gradient_loops(self, own: _Tensor, other: _Tensor) -> float:
        """For a factor of an outer product, as a weight in `w[d, c] * x[t, d]`, in multiples of the product.

        Its gradient walks down each column of the other factor, many times over.
        """
        mine, others = set(own.labels), set(other.labels)
        if not own.trains or mine <= others or others <= mine:
            return 0
        strides = other.labels[-1] in mine and self._read_bytes(other) > _CACHED_BYTES
        return _STRIDED_SLOWDOWN[self.machine.on_gpu] if strides else 1

    def _save_for_gradients(self, numbers: tuple[int, ...]) -> None:
        """Each factor is needed for the other's gradient."""
        for own, other in zip(numbers, numbers[::-1]) if len(numbers) > 1 else ():
            if self.tensors[own].is_made and self.tensors[other].trains:
                self.tally.saved += self.network.bytes(self.tensors[own].labels)

    def _loop(self, numbers: tuple[int, ...], kept: Labels, space: Labels) -> int:
        tensors = [self.tensors[number] for number in numbers]
        if not self.machine.fuses:
            copied = [self.network.bytes(x.labels) for x in tensors if x.unstored is not None]
            cost = self.loop_cost(numbers, kept, space) + self._disorder(tensors, space)
            return self._add(PlanStep(numbers, kept), cost, copied)
        if kept != space:
            return self._add(PlanStep(numbers, kept), self.loop_cost(numbers, kept, space), [])
        flops = self.network.count(space)
        loops = 1 + sum(self._gradient_loops(*pair) for pair in permutations(tensors, 2))
        self.tally.cost += Cost(loops * flops / self.machine.loop_flops, flops)
        self.steps.append(PlanStep(numbers, kept))
        read, held = sum(map(self._read_bytes, tensors)), sum(x.held for x in tensors)
        self.tensors.append(_Tensor(kept, bool(self._gradients(numbers)), read, held))
        return len(self.tensors) - 1

    def _disorder(self, tensors: list[_Tensor], space: Labels) -> Cost:
        """What an eager loop loses on a factor that lies in another order, or that ends its runs early."""
        slowdown = max(self._slowdown_by(tensor.labels, space) for tensor in tensors) if space else 1
        return Cost((slowdown - 1) * self.network.bytes(space) / self.machine.bandwidth)

    def _slowdown_by(self, labels: Labels, space: Labels) -> float:
        is_read_along = space[-1] in labels
        alike = self.network.count(takewhile(lambda label: (label in labels) == is_read_along, space[::-1]))
        run, stride = self._run_and_stride(labels, tuple(label for label in space if label in labels))
        return copy_slowdown(self.machine, min(run, alike) if is_read_along else alike, stride)

    def _add(self, step: PlanStep, cost: Cost, copied: list[int], may_flip: bool = False) -> int:
        tally = self.tally
        tally.cost += cost
        self._save_for_gradients(step.tensors)
        freed = sum(map(tally.store, copied)) + sum(self.tensors[number].held for number in step.tensors)
        self.peak_but_for_result = tally.peak
        held = tally.store(self.network.bytes(step.result))
        tally.live -= freed
        other = step.transposed().result if may_flip else None
        self.steps.append(step)
        trains, batch = bool(self._gradients(step.tensors)), step.groups.batch if step.groups else ()
        self.tensors.append(_Tensor(step.result, trains, None, held, True, other, batch))
        return len(self.tensors) - 1


def _packed_order(layout: Labels, batch: Labels, free: Labels, depth: Labels) -> Labels:
    """The layout into which a matmul's operand is copied. It keeps the innermost label if it can."""
    return (*batch, *depth, *free) if layout and layout[-1] in free else (*batch, *free, *depth)


def _is_matrix_view(layout: Labels, batch: Labels, free: Labels, depth: Labels) -> bool:
    """Whether BLAS can read it as it lies."""
    return layout in (
        (*batch, *free, *depth),
        (*batch, *depth, *free),
        *([(*free, *batch, *depth)] if depth else []),
        *([(*depth, *batch, *free)] if free else []),
    )

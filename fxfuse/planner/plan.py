"""Turns an order into matmuls and loops, costs them, and picks the fastest order."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import NamedTuple

from fxfuse.planner.cost import Cost, copy_cost, loop_cost, matmul_cost
from fxfuse.planner.machine import Machine
from fxfuse.planner.network import Labels, Network
from fxfuse.planner.orders import Order, candidate_orders

_ABOUT_EQUAL = 1.05
_LOOP_MARGIN = 3  # a loop of Inductor's reaches its rate only in a good layout
_SHORTEST_RUN = 8  # elements that must stay together for a copy to run at full speed


class Groups(NamedTuple):
    """Of `[batch, rows, depth] @ [batch, depth, columns]`."""

    batch: Labels
    rows: Labels
    columns: Labels
    depth: Labels


@dataclass(frozen=True)
class Step:
    """Multiplies one or two tensors and sums what `result` lacks: by a matmul if it has groups."""

    tensors: tuple[int, ...]
    result: Labels
    groups: Groups | None = None

    def transposed(self) -> Step:
        assert self.groups
        batch, rows, columns, depth = self.groups
        return Step(self.tensors[::-1], (*batch, *columns, *rows), Groups(batch, columns, rows, depth))


@dataclass(frozen=True)
class Plan:
    """Tensors are numbered: the operands, then each step's result."""

    network: Network
    order: Order
    steps: tuple[Step, ...]
    scaled: int  # the smallest tensor, which takes the scale
    cost: Cost


@functools.lru_cache(maxsize=1024)
def ranked_plans(network: Network, machine: Machine, only_matmuls: bool = False) -> tuple[Plan, ...]:
    """The best first. At about equal time, less memory wins."""
    plans = [plan_for(network, order, machine, only_matmuls) for order in candidate_orders(network)]
    near = _ABOUT_EQUAL * min(plan.cost.seconds for plan in plans)
    return tuple(sorted(plans, key=lambda p: (max(p.cost.seconds, near), p.cost.scratch_bytes)))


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
    other_layout: Labels | None = None  # a matmul gives its transpose at the same cost


@dataclass
class _Tally:
    cost: Cost = field(default_factory=Cost)
    live: int = 0
    peak: int = 0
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
        self.steps: list[Step] = []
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
            may_loop = self.machine.fuses and not self.only_matmuls  # eager would store every product
            looped = self._loop_cost((large, small), kept, space)
            if not may_loop or cost.seconds <= _LOOP_MARGIN * looped.seconds:
                self._choose(large, a)
                self._choose(small, b)
                step = Step((large, small), (*groups.batch, *groups.rows, *groups.columns), groups)
                straight, flipped = self._orientations(groups)
                step = step.transposed() if flipped.seconds < straight.seconds else step
                return self._add(step, cost, copied, may_flip=flipped.seconds == straight.seconds)
        is_last = set(kept) == set(self.network.output) and kept == space
        return self._loop((large, small), *((self.network.output,) * 2 if is_last else (kept, space)))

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
        saved = sum(tally.stored) + 2 * max(tally.stored, default=0)
        scratch = saved if network.trained else tally.peak
        cost = replace(tally.cost, temporary_bytes=sum(tally.stored), scratch_bytes=scratch)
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
        run = [label for label, _ in takewhile(lambda pair: pair[0] == pair[1], zip(old[::-1], new[::-1]))]
        transposes = old != new and self.network.count(run) < _SHORTEST_RUN
        return copy_cost(
            self.machine, self._read_bytes(tensor), self.network.bytes(tensor.labels), transposes
        )

    def _gradients(self, numbers: tuple[int, ...]) -> int:
        return sum(self.tensors[number].trains for number in numbers)

    def _orientations(self, groups: Groups) -> list[Cost]:
        """Of the matmul and of the one that gives its transpose."""
        batch, rows, columns, depth = map(self.network.count, groups)
        sides = (rows, columns), (columns, rows)
        return [matmul_cost(self.machine, self.network.dtype, batch, *each, depth) for each in sides]

    def _matmul_costs(
        self, first: int, left: Labels, second: int, right: Labels, kept: Labels
    ) -> tuple[Cost, Groups, list[int]]:
        groups = Groups(
            batch=tuple(label for label in left if label in right and label in kept),
            rows=tuple(label for label in left if label not in right),
            columns=tuple(label for label in right if label not in left),
            depth=tuple(label for label in left if label not in kept),
        )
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

    def _loop_cost(self, numbers: tuple[int, ...], kept: Labels, space: Labels) -> Cost:
        read = sum(self._read_bytes(self.tensors[number]) for number in numbers)
        flops = self.network.count(space) * (len(numbers) - 1 + (kept != space))
        cost = loop_cost(self.machine, read, self.network.bytes(kept), flops)
        return cost.with_gradients(self._gradients(numbers))

    def _loop(self, numbers: tuple[int, ...], kept: Labels, space: Labels) -> int:
        tensors = [self.tensors[number] for number in numbers]
        if not self.machine.fuses:
            copied = [self.network.bytes(x.labels) for x in tensors if x.unstored is not None]
            return self._add(Step(numbers, kept), self._loop_cost(numbers, kept, space), copied)
        if kept != space:
            return self._add(Step(numbers, kept), self._loop_cost(numbers, kept, space), [])
        flops = self.network.count(space)
        self.tally.cost += Cost(flops / self.machine.loop_flops, flops)
        self.steps.append(Step(numbers, kept))
        read, held = sum(map(self._read_bytes, tensors)), sum(x.held for x in tensors)
        self.tensors.append(_Tensor(kept, bool(self._gradients(numbers)), read, held))
        return len(self.tensors) - 1

    def _add(self, step: Step, cost: Cost, copied: list[int], may_flip: bool = False) -> int:
        tally = self.tally
        tally.cost += cost
        freed = sum(map(tally.store, copied)) + sum(self.tensors[number].held for number in step.tensors)
        self.peak_but_for_result = tally.peak
        held = tally.store(self.network.bytes(step.result))
        tally.live -= freed
        other = step.transposed().result if may_flip else None
        self.steps.append(step)
        self.tensors.append(_Tensor(step.result, bool(self._gradients(step.tensors)), None, held, other))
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

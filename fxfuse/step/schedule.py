"""The order in which kernels run, some of them again, and the bytes that are alive at each moment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fxfuse.internals.lowering import FREES_TANGENTS, is_tangent
from fxfuse.step.calls import Kind, bytes_of
from fxfuse.step.fusion import Kernel, Step, Stored


class Drop(NamedTuple):
    """From the kernel of this number on, whoever needs these values has them made again."""

    before: int
    values: frozenset[Stored]


@dataclass(eq=False)
class Buffer:
    """One making of a value. It lives from moment `first` to moment `last`."""

    value: Stored
    first: int
    last: int
    due: int  # the number of the kernel for which it is made
    dropped_before: float = np.inf
    uses: list[Run] = field(default_factory=list)
    is_output: bool = False


@dataclass(eq=False)
class Run:
    kernel: Kernel
    due: int
    moment: int
    reads: list[Buffer]
    makes: list[Buffer]


class Schedule:
    """A moment is one library call, or all the loops between two: Inductor may fuse those in any way."""

    def __init__(self, step: Step, drops: Iterable[Drop] = (), between_passes: int = 0) -> None:
        self.step, self.drops, self.between_passes = step, tuple(drops), between_passes
        self.runs: list[Run] = []
        self.buffers: dict[Stored, list[Buffer]] = defaultdict(list)
        self.starts: list[int] = []  # for each kernel, the moment of the first run that is made for it
        self._resident: dict[Stored, Buffer] = {}
        dropped: dict[int, list[Stored]] = defaultdict(list)
        for drop in self.drops:
            dropped[drop.before] += drop.values
        for value in (x for x in step.stored.values() if x.maker is None):
            self._make(
                value, 0, -1 if value.node.graph is step.graphs.forward.graph else step.backward_starts
            )
        for kernel in step.kernels:
            for value in dropped.get(kernel.number, ()):
                if buffer := self._resident.pop(value, None):
                    buffer.dropped_before = kernel.number
            count = len(self.runs)
            for each in (*self._missing(kernel), kernel):
                self._run(each, kernel.number)
            self.starts.append(self.runs[count].moment)
        self.moments = self.runs[-1].moment + 1
        self.backward_starts = (self.starts + [self.moments])[step.backward_starts]
        self._keep_the_callers_tensors()

    def _missing(self, kernel: Kernel) -> list[Kernel]:
        found = [kernel]
        for each in found:
            makers = (x.maker for x in each.reads if x not in self._resident)
            found += [maker for maker in dict.fromkeys(makers) if maker and maker not in found]
        return sorted(found[1:], key=lambda each: each.number)

    def _run(self, kernel: Kernel, due: int) -> None:
        previous = self.runs[-1] if self.runs else None
        moment = previous.moment + (Kind.LIBRARY in (kernel.kind, previous.kernel.kind)) if previous else 0
        reads = [self._resident[x] for x in kernel.reads]
        run = Run(kernel, due, moment, reads, [self._make(x, moment, due) for x in kernel.makes])
        for buffer in reads:
            buffer.last = moment
            buffer.uses.append(run)
            buffer.is_output |= kernel.root.op == "output"
        self.runs.append(run)

    def _make(self, value: Stored, moment: int, due: int) -> Buffer:
        if earlier := self._resident.get(value):
            earlier.dropped_before = due
        self._resident[value] = Buffer(value, moment, moment, due)
        self.buffers[value].append(self._resident[value])
        return self._resident[value]

    def _keep_the_callers_tensors(self) -> None:
        """It holds the results, and the gradients that it gets, until the step ends."""
        for buffer in self.all_buffers():
            if is_given := is_tangent(buffer.value.node):
                buffer.first, buffer.last = self.backward_starts, max(buffer.last, self.backward_starts)
            if buffer.is_output or (is_given and not FREES_TANGENTS):
                buffer.last = self.moments - 1

    def all_buffers(self) -> Iterator[Buffer]:
        return (buffer for buffers in self.buffers.values() for buffer in buffers)

    @cached_property
    def saved(self) -> list[Buffer]:
        start = self.step.backward_starts
        return [x for x in self.all_buffers() if x.due < start and x.uses and x.uses[-1].due >= start]

    @property
    def saved_bytes(self) -> int:
        return sum(buffer.value.bytes for buffer in self.saved)

    def end_of(self, buffer: Buffer) -> int:
        """The first moment at which it takes no memory of its own."""
        return buffer.last + (buffer not in self._overwritten)

    @cached_property
    def _overwritten(self) -> set[Buffer]:
        """Those that hand their memory to the result of their last reader."""
        found = set()
        for run in (x for x in self.runs if x.kernel.overwrites):
            alike = (x for x in run.reads if x.value in run.kernel.overwrites)
            found.update([x for x in alike if self._is_done_with(x, run)][:1])
        return found

    def _is_done_with(self, buffer: Buffer, run: Run) -> bool:
        others = (x for x in buffer.uses if x.moment == run.moment and x is not run)
        is_last = buffer.uses[-1] is run and not buffer.is_output
        return is_last and all(not set(x.makes).isdisjoint(run.reads) for x in others)

    def with_drops(self, drops: Iterable[Drop]) -> Schedule:
        return Schedule(self.step, drops, self.between_passes)

    @cached_property
    def live(self) -> np.ndarray:
        """Bytes at each moment."""
        return self._live(lambda value: value.bytes, lambda kernel: 1)

    def peak_at(self, measure: Callable[[Any], int]) -> int:
        """At other values of the symbolic sizes. An op's scratch is taken to grow as its operands do."""
        sizes = {x: measure(bytes_of(x.node)) if x.bytes else 0 for x in self.buffers}

        def growth(kernel: Kernel) -> float:
            return max((sizes[x] / x.bytes for x in (*kernel.reads, *kernel.makes) if x.bytes), default=1)

        return int(self._live(sizes.__getitem__, growth).max())

    def _live(self, size_of: Callable[[Stored], int], growth: Callable[[Kernel], float]) -> np.ndarray:
        changes = [0] * (self.moments + 1)
        for buffer in self.all_buffers():
            size = size_of(buffer.value)
            changes[buffer.first] += size
            changes[self.end_of(buffer)] -= size
        live = np.cumsum(changes[:-1], dtype=np.int64)
        for run in (x for x in self.runs if x.kernel.cost.scratch_bytes):
            live[run.moment] += int(run.kernel.cost.scratch_bytes * growth(run.kernel))
        live[self.backward_starts - 1] += self.between_passes
        return live

    @property
    def peak_bytes(self) -> int:
        return int(self.live.max())

    @cached_property
    def seconds(self) -> float:
        return sum(run.kernel.cost.seconds for run in self.runs)

    @property
    def repeats(self) -> list[Run]:
        return [run for run in self.runs if run.kernel.number != run.due]

    @property
    def recomputing_seconds(self) -> float:
        return sum(run.kernel.cost.seconds for run in self.repeats)

    @property
    def is_sound(self) -> bool:
        return all(buffer.value.may_be_saved for buffer in self.saved)

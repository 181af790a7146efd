"""What a region costs as written and as a stream, and the blocks at which the stream costs least."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fxfuse.ir.cuts import WHOLE
from fxfuse.kernels.stream.design import halved_step
from fxfuse.passes.rules.stream.bodies import Body, Piece
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.reductions import is_reduced
from fxfuse.passes.rules.stream.regions import Region, leaves
from fxfuse.passes.rules.stream.results import combiner_of, least_steps
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.planner.blocks import aligned_step, block_bytes, count_of, longest_step, step_bytes
from fxfuse.planner.cost import Cost, loop_cost, matmul_cost
from fxfuse.planner.machine import Machine

_LOOP_FLOPS = 4  # for each element: a mean of cheap ops and of those like `exp`
_BLOCK_SECONDS = 60e-6  # in Python, to find a block's operands and call its body
_CACHE_SPEEDUP = 2
_LEAST_FILLING_GAIN = 0.98  # of the time, for a block that takes all the memory it may
_LEAST_BYTES = 2**18  # no smaller block is faster


class _Tally:
    """Some tensors in the order in which they are made, at any lengths of block."""

    def __init__(
        self,
        graph: Graph,
        machine: Machine,
        made: Mapping[Piece, Sequence[Piece | None]],
        ends: Collection[Piece],
    ) -> None:
        self._graph, self._machine, self._made = graph, machine, made
        # A write leaves its value where it was, so what is in memory may be an earlier version.
        self.stored = {x for x in made if x in ends or graph.is_stored(x.version)}
        self._behind: dict[Piece, list[Piece]] = {}
        for piece, operands in made.items():
            given = (x for x in operands if x)
            found = (
                y for x in given for y in ([x] if x in self.stored or x not in made else self._behind[x])
            )
            self._behind[piece] = list(dict.fromkeys(found))

    def count(self, piece: Piece, steps: Sequence[int]) -> int:
        count = self._graph.count(piece.version)
        for cut in piece.window:
            if cut.dim < piece.version.value.ndim:
                count = count // self._graph.example(cut.size) * steps[cut.axis]
        return count

    def bytes(self, piece: Piece, steps: Sequence[int]) -> int:
        return self.count(piece, steps) * piece.version.value.dtype.itemsize

    def seconds(self, steps: Sequence[int], machine: Machine) -> tuple[float, float, int]:
        """Of the forward and of the backward, and the forward's FLOPs."""
        forward, backward, flops = 0.0, 0.0, 0
        for piece in self._made:
            if not piece.version.is_view and not piece.version.part:
                cost, gradients = self.cost(piece, steps, machine)
                forward, flops = forward + cost.seconds, flops + cost.flops
                backward += cost.seconds * gradients * self._graph.trains(piece.version)
        return forward, backward, flops

    def cost(self, piece: Piece, steps: Sequence[int], machine: Machine) -> tuple[Cost, float]:
        """Also how many times that its gradients take."""
        graph, (version, window) = self._graph, piece
        signature, operands = graph.signature(version), [x for x in self._made[piece] if x]
        assert signature is not None
        work = graph.example(signature.work)
        for cut in window:
            work = work // graph.example(cut.size) * steps[cut.axis]
        counts = [self.count(x, steps) for x in (piece, *operands)]
        if not graph.is_loop(version) and len(counts) > 2 and work > max(counts):
            depth, columns, rows = (max(work // count, 1) for count in counts[:3])
            batch = max(work // (depth * columns * rows), 1)
            cost = matmul_cost(self._machine, version.value.dtype, batch, rows, columns, depth)
            share = 2 * work / cost.flops  # attention and convolutions read an element more than once
            return Cost(cost.seconds * share, 2 * work), sum(
                x.version.value.fake.requires_grad for x in operands[:2]
            )
        flops = _LOOP_FLOPS * max(work, *counts)
        if piece not in self.stored:
            return Cost(flops / machine.loop_flops, flops // _LOOP_FLOPS), 1
        read = sum(self.bytes(x, steps) for x in self._behind[piece])
        cost = loop_cost(machine, read, self.bytes(piece, steps), flops)
        return replace(cost, flops=flops // _LOOP_FLOPS), 2

    def held(self, steps: Sequence[int], among: Collection[Piece]) -> tuple[list[Piece], list[Piece]]:
        """The tensors at the peak, and those that wait for the backward."""
        order = [x for x in self._made if x in self.stored]
        last = {x: n for n, reader in enumerate(order) for x in self._behind[reader]}
        moments = []
        for n, piece in enumerate(order):
            # A loop writes where an operand that dies with it was.
            reuses = self._machine.fuses and self._graph.is_loop(piece.version)
            dying = [x for x in self._behind[piece] if last[x] == n and x in among]
            reused = [x for x in dying if reuses and self.bytes(x, steps) == self.bytes(piece, steps)][:1]
            moments.append(
                [x for x in order[: n + 1] if x in among and last.get(x, math.inf) >= n and x not in reused]
            )
        saved = [x for x in order if x in among and self._graph.trains(x.version)]
        if saved:
            moments.append([*saved, max(saved, key=lambda x: self.bytes(x, steps))])
        return max(moments, key=lambda moment: self.total(moment, steps), default=[]), saved

    def total(self, pieces: Iterable[Piece], steps: Sequence[int]) -> int:
        return sum(self.bytes(piece, steps) for piece in pieces)


class AsWritten:
    """Prices any part of one region."""

    def __init__(self, graph: Graph, machine: Machine, region: Region) -> None:
        self._graph, self._machine, self._region = graph, machine, region

    def cost(self, versions: Collection[Version], given: Collection[Version] = ()) -> Cost:
        """`given` are made by streams. The region's own results are no temporaries."""
        graph, wanted = self._graph, [*versions, *given]
        for version in wanted:  # a broadcast is read from its source, and a slice keeps its whole tensor
            views = (x for x in version.operands if x.is_view)
            wanted += [x for x in views if x.base in self._region or graph.count(x) > graph.count(x.base)]
        order = sorted(set(wanted), key=lambda x: x.serial)
        made = {Piece(x, WHOLE): [Piece(y, WHOLE) for y in x.operands] for x in order}
        leaving = [x for x in made if not x.version.is_view and leaves(x.version, self._region)]
        ends = {*leaving, *(Piece(x, WHOLE) for x in given)}
        timed = _Tally(graph, self._machine, {x: y for x, y in made.items() if x.version not in given}, ends)
        forward, backward, flops = timed.seconds((), self._machine)
        tally = _Tally(graph, self._machine, made, ends)
        temporaries = tally.stored.difference(leaving)
        held, saved = tally.held((), temporaries)
        return Cost(forward + backward, flops, *(tally.total(x, ()) for x in (temporaries, held, saved)))


@dataclass(frozen=True)
class Blocking:
    steps: tuple[int, ...]
    held: list[Piece]
    most_bytes: int
    cost: Cost
    excess: int  # of its scratch over what a block may hold
    misses_budget: bool = False


class StreamCost:
    def __init__(self, body: Body, machine: Machine, budget: int | None) -> None:
        self._body, self._machine, self._budget, graph = body, machine, budget, body.graph
        self._ends = [Piece(*result) for result in body.results.items()]
        self._tally = _Tally(graph, machine, body.made, self._ends)
        self._lengths = [graph.example(length) for length in body.lengths]
        self._trained = [x for x in body.inputs if x.version.value.fake.requires_grad] * self.trains
        self._shared = [x for x in self._trained if len({cut.axis for cut in x.window}) < len(body.lengths)]

    @cached_property
    def trains(self) -> bool:
        return any(map(self._body.graph.trains, self._body.results.keys() - self._body.returned_apart))

    @cached_property
    def makes_gradients_early(self) -> bool:
        """In fp16 the small ones would vanish, since the loss's scale arrives only with the backward."""
        body, graph = self._body, self._body.graph
        ends = [x for x in self._ends if graph.trains(x.version) and x.version not in body.returned_apart]
        if len(ends) != 1 or not graph.sweep.is_guarded or graph.count(ends[0].version) != 1:
            return False
        dtypes = {x.version.value.dtype for x in (*body.made, *body.inputs)}
        is_real = not any(dtype == torch.float16 or dtype.is_complex for dtype in dtypes)
        return is_real and is_reduced(*ends[0]) and combiner_of(graph, *ends[0]) == "sum"

    def best(self) -> Blocking:
        """Halves one axis at a time. A budget that no block can meet is ignored."""
        steps, least, tried = list(self._lengths), least_steps(self._body), []
        sums = sum(self._sum_bytes(x) for x in self._shared if x.version.value.dtype.itemsize < 4)
        while True:
            tried.append(self._at(steps))
            halved = [
                [halved_step(self._lengths[n], x, least[n]) if n == axis else x for n, x in enumerate(steps)]
                for axis in range(len(steps))
                if steps[axis] > least[axis]
            ]
            if not halved or tried[-1].cost.scratch_bytes < min(
                _LEAST_BYTES, (self._budget or math.inf) - sums
            ):
                break
            steps = min(halved, key=lambda x: self._at(x).cost.seconds) if len(halved) > 1 else halved[0]
        most = self._most_bytes()
        misses = self._budget is not None and tried[-1].cost.scratch_bytes + sums > self._budget
        most = most if self._budget is None or misses else min(most, self._budget - sums)
        best = min(tried, key=lambda x: (max(x.cost.scratch_bytes, most), x.cost.seconds))
        full = self._filling(tried, most)
        best = full if full and full.cost.seconds < _LEAST_FILLING_GAIN * best.cost.seconds else best
        best = self._aligned(best, most) if self._machine.on_gpu else best
        early = sum(map(self._sum_bytes, self._trained)) * self.makes_gradients_early
        cost = replace(best.cost, scratch_bytes=best.cost.scratch_bytes + sums, saved_bytes=early)
        return Blocking(best.steps, best.held, most, cost, max(best.cost.scratch_bytes - most, 0), misses)

    def _aligned(self, blocking: Blocking, most: int) -> Blocking:
        """Longer steps are tried first, since shorter ones add a block."""
        axes = list(zip(self._lengths, blocking.steps, least_steps(self._body)))
        longer, shorter = (
            self._at([max(aligned_step(size, step, up), least) for size, step, least in axes])
            for up in (True, False)
        )
        return longer if longer.cost.scratch_bytes <= most else shorter

    def _filling(self, halvings: Sequence[Blocking], most: int) -> Blocking | None:
        """The largest block between the last that is too large and its half."""
        first = next((n for n, x in enumerate(halvings) if x.cost.scratch_bytes <= most), 0)
        if not first:
            return None
        large, half = halvings[first - 1].steps, halvings[first].steps
        axis = next(n for n, step in enumerate(large) if step != half[n])

        def at(step: int) -> Blocking:
            return self._at([*half[:axis], max(step, half[axis]), *half[axis + 1 :]])

        return at(longest_step(self._lengths[axis], most, lambda step: at(step).cost.scratch_bytes))

    def _sum_bytes(self, piece: Piece) -> int:
        itemsize = piece.version.value.dtype.itemsize
        return self._body.graph.count(piece.version) * (
            max(itemsize, 4) if piece in self._shared else itemsize
        )

    def _most_bytes(self) -> int:
        """On a GPU a block must outweigh the gradient that it adds to, or that traffic sets the pace."""
        sums = max(map(self._sum_bytes, self._shared), default=0) * self._machine.on_gpu
        return max(block_bytes(self._machine.on_gpu), sums)

    def _at(self, steps: Sequence[int]) -> Blocking:
        tally, machine = self._tally, self._machine
        held, _ = tally.held(steps, tally.stored)
        scratch = tally.total(held, steps)
        if not machine.on_gpu and scratch <= 2 * step_bytes(False):
            machine = replace(machine, bandwidth=machine.bandwidth * _CACHE_SPEEDUP)
        forward, backward, flops = tally.seconds(steps, machine)
        passes = 2 if self.trains and not self.makes_gradients_early else 1
        # The backward needs the operands of a last matmul or top-k, but not its result.
        last = [x for x in self._ends if not self._body.graph.is_loop(x.version) and not x.version.part]
        again = forward - sum(tally.cost(x, steps, machine)[0].seconds for x in last)
        written = sum(tally.bytes(x, steps) for x in self._ends)
        moved = written + sum(4 * tally.count(x, steps) for x in self._trained)
        busy = forward + (passes - 1) * again + backward + 2 * moved / machine.bandwidth
        launches = len(tally.stored) * machine.launch_seconds * (passes + 2 * self.trains)
        calls = passes * _BLOCK_SECONDS
        # A GPU works while the host launches what comes next.
        seconds = max(busy - launches, calls + launches) if machine.on_gpu else busy + calls
        blocks = math.prod(map(count_of, self._lengths, steps))
        share = math.prod(length / step for length, step in zip(self._lengths, steps))
        cost = Cost(seconds * (blocks + share) / 2, round(flops * share), scratch, scratch)
        return Blocking(tuple(steps), held, 0, cost, 0)

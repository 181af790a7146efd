"""One loop with all its results: its program, its place in the graph, and the edits that put it there."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch.fx import Node

from fxfuse.ir.findings import Decline
from fxfuse.ir.program import Count, Program, Schedule
from fxfuse.ir.values import Op
from fxfuse.passes.rules.stream.loops.body import TurnSteps
from fxfuse.passes.rules.stream.loops.checkpoints import Unwrapped
from fxfuse.passes.rules.stream.loops.gathers import Gather, Made
from fxfuse.passes.rules.stream.loops.slices import Differ
from fxfuse.passes.rules.stream.loops.turns import NESTED_STREAM, Turns
from fxfuse.passes.rules.stream.placement import ready_at
from fxfuse.passes.rules.stream.splice import with_gradients
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.site import describe

Edit = tuple[Node, Callable[[], None]]  # new code goes before that node


class Loop:
    """The gathers have the same turns. Raises as `Turns` does."""

    def __init__(self, unwrapped: Unwrapped, gathers: Sequence[Gather]) -> None:
        self.unwrapped, self.graph, self.gathers = unwrapped, unwrapped.graph, gathers
        self.has_grad, self.device = gathers[0].op.mode.grad, gathers[0].last.value.fake.device
        if any((x.op.mode.grad, x.last.value.fake.device) != (self.has_grad, self.device) for x in gathers):
            raise Differ(0)
        self.turns = Turns(unwrapped, [column for x in gathers for column in x.columns], self.has_grad)
        self._steps, columns = TurnSteps(self.turns, self.device), iter(self.turns.results)
        self._numbers = [
            x.write(self._steps, list(itertools.islice(columns, len(x.columns)))) for x in gathers
        ]
        made = {x for column in self.turns.made if len(set(column)) > 1 for x in column} | self.turns.crossed
        self.inside = {x for x in made if not unwrapped.call_around(x)}  # of the outer graph
        self.checkpoints = {x.op for x in self.inside if x.op in unwrapped.results and x.op}

    def __len__(self) -> int:
        return self.turns.axis.turns

    @cached_property
    def _unscheduled(self) -> tuple[Program, list[int]]:
        """Also the inputs that it may train."""
        writer, graph, versions = self._steps.writer, self.graph, self._steps.versions
        if not any(x.value.fake.device == self.device for x in versions.values()):
            writer.inputs["device"] = lambda _: torch.empty(0, device=self.device)
        keys = enumerate(writer.inputs) if self.has_grad else ()
        may_train = {n for n, key in keys if key in versions and graph.may_have_gradient(versions[key])}
        inexact = {n for n, gather in zip(self._numbers, self.gathers) if gather.last.value.is_inexact}
        steps = (self.turns.axis.step,)
        schedule = Schedule(steps, steps, (), 0, False, graph.for_inductor, has_turns=True)
        return with_gradients(writer.program(schedule), may_train, inexact)

    @property
    def trains(self) -> bool:
        return bool(self._unscheduled[1])

    @cached_property
    def makes_gradients_early(self) -> bool:
        """In fp16 the small ones would vanish, since the loss's scale arrives only with the backward."""
        dtypes = {x[0].value.dtype for x in (*self.turns.made, *self.turns.inputs)}
        is_real = not any(dtype == torch.float16 or dtype.is_complex for dtype in dtypes)
        return is_real and self.graph.sweep.is_guarded and self._unscheduled[0].scalar_loss() is not None

    def program(self, scratch_bytes: int) -> Program:
        program, steps = self._unscheduled[0], []
        for step in program.steps:
            is_idle = step.function.startswith(f"{NESTED_STREAM}.") and not self.makes_gradients_early
            steps.append(replace(step, args={**step.args, "trained": []}) if is_idle else step)
        schedule = replace(program.schedule, held=(Count(scratch_bytes),), most_bytes=scratch_bytes)
        return replace(program, steps=tuple(steps), schedule=schedule)

    def require_no_other_reader(self) -> None:
        """The old code would stay for it, beside the stream."""
        gathered = {pair for gather in self.gathers for pair in gather.readings()}
        results = (x for call in self.checkpoints for x in self.unwrapped.results[call])
        for version in sorted({*self.inside, *results}, key=lambda x: x.serial):
            if version.base in self.inside or not version.is_view:
                reader = next(self._other_readers(version, gathered), None)
            else:  # a hook on a view would miss the stream's gradient
                is_hooked = version.value.escapes and self.graph.may_train(version)
                reader = version.other_readers[0] if is_hooked and version.other_readers else None
            if reader:
                raise Decline(
                    f"{describe(reader)} also reads what a turn of a loop makes, so that stays unrolled",
                    version.op,
                )

    def _other_readers(self, version: Version, gathered: set[tuple[Version, Version]]) -> Iterator[Op]:
        yield from (x for x in version.other_readers if x not in self.checkpoints)
        for user in version.users:
            is_own = user in self.inside or user.op in self.checkpoints or (version, user) in gathered
            if user.op and not is_own:
                yield user.op

    def place(self) -> Node:
        """Where its last turn ends, or as near to that as its inputs and the readers of its results allow."""
        graph, inputs = self.graph, self._steps.versions.values()
        readers = [x.node(self.inside) for x in self.gathers]
        if any(graph.flow.modes[x].grad != self.has_grad for x in readers):
            raise Decline("gradients are switched within a loop, so it stays unrolled", self.gathers[0].op)
        deadline = min(map(graph.positions.__getitem__, readers))
        ends = (column[-1].op for x in self.gathers for column in x.columns)
        ended = min((graph.positions[op.node] for op in ends if op), default=deadline)
        first = max([min(ended, deadline), *(ready_at(graph, x) for x in inputs)])
        for node in itertools.islice(graph.positions, first, deadline + 1):
            now = graph.flow.times[node]
            is_current = all(graph.flow.is_unchanged(x.value, x.time, now.start) for x in inputs)
            if now and is_current and graph.flow.modes[node].grad == self.has_grad:
                return node
        reason = "a loop's inputs are not all at hand before its first result is read, so it stays unrolled"
        raise Decline(reason, self.gathers[0].op)

    def edits(self, node: Node, program: Program) -> list[Edit]:
        """They must run in the order of their nodes, with those of other loops."""
        editor, writer, made = self.graph.sweep.editor, self._steps.writer, list[Made]()

        def call() -> None:
            trained = self._unscheduled[1] if self.makes_gradients_early else []
            with editor.emitting(node, self.device) as (emit, tracer):
                inputs = [given(emit) for given in writer.inputs.values()]
                sizes = list(map(emit.size, writer.sizes))
                results = torch.ops.fxfuse.stream(inputs, sizes, program.to_text(), trained)
            made.extend(Made(x, tracer.node_of(x)) for x in results)
            draws = (x.op for x in self.inside if x.op and x.op.name == "dropout")
            editor.redrawn.update(op.node for op in (*self.checkpoints, *draws))

        def rebuild(gather: Gather, number: int, node: Node) -> None:
            with editor.emitting(node, self.device) as (emit, tracer):
                gather.rebuild(emit, tracer, made[number], node)

        ends = [(x, number, x.node(self.inside)) for x, number in zip(self.gathers, self._numbers)]
        return [(node, call), *((end[-1], partial(rebuild, *end)) for end in ends)]

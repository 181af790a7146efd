"""Puts a stream into the graph. The old code stays, with nothing reading it, until dead code is removed."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.internals.autograd import base_of
from fxfuse.ir.program import Count, Program, Schedule
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.stream.returned import with_gradient
from fxfuse.passes.edit.dropout import drawn
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.prices import set_price
from fxfuse.passes.edit.tracer import Tracer
from fxfuse.passes.edit.views import called_again, taken_again
from fxfuse.passes.edit.writer import Writer, multiplied
from fxfuse.passes.lift.reader import whole
from fxfuse.passes.lift.reductions import CLASS_LOSSES
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.rules.stream.bodies import Piece
from fxfuse.passes.rules.stream.endings import Ending, Finish, Parts
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.losses import ClassLoss
from fxfuse.passes.rules.stream.plans import Stream
from fxfuse.passes.rules.stream.results import least_steps
from fxfuse.passes.rules.stream.steps import Steps
from fxfuse.passes.rules.stream.versions import Version


class _Written(NamedTuple):
    result: Version
    numbers: list[int]  # of the program's results that it is made from
    finish: Finish


class Splicer:
    """Takes the streams of one graph from the earliest on, so that each can read earlier results."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._flow, self._editor = graph, graph.flow, graph.sweep.editor
        self._drawn: dict[Op, tuple[Tensor, Node]] = {}

    def splice(self, stream: Stream, facts: Facts) -> tuple[Program, list[int]]:
        """Gives its program, and the example's sizes for it."""
        body, device = stream.body, next(iter(stream.body.results)).value.fake.device
        writer = Writer(body.lengths, facts, device)
        steps = Steps(body, writer, self._flow.times[stream.node].start)
        endings = [_written(steps, Piece(*result)) for result in body.results.items()]
        if not any(isinstance(x, Version) and x.value.fake.device == device for x in writer.inputs):
            writer.inputs["device"] = lambda _: torch.empty(0, device=device)
        draws = {op: self._draw(op, writer) for op in writer.inputs if isinstance(op, Op)}
        # The values of a `max` whose indices alone are used get no gradient.
        inexact = (x for x in endings if x.result.value.is_inexact and x.result not in body.returned_apart)
        program = writer.program(self._schedule(stream, steps))
        may_train = {
            n
            for n, x in enumerate(writer.inputs)
            if isinstance(x, Version) and self._graph.may_have_gradient(x)
        }
        program, trained = with_gradients(program, may_train, {n for x in inexact for n in x.numbers})
        is_early, text = stream.makes_gradients_early and program.scalar_loss() is not None, program.to_text()
        with self._editor.emitting(stream.node, device) as (emit, tracer):
            steps.drawn |= {op: tracer.bind(*numbers) for op, numbers in draws.items()}
            inputs = [given(emit) for given in writer.inputs.values()]
            sizes = list(map(emit.size, writer.sizes))
            outputs = torch.ops.fxfuse.stream(inputs, sizes, text, trained if is_early else [])
            set_price(tracer.node_of(outputs[0]).all_input_nodes, stream.blocking.cost)
            made = iter(outputs)
            parts = [list(itertools.islice(made, len(result.dtypes))) for result in program.results]
            for ending, version, tensor in _finished(emit, endings, parts):
                if is_apart := version in body.returned_apart:
                    tensor = with_gradient(tensor, inputs, sizes, text, ending.numbers[0])
                else:
                    tensor = self._editor.fit(tensor, whole(version.value, version.time), stream.node)
                self._hand_over(emit, tracer, version, tensor, stream.node, is_apart)
        return program, list(map(facts.example, writer.sizes))

    def _schedule(self, stream: Stream, steps: Steps) -> Schedule:
        held = [
            multiplied(Count(x.version.value.dtype.itemsize), *steps.shape(x)) for x in stream.blocking.held
        ]
        least, options = tuple(least_steps(stream.body)), self._graph.sweep.options
        return Schedule(
            stream.blocking.steps,
            least,
            tuple(held),
            stream.blocking.most_bytes,
            options.force,
            self._graph.for_inductor,
        )

    def _draw(self, op: Op, writer: Writer) -> tuple[Tensor, Node]:
        """Where the dropout stood, so that all other random numbers stay as they were."""
        if op in self._drawn:
            return self._drawn[op]
        with self._editor.emitting(op.node, writer.device) as (emit, tracer):
            numbers = drawn(self._editor, emit, op.first.shape, writer.number(op["p"]), writer.device)
        self._drawn[op] = numbers, tracer.node_of(numbers)
        self._editor.redrawn.add(op.node)
        return self._drawn[op]

    def _hand_over(
        self, emit: Emitter, tracer: Tracer, result: Version, tensor: Tensor, node: Node, is_apart: bool
    ) -> None:
        """Later code gets the new tensor, and new views of it in place of those that were taken earlier."""
        flow, positions, tensors = self._flow, self._graph.positions, {result.value: tensor}
        assert result.op is not None
        end = flow.ops[-1].node
        first = positions[end] if is_apart else max(positions[node], positions[result.op.node] + 1)

        for value in result.value.storage.values:
            if value.op is not None and positions[value.op.node] < first or value is result.value:
                for holder in [x for x in flow.holders[value] if flow.value_of(x) is value]:
                    users = [x for x in holder.users if positions.get(x, -1) >= first]
                    if users and (positions[holder] < first or holder is value.node):
                        new = tracer.node_of(taken_again(emit, value, tensors))
                        self._editor.redirect(holder, new, users)
                        if not is_apart:
                            value.node = new
                            flow.holders[value].append(new)


def with_gradients(program: Program, may_train: set[int], inexact: set[int]) -> tuple[Program, list[int]]:
    """Marks the results that no gradient can reach. Also gives the inputs that the others train."""
    results, trained = [], set[int]()
    for number, result in enumerate(program.results):
        behind = program.inputs_behind(number) & may_train if number in inexact else set()
        results.append(replace(result, is_differentiable=bool(behind)))
        trained |= behind
    return replace(program, results=tuple(results)), sorted(trained)


def _written(steps: Steps, piece: Piece) -> _Written:
    is_loss, start = piece.version.op and piece.version.op.name in CLASS_LOSSES, len(steps.writer.asked)
    finish = (ClassLoss if is_loss else Ending)(steps, piece).written()
    return _Written(piece.version, steps.writer.asked[start:], finish)


def _finished(
    emit: Emitter, endings: list[_Written], parts: Parts
) -> Iterator[tuple[_Written, Version, Tensor]]:
    """Each result's tensor, or that of the last of its sequels."""
    bases: list[Tensor] = []
    for ending in endings:
        version = ending.result
        tensor = _shaped_like(emit, ending.finish(emit, parts), version.value)
        if any(base_of(tensor) is base for base in bases):  # two calls of `argmax` share no memory
            tensor = tensor.clone()
        bases.append(base_of(tensor))
        for version in ending.result.sequels():
            tensor = called_again(version.value, tensor)
        yield ending, version, tensor


def _shaped_like(emit: Emitter, tensor: Tensor, value: Value) -> Tensor:
    if tensor.ndim != value.ndim:
        tensor = tensor.reshape([emit.size(size) for size in value.shape])
    return tensor if tensor.dtype == value.dtype else tensor.to(value.dtype)

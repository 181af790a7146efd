"""Says in the user's terms what a schedule holds, and why."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor
from torch.fx import Node

from fxfuse.internals.lowering import is_tangent, original_op_of, outputs_of
from fxfuse.internals.tracing import size_hint
from fxfuse.ir.memory import SAVED, Held, gathered
from fxfuse.passes.source import caller_of, module_of, source_of
from fxfuse.step.calls import is_ours, name_of, value_of
from fxfuse.step.fusion import Step
from fxfuse.step.schedule import Buffer, Schedule

WEIGHT_GRADIENT = "a weight's gradient"
RESULT = "a result"


@dataclass(frozen=True)
class Footprint:
    """Of one graph. It holds no graph or tensor."""

    forward: tuple[int, ...]  # the live bytes at each moment
    backward: tuple[int, ...]
    at_forward_peak: tuple[Held, ...]
    at_backward_peak: tuple[Held, ...]
    saved: tuple[Held, ...]  # but for the results
    saved_bytes: int
    results: tuple[Held, ...]  # each with the bytes of the tensor that it is a view of
    weight_gradients: tuple[Held, ...]
    recomputed: tuple[Held, ...]
    seconds: float
    recomputing_seconds: float


def footprint_of(schedule: Schedule) -> Footprint:
    account, start = _Account(schedule), schedule.backward_starts
    forward, backward = schedule.live[:start], schedule.live[start:]
    again = [x for run in schedule.repeats for x in run.makes if x.value.bytes]
    results = (x for x in schedule.step.outputs[: schedule.step.graphs.results] if isinstance(x, Node))
    return Footprint(
        tuple(forward.tolist()),
        tuple(backward.tolist()),
        gathered(account.held_at(int(forward.argmax()))),
        gathered(account.held_at(start + int(backward.argmax()))) if len(backward) else (),
        gathered(_row(x, SAVED) for x in schedule.saved if x.value.bytes and not x.is_output),
        schedule.saved_bytes,
        tuple(
            _result(schedule.step, x)
            for x in results
            if isinstance(x, Node) and isinstance(value_of(x), Tensor)
        ),
        gathered(_row(x, WEIGHT_GRADIENT) for x in account.weight_gradients),
        gathered(_row(x, "made again") for x in again),
        schedule.seconds,
        schedule.recomputing_seconds,
    )


def described(node: Node, size_bytes: int, why: str) -> Held:
    value, maker = value_of(node), node.all_input_nodes[0] if name_of(node) == "getitem" else node
    shape = tuple(map(size_hint, value.shape)) if isinstance(value, Tensor) else None
    dtype = str(value.dtype).removeprefix("torch.") if isinstance(value, Tensor) else None
    op = "gradient" if is_tangent(node) else "input" if node.op == "placeholder" else _op_of(maker)
    return Held(module_of(maker), *source_of(maker), caller_of(maker), op, shape, dtype, size_bytes, why)


def _op_of(node: Node) -> str:
    """The op that the user called, such as `layer_norm`, where Inductor has taken it apart."""
    return name_of(node) if is_ours(node) else original_op_of(node) or name_of(node)


def _result(step: Step, node: Node) -> Held:
    base = step.sources_of(node)[0]
    shape = tuple(map(size_hint, value_of(node).shape))
    return replace(described(base.node, base.bytes, RESULT), shape=shape)


def _row(buffer: Buffer, why: str) -> Held:
    return described(buffer.value.node, buffer.value.bytes, why)


class _Account:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule, self._saved, step = schedule, set(schedule.saved), schedule.step
        given = [] if step.graphs.backward is None else outputs_of(step.graphs.backward)
        nodes = (node for number, node in enumerate(given) if node and number in step.graphs.weights)
        values = {value for node in nodes for value in step.sources_of(node) if value.bytes}
        self.weight_gradients = [x for x in schedule.runs[-1].reads if x.value in values]
        self._gradients = {x for x in step.stored.values() if is_tangent(x.node)}
        for kernel in step.kernels[step.backward_starts :]:
            self._gradients.update(() if self._gradients.isdisjoint(kernel.reads) else kernel.makes)

    def held_at(self, moment: int) -> Iterator[Held]:
        schedule = self._schedule
        for buffer in (x for x in schedule.all_buffers() if x.value.bytes):
            if buffer.first <= moment < schedule.end_of(buffer):
                yield _row(buffer, self._why(buffer, moment))
        for kernel in (run.kernel for run in schedule.runs if run.moment == moment):
            if scratch := kernel.cost.scratch_bytes:
                yield replace(described(kernel.root, scratch, "the op's own scratch"), shape=None, dtype=None)

    def _why(self, buffer: Buffer, moment: int) -> str:
        maker, step = buffer.value.maker, self._schedule.step
        if maker is None:
            return "a result's gradient" if is_tangent(buffer.value.node) else "a copy with its channels last"
        if buffer in self.weight_gradients:
            return WEIGHT_GRADIENT
        if buffer.is_output:
            return RESULT if buffer.due < step.backward_starts else "an input's gradient"
        if buffer in self._saved:
            return SAVED
        is_again = buffer.due >= step.backward_starts or maker.number != buffer.due
        what = "a gradient, " if buffer.value in self._gradients else "recomputed, " * is_again
        if buffer.first == moment:
            return f"{what}being made"
        reader = next(run for run in buffer.uses if run.moment >= moment)
        op = _op_of(reader.kernel.root)
        return f"{what}being read by {op}" if reader.moment == moment else f"{what}read later by {op}"

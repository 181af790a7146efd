"""Writes a schedule into the graphs. Each kernel gets its own copy of the calls that it inlines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from fxfuse.internals.lowering import outputs_of
from fxfuse.internals.symbols import SYMBOLIC
from fxfuse.step.calls import Kind, value_of
from fxfuse.step.schedule import Buffer, Run, Schedule

_META_OF_A_STORE = ("val", "tensor_meta", "stack_trace")


def write_schedule(schedule: Schedule) -> None:
    step, start = schedule.step, schedule.step.backward_starts
    forward = _Pass(schedule, step.graphs.forward)
    for node in step.graphs.forward.graph.find_nodes(op="placeholder"):
        forward.carry(node)
    copied = forward.write([run for run in schedule.runs if run.due < start])
    count, replaced = step.graphs.results, set(step.saved.values())
    results, carried = step.outputs[:count], [x for x in step.outputs[count:] if x not in replaced]
    tensors, sizes = list[Node](), list[Node]()
    if step.graphs.backward is not None:
        backward = _Pass(schedule, step.graphs.backward)
        tensors, sizes = backward.receive_from(forward)
        end = backward.write([run for run in schedule.runs if run.due >= start])
        backward.finish(map_arg(outputs_of(step.graphs.backward), end))
    forward.finish([*map_arg(results, copied), *tensors, *map_arg(carried, copied), *sizes])


class _Pass:
    def __init__(self, schedule: Schedule, module: GraphModule) -> None:
        self._schedule, self._step, self._module, self._graph = schedule, schedule.step, module, Graph()
        self._nodes: dict[Buffer, Node] = {}

    def carry(self, placeholder: Node) -> Node:
        (buffer,) = self._schedule.buffers[self._step.stored[placeholder]]
        self._nodes[buffer] = self._graph.node_copy(placeholder)
        return self._nodes[buffer]

    def receive_from(self, forward: _Pass) -> tuple[list[Node], list[Node]]:
        """Makes the backward's inputs. Gives the tensors that the forward must save, and any more sizes.

        Both passes list them in one order, but sizes come last in the forward and first in the backward.
        """
        inputs = [x for x in self._module.graph.find_nodes(op="placeholder") if x not in self._step.saved]
        known = {x.name: self.carry(x) for x in inputs if isinstance(value_of(x), SYMBOLIC)}
        sizes, tensors = [], []
        # Inductor needs every symbol of a saved tensor's shape, so all of the forward's own go along.
        given = (x for x in self._schedule.all_buffers() if x.due < 0)
        for buffer in dict.fromkeys((*given, *self._schedule.saved)):
            if buffer.value.node.name in known:
                self._nodes[buffer] = known[buffer.value.node.name]
            elif isinstance(value_of(buffer.value.node), torch.SymInt):
                sizes.append(self._receive(buffer, forward))
        for buffer in self._schedule.saved:
            if isinstance(value_of(buffer.value.node), Tensor) and buffer.value.node.op != "get_attr":
                tensors.append(self._receive(buffer, forward))
        for node in (x for x in inputs if x.name not in known):
            self.carry(node)
        return tensors, sizes

    def _receive(self, buffer: Buffer, forward: _Pass) -> Node:
        saved = forward._nodes[buffer]
        node = self._nodes[buffer] = self._graph.placeholder(saved.name)
        node.target, node.meta = node.name, dict(saved.meta)
        return saved

    def write(self, runs: Sequence[Run]) -> Callable[[Node], Node]:
        """Gives the function that finds the new node for an output of the old graph."""
        return [self._write_run(run) for run in runs][-1]

    def _write_run(self, run: Run) -> Callable[[Node], Node]:
        from fxfuse.internals.scheduler import stored

        kernel, step, root = run.kernel, self._step, run.kernel.root
        copies = {buffer.value.node: self._node_of(buffer) for buffer in run.reads}

        def copied(node: Node) -> Node:
            return copies[step.saved.get(node, node)]

        for node in (*kernel.inlined, *(value.node for value in kernel.makes)):
            copies[node] = self._graph.node_copy(node, copied)
        if kernel.kind is Kind.POINTWISE and not step.is_copied_to_input(root):
            copies[root] = self._graph.call_function(stored, (copies[root],))
            copies[root].meta = {key: root.meta[key] for key in _META_OF_A_STORE if key in root.meta}
        self._nodes |= {buffer: copies[buffer.value.node] for buffer in run.makes}
        return copied

    def _node_of(self, buffer: Buffer) -> Node:
        node = buffer.value.node
        if buffer not in self._nodes and node.op == "get_attr":
            setattr(self._module, str(node.target), getattr(node.graph.owning_module, str(node.target)))
            self._nodes[buffer] = self._graph.node_copy(node)
        return self._nodes[buffer]

    def finish(self, outputs: Sequence[Any]) -> None:
        from fxfuse.internals.scheduler import keep_order

        meta = self._module.graph.output_node().meta
        self._graph.output(tuple(outputs)).meta = {key: x for key, x in meta.items() if key != "desc"}
        self._module.graph = self._graph
        self._graph.lint()
        keep_order(self._module)

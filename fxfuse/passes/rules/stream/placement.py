"""Where in the graph a stream can run: after its inputs are made, and before its results are read."""

from __future__ import annotations

from collections.abc import Iterator

from torch.fx import Node

from fxfuse.ir.values import Op
from fxfuse.passes.edit.views import can_be_called_again
from fxfuse.passes.rules.stream.bodies import Body
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.versions import Version


def node_for(body: Body) -> Node | None:
    """One of its own nodes, before which it runs."""
    graph, inputs = body.graph, body.read_versions()
    made = {piece.version for piece in body.made}
    ops = [x.op for x in made if x.op and not x.is_view]
    ends = [[result, *result.sequels()][-1] for result in body.results]
    readers = [(result, op) for result in ends for op in _readers(result, made)]
    has_grad = any(op.mode.grad for op in ops)
    if any(x.base in (*body.results, *ends) for x in inputs) or not all(
        _can_be_given(graph, *pair) for pair in readers
    ):
        return None
    if not all(_can_be_taken_again(view, has_grad) for result in ends for view in result.views()):
        return None
    draws = (graph.positions[op.node] for op in ops if op.name == "dropout")
    first = max([0, *(ready_at(graph, x) for x in inputs), *draws])
    last = min((graph.positions[op.node] for _, op in readers), default=len(graph.positions))
    nodes = {op.node for op in ops if op.mode.grad == has_grad and first <= graph.positions[op.node] <= last}

    def needs_no_copies(node: Node) -> bool:
        return all(graph.flow.is_unchanged(x.value, x.time, graph.flow.times[node].start) for x in inputs)

    return max(nodes, key=lambda node: (needs_no_copies(node), graph.positions[node]), default=None)


def _readers(result: Version, made: set[Version]) -> Iterator[Op]:
    for view in result.views():
        yield from view.other_readers
        yield from (x.absorbed or x.op for x in view.users if x.op and not x.is_view and x not in made)


def _can_be_given(graph: Graph, result: Version, reader: Op) -> bool:
    """The reader must take it as a tensor of its own, from an earlier node."""
    storage, flow = result.value.storage, graph.flow
    holders = [x for x in reader.node.all_input_nodes if any(y.storage is storage for y in flow.values[x])]
    return bool(result.op and result.op.node is not reader.node) and all(map(flow.value_of, holders))


def _can_be_taken_again(view: Version, has_grad: bool) -> bool:
    op = view.op
    if not view.is_view or op is None:
        return True
    if op.mode.grad != has_grad and view.value.storage.writes:
        return False
    return can_be_called_again(op)


def ready_at(graph: Graph, version: Version) -> int:
    """The position of the first node that can read it."""
    value, flow = version.value, graph.flow
    if value.node is None:  # it is made again from the arguments of the node that holds it
        assert value.op is not None
        made = graph.positions[value.op.node]
    else:
        made = graph.positions[value.node] + 1
    base = version.base
    if base.op is None:
        return max(made, graph.positions[flow.ops[base.time].node]) if base.time else made
    return max(made, graph.positions[base.op.node] + 1) if base.op.written else made

"""Takes out of a traced body what is the same for every block, such as autocast's copy of a weight."""

from __future__ import annotations

from collections.abc import Collection

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fxfuse.internals.fakes import storage_key, tensors_in
from fxfuse.internals.tracing import size_hint

_MOST_GROWTH = 2  # a broadcast is cheaper to make again than to keep


def hoist(body: GraphModule, fixed: Collection[Node]) -> GraphModule | None:
    """`fixed` are placeholders. The result takes the body's old ones, and gives its new ones."""
    placeholders, same, computed = body.graph.find_nodes(op="placeholder"), set(fixed), []
    for node in body.graph.nodes:
        given = [x for source in node.all_input_nodes for x in tensors_in(source.meta.get("val"))]
        made = node.meta.get("val")
        if node.op == "call_function" and same.issuperset(node.all_input_nodes):
            if not tensors_in(made):
                same.add(node)
            elif (
                given and isinstance(made, Tensor) and _count(made) <= _MOST_GROWTH * max(map(_count, given))
            ):
                same.add(node)
                computed += [node] * (storage_key(made) not in map(storage_key, given))
    # From the last, so that what only feeds another hoisted node is dead by its turn.
    hoisted, once, copies = [], Graph(), dict[Node, Node]()
    for node in body.graph.nodes:
        if node in same or node.op == "placeholder":
            copies[node] = once.node_copy(node, copies.__getitem__)
    for node in reversed(list(body.graph.nodes)):
        if node in computed and node.users:
            with body.graph.inserting_after(placeholders[-1]):
                placeholders.append(body.graph.placeholder(f"{node.name}_once"))
            placeholders[-1].meta["val"] = node.meta["val"]
            node.replace_all_uses_with(placeholders[-1])
            hoisted.append(copies[node])
        if node in same and node.op != "placeholder" and not node.users:
            body.graph.erase_node(node)
    once.output(hoisted)
    once.eliminate_dead_code()
    body.recompile()
    return GraphModule(body, once) if hoisted else None


def _count(fake: Tensor) -> int:
    return size_hint(fake.numel()) or 0

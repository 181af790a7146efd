"""Shortens the chains of reshapes and permutes that rewrites leave where their pieces meet."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from torch.fx import GraphModule, Node

from fxfuse.internals.fakes import storage_key
from fxfuse.internals.symbols import size_of
from fxfuse.passes.shape_prop import fake_of

_RESHAPES = ("reshape", "flatten")


def tidy_views(module: GraphModule, old: Collection[Node]) -> None:
    """Call it last, since the passes' recordings do not follow. It leaves the `old` nodes as they are."""
    views = {node: None for node in module.graph.nodes if node not in old and _is_view(node)}
    for node in views:
        source: Any = node.args[0]
        if node.target in _RESHAPES:
            while source in views and source.target in _RESHAPES:
                source = source.args[0]
            if _shape(source) == _shape(node):
                node.replace_all_uses_with(source)
            elif node.target == "reshape":
                node.update_arg(0, source)
        elif isinstance(order := node.args[1], list):
            if source in views and source.target == "permute" and isinstance(source.args[1], list):
                source, order = source.args[0], [source.args[1][dim] for dim in order]
                node.args = source, order
            if order == [*range(len(order))]:
                node.replace_all_uses_with(source)
    for node in reversed(module.graph.nodes):
        if not node.users and (node in views or (node.target == "size" and node not in old)):
            module.graph.erase_node(node)
    module.recompile()


def _is_view(node: Node) -> bool:
    """A reshape that copies keeps its values when the source is written."""
    if node.op != "call_method" or node.target not in (*_RESHAPES, "permute") or node.kwargs:
        return False
    return storage_key(fake_of(node)) == storage_key(fake_of(node.all_input_nodes[0]))


def _shape(node: Node) -> list[Any]:
    return list(map(size_of, fake_of(node).shape))

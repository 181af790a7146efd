"""Respells new nodes, so that the graph scripts and follows its inputs to another device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.proxy import GraphAppendingTracer

from fxfuse.passes.shape_prop import fake_of

# TorchScript lacks these, and Python's max, min and float would not survive the tracing that unpickling does.
_SPELLINGS: dict[Any, Callable[..., Any]] = {
    torch.sym_not: lambda a: operator.eq(a, False),
    torch.sym_float: lambda a: a * 1.0,
    torch.sym_max: lambda a, b: a - _negative_part(a - b),
    torch.sym_min: lambda a, b: b + _negative_part(a - b),
}


def _negative_part(size: Any) -> Any:
    return size * -(size // 2**62)


def make_portable(graph: Graph, old: Collection[Node]) -> None:
    tracer, homes = GraphAppendingTracer(graph), dict[torch.device, Node]()
    for node in list(graph.nodes):
        fake = fake_of(node)
        if node in old:
            if node.op in ("placeholder", "get_attr") and isinstance(fake, Tensor) and fake.ndim:
                homes.setdefault(fake.device, node)
            continue
        with graph.inserting_before(node):
            if home := homes.get(node.kwargs.get("device")):
                node.update_kwarg("device", graph.call_function(getattr, (home, "device")))
            node.target = getattr(node.target, "overloadpacket", node.target)  # TorchScript names no overload
            if node.target in _SPELLINGS:
                operands = (tracer.proxy(x) if isinstance(x, Node) else x for x in node.args)
                node.replace_all_uses_with(_SPELLINGS[node.target](*operands).node)
                graph.erase_node(node)

"""Keeps the layout of what several of a traced body's matmuls read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.internals.tracing import size_hint

aten = torch.ops.aten


def pin_shared_operands(body: GraphModule) -> None:
    """Adds outputs that nobody reads, since an output keeps its strides.

    Inductor would store an einsum's permuted gradient in another order, and then copy it for each matmul.
    """
    pinned = [
        node
        for node in body.graph.nodes
        if torch.Tag.pointwise in getattr(node.target, "tags", ())
        and _count_products(node) > 1
        and not _is_in_order(node.meta["val"])
    ]
    end = body.graph.output_node()
    end.args = ([*list[Any](end.args)[0], *pinned],)
    body.recompile()


def _is_in_order(x: Tensor) -> bool:
    strides = [size_hint(stride) or 0 for stride, size in zip(x.stride(), x.shape) if size_hint(size) != 1]
    return strides == sorted(strides, reverse=True)


def _count_products(node: Node) -> int:
    """Those that read it or a view of it. A product that is handed over reads an output."""
    return sum(
        _count_products(user)
        if user.target is aten._unsafe_view.default or getattr(user.target, "is_view", False)
        else user.op == "output" or user.target in (aten.mm.default, aten.bmm.default)
        for user in node.users
    )

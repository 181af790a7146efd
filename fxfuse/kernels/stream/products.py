"""Prepares a traced body's matmuls: who stores their operands, and which library multiplies them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.internals.onednn import has_onednn
from fxfuse.internals.tracing import size_hint
from fxfuse.kernels.matmul import LEAST_ONEDNN_FLOPS, onednn_matmul
from fxfuse.kernels.registry import custom_op
from fxfuse.planner.machine import prefers_onednn

aten = torch.ops.aten
# BLAS is slowest here, since it packs the weight for each block.
_MOST_FEW_ROWS, _LEAST_LARGE_WEIGHT = 256, 2**22


@custom_op("stream_product")
def _product(x: Tensor, y: Tensor) -> Tensor:
    """Inductor itself gives oneDNN only weights that are constants."""
    return product_by_onednn(x, y).contiguous()


_product.register_fake(lambda x, y: x.new_empty(x.shape[0], y.shape[1]))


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


def may_use_onednn(device: torch.device) -> bool:
    is_allowed = bool(torch.backends.mkldnn.enabled) and not torch.are_deterministic_algorithms_enabled()
    return device.type == "cpu" and is_allowed and has_onednn()


def is_thin(x: Tensor, y: Tensor) -> bool:
    """Whether their product is small beside one of them, as a key's gradient is beside the weights."""
    rows, depth, columns = (size_hint(size) or 0 for size in (*x.shape, y.shape[1]))
    is_large = 2 * rows * depth * columns >= LEAST_ONEDNN_FLOPS
    return is_large and 2 * min(rows, columns) <= depth and x.dtype == torch.float32 and prefers_onednn()


def product_by_onednn(x: Tensor, y: Tensor) -> Tensor:
    """It copies a left operand that is not contiguous, so a large one goes on the right, transposed."""
    is_flipped = x.numel() > y.numel() and not x.is_contiguous()
    return onednn_matmul(y.mT, x.mT).mT if is_flipped else onednn_matmul(x, y)


def use_onednn(body: GraphModule) -> None:
    """For the products of a linear layer and of its input's gradient, whose operands it takes as they lie."""
    for node in body.graph.find_nodes(op="call_function", target=aten.mm.default):
        x, weight = list[Any](node.args)
        if suits_as_linear(x.meta["val"], weight.meta["val"]) or is_thin(x.meta["val"], weight.meta["val"]):
            node.target = torch.ops.fxfuse.stream_product.default
    body.recompile()


def suits_as_linear(x: Tensor, y: Tensor) -> bool:
    if x.dtype != torch.float32:
        return False
    rows, weights = size_hint(x.shape[0]) or 0, size_hint(y.numel()) or 0
    is_dense = _is_row_major(x) and (_is_row_major(y) or _is_row_major(y.mT))
    has_few_rows = rows <= _MOST_FEW_ROWS and weights >= _LEAST_LARGE_WEIGHT
    return is_dense and 2 * rows * weights >= LEAST_ONEDNN_FLOPS and (has_few_rows or prefers_onednn())


def _is_row_major(x: Tensor) -> bool:
    return list(map(size_hint, x.stride())) == [size_hint(x.shape[1]), 1]

"""Gives the CPU matmuls of a graph that Inductor will compile to a faster kernel than BLAS."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse.internals.extern import lower_as_matmul
from fxfuse.internals.onednn import has_onednn
from fxfuse.internals.tracing import size_hint
from fxfuse.kernels import batched_matmul
from fxfuse.kernels.matmul import LEAST_ONEDNN_FLOPS, add_product_, onednn_matmul, product
from fxfuse.kernels.memory import with_huge_pages
from fxfuse.kernels.registry import custom_op
from fxfuse.planner.machine import prefers_onednn

aten = torch.ops.aten
# Others pack a large weight for these few rows, which takes longer than the product.
_MOST_FEW_ROWS, _LEAST_LARGE_WEIGHT = 256, 2**22
_NARROW = 16  # fewer columns do not fill a vector


def _product_into(x: Tensor, y: Tensor, bias: Tensor | None = None, *, out: Tensor) -> Tensor:
    with_huge_pages(out)
    if _suits_onednn(x, y):
        result = onednn_matmul(x, y)
        return out.copy_(result) if bias is None else torch.add(result, bias, out=out)
    return product(x, y, out) if bias is None else add_product_(out.copy_(bias), x, y)


def _empty_product(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    return x.new_empty(*x.shape[:-1], y.shape[-1])


@custom_op("stream_product")
def _product(x: Tensor, y: Tensor, bias: Tensor | None = None) -> Tensor:
    return _product_into(x, y, bias, out=_empty_product(x, y))


_product.register_fake(_empty_product)


def introduce_to_inductor() -> None:
    lower_as_matmul(torch.ops.fxfuse.stream_product.default, _product_into)


def may_leave_blas(device: torch.device) -> bool:
    is_allowed = bool(torch.backends.mkldnn.enabled) and not torch.are_deterministic_algorithms_enabled()
    return device.type == "cpu" and is_allowed and has_onednn()


def use_faster_matmuls(module: GraphModule) -> None:
    for node in filter(has_faster_kernel, module.graph.nodes):
        node.target, node.args = torch.ops.fxfuse.stream_product.default, (*node.args[-2:], *node.args[:-2])
    module.recompile()


def has_faster_kernel(node: Node) -> bool:
    if node.target not in (aten.mm.default, aten.bmm.default, aten.addmm.default) or node.kwargs:
        return False
    *_, x, y = (each.meta["val"] for each in list[Any](node.args))
    if x.dtype != torch.float32 or not may_leave_blas(x.device):
        return False
    *batch, rows, depth, columns = _sizes(x, y)
    return _suits_onednn(x, y) or batched_matmul.suits_sizes(math.prod(batch), rows, depth, columns)


def _sizes(x: Tensor, y: Tensor) -> list[int]:
    return [size_hint(size) or 0 for size in (*x.shape, y.shape[-1])]


def _suits_onednn(x: Tensor, y: Tensor) -> bool:
    """It takes the operands of a linear layer, and of its input's gradient, as they lie."""
    if x.ndim > 2:
        return False
    rows, depth, columns = _sizes(x, y)
    if rows <= _MOST_FEW_ROWS and depth * columns >= _LEAST_LARGE_WEIGHT:
        is_best = 2 * rows < _MOST_FEW_ROWS or not prefers_onednn()
    else:
        is_best = 1 < columns < _NARROW and prefers_onednn()
    is_large = 2 * rows * depth * columns >= LEAST_ONEDNN_FLOPS
    return is_best and is_large and _is_row_major(x) and (_is_row_major(y) or _is_row_major(y.mT))


def _is_row_major(x: Tensor) -> bool:
    return list(map(size_hint, x.stride())) == [size_hint(x.shape[1]), 1]

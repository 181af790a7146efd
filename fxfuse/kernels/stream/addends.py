"""Adds a block's share to a sum in place.

A weight's gradient is as large as the weight for every block. So a traced body stops short of the matmul
or the scatter that would make it, and hands over that op's operands.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.internals.symbols import size_of
from fxfuse.kernels.matmul import add_product_

aten = torch.ops.aten
_ZEROS = (aten.zeros.default, aten.new_zeros.default, aten.zeros_like.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.squeeze.dim, aten.unsqueeze.default)
_ALIASES = (aten.alias.default, aten.detach.default)


@dataclass(frozen=True)
class Addend:
    kind: str = "tensor"  # or "product", "rows" as for `index_add`, or "elements" as for `scatter_add`
    order: tuple[int, ...] | None = None  # it is added to the total with its dims in this order
    dim: int = 0

    def add_to(self, total: Tensor, operands: Iterator[Tensor]) -> None:
        total = total if self.order is None else total.permute(self.order)
        first = next(operands)
        if self.kind == "tensor":
            total.add_(first)
        elif self.kind == "product":
            _add_product(total, first, next(operands))
        elif self.kind == "elements":
            total.scatter_add_(self.dim, first, next(operands).to(total.dtype))
        else:
            index = first.flatten()
            rows = next(operands).reshape(*total.shape[: self.dim], len(index), *total.shape[self.dim + 1 :])
            index = torch.where(index < 0, index + total.shape[self.dim], index)
            total.index_add_(self.dim, index, rows.to(total.dtype))


def _add_product(total: Tensor, x: Tensor, y: Tensor) -> None:
    shape = *x.shape[:-1], y.shape[-1]
    if total.shape != shape and not total.is_contiguous():
        total.add_((x @ y).view(total.shape))
        return
    total = total.view(shape)
    if x.dtype == total.dtype:
        add_product_(total, x, y)
    elif total.is_cuda and total.dtype == torch.float32 and not torch.version.hip:
        add = torch.addmm if x.ndim == 2 else torch.baddbmm
        add(total, x, y, out_dtype=total.dtype, out=total)
    else:
        add_product_(total, x.to(total.dtype), y.to(total.dtype))


def addends_of(node: Node) -> list[tuple[Addend, Sequence[Node]]]:
    """What adds up to the value of a traced node, with the operands of each."""
    return _split(node, tuple(range(_fake(node).ndim))) or [(Addend(), [node])]


def _split(node: Node, order: tuple[int, ...]) -> list[tuple[Addend, Sequence[Node]]] | None:
    """None where nothing is gained."""
    target, args = node.target, list[Any](node.args)
    if target in _ALIASES or (target is aten._to_copy.default and _is_widening(node)):
        return _split(args[0], order)
    if dims := _permutation(node):
        return _split(args[0], tuple(order[dims.index(dim)] for dim in range(len(dims))))
    if target is aten.add.Tensor and not node.kwargs and all(_is_like(x, node) for x in args):
        halves = [_split(x, order) for x in args]
        pairs: Any = (half or [(Addend(order=order), [x])] for half, x in zip(halves, args))
        return [addend for pair in pairs for addend in pair] if any(halves) else None
    product: Any = node
    while product.target in _RESHAPES:
        product = product.args[0]
    if product.target in (aten.mm.default, aten.bmm.default) and _fake(product).is_floating_point():
        return [(Addend("product", order), product.args)]
    if not (args and isinstance(args[0], Node) and _is_zeros(args[0])) or node.kwargs:
        return None
    if target in (aten.index_add.default, aten.scatter_add.default):
        kind = "rows" if target is aten.index_add.default else "elements"
        return [(Addend(kind, order, args[1] % max(len(order), 1)), args[2:4])]
    if target is aten.index_put.default and args[3:] == [True]:
        *skipped, index = args[1]
        if not any(skipped) and _picks_rows(node, len(skipped), index, args[2]):
            return [(Addend("rows", order, len(skipped)), [index, args[2]])]
    return None


def _fake(node: Node) -> Tensor:
    return node.meta["val"]


def _shape(node: Node) -> list[Any]:
    return list(map(size_of, _fake(node).shape))


def _is_like(operand: Any, node: Node) -> bool:
    is_tensor = isinstance(operand, Node) and isinstance(_fake(operand), Tensor)
    return is_tensor and _shape(operand) == _shape(node)


def _is_widening(cast: Node) -> bool:
    source, result = _fake(cast.all_input_nodes[0]), _fake(cast)
    is_same_kind = (
        source.is_floating_point() and result.is_floating_point() and source.device == result.device
    )
    return bool(is_same_kind) and source.dtype.itemsize < result.dtype.itemsize


def _is_zeros(node: Node) -> bool:
    return node.target in _ZEROS or (node.target is aten.full.default and bool(node.args[1] == 0))


def _permutation(node: Node) -> list[int] | None:
    dims, args = list(range(_fake(node).ndim)), list[Any](node.args)
    if node.target is aten.permute.default:
        return [dims[dim] for dim in args[1]]
    if node.target is aten.transpose.int and dims:
        dims[args[1]], dims[args[2]] = dims[args[2]], dims[args[1]]
        return dims
    return dims[::-1] if node.target is aten.t.default else None


def _picks_rows(put: Node, dim: int, index: Node | None, rows: Node) -> bool:
    if index is None or _fake(index).dtype not in (torch.int32, torch.int64):
        return False
    return _shape(rows) == [*_shape(put)[:dim], *_shape(index), *_shape(put)[dim + 1 :]]

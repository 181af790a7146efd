"""Lays out the operands of a CPU's batched matmuls."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxfuse.internals.fakes import faking
from fxfuse.internals.tracing import size_hint
from fxfuse.step.calls import value_of
from fxfuse.units import MIB

aten = torch.ops.aten
_LEAST_BYTES = 4 * MIB  # a smaller operand stays in cache, where its layout matters little


def lay_out_batches(module: GraphModule) -> None:
    """Copies an operand of `bmm` whose batch is its innermost dim, as in a triangle update.

    BLAS would gather each matrix by itself, at a cache miss for every element. Inductor fuses the copy into
    the loop that makes the operand, and the backward saves the copy in its place.
    """
    for product in module.graph.find_nodes(op="call_function", target=aten.bmm.default):
        for operand in product.all_input_nodes:
            if _is_interleaved(value_of(operand)):
                _copy_for_products(operand.all_input_nodes[0] if _is_transpose(operand) else operand)
    module.recompile()


def _is_interleaved(x: torch.Tensor) -> bool:
    is_large = (size_hint(x.numel()) or 0) * x.element_size() >= _LEAST_BYTES
    batch, *strides = (size_hint(stride) or 0 for stride in x.stride())
    return x.is_cpu and is_large and batch == 1 and min(strides) > 1


def _is_transpose(node: Node) -> bool:
    return node.target is aten.permute.default and list(list[Any](node.args)[1]) == [0, 2, 1]


def _copy_for_products(source: Node) -> None:
    value, graph = value_of(source), source.graph
    turned = [x for x in source.users if _is_transpose(x) and all(map(_is_product, x.users))]
    readers = [*turned, *filter(_is_product, source.users)]
    # The longer stride stays outermost, so that the copy only moves the batch.
    order = [0, 1, 2] if (size_hint(value.stride(1)) or 0) > (size_hint(value.stride(2)) or 0) else [0, 2, 1]
    last = source
    calls: Any = (
        (aten.permute.default, (order,), {}),
        (aten.clone.default, (), {"memory_format": torch.contiguous_format}),
        (aten.permute.default, (order,), {}),
    )
    for target, args, kwargs in calls:
        with graph.inserting_after(last), faking(value.fake_mode):
            new = graph.call_function(target, (last, *args), kwargs)
            new.meta = {
                **source.meta,
                "original_aten": target,
                "val": target(value_of(last), *args, **kwargs),
            }
        last = new
    for reader in readers:
        reader.replace_input_with(source, last)
    for node in turned:
        with faking(value.fake_mode):
            node.meta["val"] = value_of(last).permute(0, 2, 1)


def _is_product(node: Node) -> bool:
    return node.target is aten.bmm.default

"""Holds Inductor to a plan: what it stores, and in what order. Importing this imports Inductor."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor import custom_graph_pass, ir, lowering, scheduler
from torch._inductor.fx_passes.post_grad import reorder_for_locality
from torch._inductor.virtualized import V
from torch.fx import GraphModule

__all__ = ["reorder_for_locality"]

_KEEPS_ORDER = "fxfuse_keeps_order"
_SchedulerPass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


@torch.library.custom_op("fxfuse::stored", mutates_args=())
def _stored(x: Tensor) -> Tensor:
    """Inductor computes a pointwise value here and now, and not within each of its readers."""
    return x.clone()


_stored.register_fake(lambda x: torch.empty_like(x))
stored = torch.ops.fxfuse.stored.default


@lowering.register_lowering(stored, type_promotion_kind=None)
def _lower_stored(x: Any) -> Any:
    made = lowering.clone(x)
    made.realize()
    if V.graph.layout_opt:  # a convolution will choose
        return made
    strides = V.graph.current_node.meta["val"].stride()
    return ir.ExternKernel.require_stride_order(
        made, ir.get_stride_order(strides, V.graph.sizevars.shape_env)
    )


def is_never_fused(target: Any) -> bool:
    return target in lowering.fallbacks


def keep_order(graph: GraphModule) -> None:
    graph.meta[_KEEPS_ORDER] = True


def config_for(graph: GraphModule) -> dict[str, Any]:
    """Inductor's own reordering and its reuse of buffers cannot see the scratch of our ops."""
    if not graph.meta.get(_KEEPS_ORDER):
        return {}
    off = dict.fromkeys(("reorder_for_peak_memory", "reorder_for_locality", "allow_buffer_reuse"), False)
    return {**off, "_pre_fusion_custom_pass": _FusingNeighbours()}


class _FusingNeighbours(_SchedulerPass):
    """Loops fuse only if no library call lies between them. Else a recomputed value would be made early."""

    def __call__(self, nodes: list[Any]) -> list[Any]:
        calls = (isinstance(x, scheduler.ExternKernelSchedulerNode) or x.is_template() for x in nodes)
        stretches = {
            part.get_name(): count
            for node, count in zip(nodes, itertools.accumulate(calls))
            for part in node.get_nodes()
        }
        for owner in {node.scheduler for node in nodes}:
            owner.can_fuse = _within(stretches, owner.can_fuse)
        return nodes

    def uuid(self) -> str:
        return _KEEPS_ORDER


def _within(stretches: dict[str, int], can_fuse: Callable[..., bool]) -> Callable[..., bool]:
    def can_fuse_within(first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        are_near = stretches.get(first.get_first_name()) == stretches.get(second.get_first_name())
        return are_near and can_fuse(first, second, *args, **kwargs)

    return can_fuse_within


class Partitioner(custom_graph_pass.CustomPartitionerFn):
    def __init__(self, partition: Callable[..., Any], key: Any) -> None:
        self._partition, self._key = partition, key

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._partition(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Partitioner:
        return self

    def __reduce__(self) -> Any:
        """Caches pickle the config, for its key alone."""
        return tuple, (self._key,)

    def uuid(self) -> Any:
        return self._key

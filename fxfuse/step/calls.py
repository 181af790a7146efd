"""What Inductor makes of each ATen call: a view, part of a loop, or a call of a library."""

from __future__ import annotations

import enum
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.internals.aten import arguments_of, is_higher_order, is_operator, writes_an_argument
from fxfuse.internals.fakes import storage_key, tensors_in
from fxfuse.internals.tracing import size_hint

_SEEDED = {"inductor_random", "inductor_randint", "inductor_lookup_seed"}  # functions of the seed they read
_FILLS = {"full", "iota", "arange", "scalar_tensor", "empty", "empty_strided", *_SEEDED}
_KEEP_PLACES = {"convert_element_type", "clone", "copy", "slice_scatter", "select_scatter", "fma"}
_SHIFTS = {"slice", "select", "diagonal", "slice_scatter", "select_scatter"}
_MOVES = {
    "index", "_unsafe_index", "_unsafe_masked_index", "gather", "embedding", "constant_pad_nd", "rev",
    "repeat", "diagonal_scatter", "glu", "lift_fresh_copy",
}  # fmt: skip
_STORED_LOOPS = {
    "var_mean", "prepare_softmax_online", "any", "sum", "prod", "cat", "avg_pool2d", "avg_pool2d_backward",
    "_low_memory_max_pool_with_offsets", "_low_memory_max_pool_offsets_to_indices",
}  # fmt: skip
_VIEWS = {"_unsafe_view", "reshape"}
_WITH_STATE = {"foreign_forward", "foreign_backward", "snapshot"}
_LIBRARIES = ("aten", "prims", "fxfuse")


class Kind(enum.Enum):
    INPUT = enum.auto()
    VIEW = enum.auto()
    PART = enum.auto()  # one result of a call that has several
    SCALAR = enum.auto()
    POINTWISE = enum.auto()  # it can be computed within its readers
    REDUCTION = enum.auto()  # any loop whose result is stored
    LIBRARY = enum.auto()


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def bytes_of(node: Node) -> int | torch.SymInt:
    return sum(x.numel() * x.element_size() for x in tensors_in(value_of(node)))


def name_of(node: Node) -> str:
    target: Any = node.target
    return str(getattr(target, "__name__", target)).split(".")[0]


def is_ours(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "fxfuse"


def kind_of(node: Node, fuses: bool) -> Kind:
    from fxfuse.internals.scheduler import is_never_fused

    target: Any = node.target
    tensors, name = tensors_in(value_of(node)), name_of(node)
    if node.op != "call_function":
        return Kind.LIBRARY if node.op == "output" else Kind.INPUT
    if target is operator.getitem:
        return Kind.VIEW if kind_of(node.all_input_nodes[0], fuses) is Kind.VIEW else Kind.PART
    if not is_operator(target):
        return Kind.LIBRARY if tensors or is_higher_order(target) else Kind.SCALAR
    if writes_an_argument(target) or target.namespace not in _LIBRARIES[:2]:
        return Kind.LIBRARY
    if not tensors:
        return Kind.SCALAR
    if target.is_view or name in _VIEWS:
        return Kind.VIEW
    if not fuses or any(x.is_complex() for x in tensors):
        return Kind.LIBRARY
    if name in _FILLS | _KEEP_PLACES | _MOVES or (torch.Tag.pointwise in target.tags and len(tensors) == 1):
        return (
            Kind.LIBRARY if torch.Tag.pointwise in target.tags and is_never_fused(target) else Kind.POINTWISE
        )
    return Kind.REDUCTION if name in _STORED_LOOPS or torch.Tag.reduction in target.tags else Kind.LIBRARY


def is_repeatable(node: Node) -> bool:
    """Whether a second call gives the same result, and does nothing else."""
    target: Any = node.target
    if target is operator.getitem:
        return True
    if not is_operator(target) or target.namespace not in _LIBRARIES or writes_an_argument(target):
        return False
    if name_of(node) in _WITH_STATE or "as_strided" in name_of(node):
        return False
    draws = torch.Tag.nondeterministic_seeded in target.tags and name_of(node) not in _SEEDED
    return not draws or arguments_of(node).get("dropout_p") == 0


def is_write(node: Node) -> bool:
    return is_operator(node.target) and writes_an_argument(node.target)


def shifts_places(node: Node) -> bool:
    return name_of(node) in _MOVES | _SHIFTS


def keeps_places(node: Node, operand: Node) -> bool:
    """Whether each element of the result lies where the one that it is made from does."""
    mine, theirs = value_of(node), value_of(operand)
    if not (isinstance(mine, Tensor) and isinstance(theirs, Tensor)) or name_of(node) in _MOVES:
        return False
    if storage_key(mine) == storage_key(theirs) or name_of(node) in _VIEWS:
        return size_hint(mine.numel()) == size_hint(theirs.numel())
    return _layout(mine) == _layout(theirs)


def _layout(x: Tensor) -> list[tuple[int | None, ...]]:
    dims = (tuple(map(size_hint, dim)) for dim in zip(x.shape, x.stride()))
    return [dim for dim in dims if dim[0] != 1]

"""What can be told of a node from its target alone."""

from __future__ import annotations

import operator
import types
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxfuse.internals.aten import is_operator
from fxfuse.internals.modules import has_hooks

_METADATA = {
    "size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous", "storage_offset", "len",
    "element_size", "is_floating_point", "is_complex", "getattr", "sym_size", "sym_numel", "sym_stride",
    "sym_storage_offset", "_assert_tensor_metadata",
}  # fmt: skip
_LAYOUT = {"stride", "sym_stride", "is_contiguous", "storage_offset", "sym_storage_offset"}
_WITHOUT_ATEN_TWIN = {
    "float", "double", "half", "bfloat16", "long", "int", "short", "char", "byte", "bool", "type",
    "cpu", "cuda", "tensor", "as_tensor", "getattr",
}  # fmt: skip
_AUTOGRAD_EFFECTS = {"retain_grad", "requires_grad_", "backward", "detach_", "record_stream"}
_PURE_MODULES = ("_operator", "torch.functional", "torch.nn.functional", "einops", "einx", "opt_einsum")
_SCALAR_MODULES = ("_operator", "math", "builtins")
_BOOKKEEPING = ("_check", "_assert", "sym_", "_log_api", "autocast_", "clear_autocast", "set_autocast")
_BUILT_IN = (types.BuiltinFunctionType, types.MethodDescriptorType)


def name_of(node: Node) -> str:
    target: Any = node.target
    return target if isinstance(target, str) else getattr(target, "__name__", "").split(".")[0]


def _module_of(node: Node) -> str:
    return getattr(node.target, "__module__", None) or ""


def _is_torch(node: Node) -> bool:
    """Rules out a user's function that has the name of one of torch's."""
    if node.op == "call_method" or node.target in (getattr, len, torch.Tensor.split):
        return True
    return is_operator(node.target) or isinstance(node.target, _BUILT_IN)


def reads_metadata(node: Node) -> bool:
    """For a node that gives no tensor."""
    return _is_torch(node) and name_of(node) in _METADATA


def reads_layout(node: Node) -> bool:
    return name_of(node) in _LAYOUT


def is_scalar_arithmetic(node: Node) -> bool:
    """For a node that neither takes nor gives a tensor."""
    from_torch = _module_of(node) == "torch" and name_of(node).startswith("sym_")
    return from_torch or (_module_of(node) in _SCALAR_MODULES and name_of(node) != "print")


def is_bookkeeping(node: Node) -> bool:
    return (_is_torch(node) or _module_of(node) == "torch") and name_of(node).startswith(_BOOKKEEPING)


def can_be_run_again(node: Node) -> bool:
    """Whether all that the node does shows in its ATen calls."""
    name = name_of(node)
    if node.op == "call_module" or name in _AUTOGRAD_EFFECTS:
        return False
    if is_operator(node.target) or _module_of(node).startswith(_PURE_MODULES):
        return True
    is_dunder = name.startswith("__")
    return _is_torch(node) and (is_dunder or name in _WITHOUT_ATEN_TWIN or hasattr(torch.ops.aten, name))


def looks_at_intermediates(node: Node) -> bool:
    """Whether its later calls depend on the shapes that its earlier ones gave."""
    if _module_of(node).startswith(("einops", "einx")):
        return name_of(node) != "einsum"
    return name_of(node).strip("_") in ("getitem", "setitem")


def is_setitem(node: Node) -> bool:
    return node.target in (operator.setitem, "__setitem__")


def only_reads(module: nn.Module) -> bool:
    """Whether a call of this module is known to write nothing."""
    return all(
        type(part).__module__.startswith("torch.nn.modules")
        and not has_hooks(part)
        and not getattr(part, "inplace", False)
        and getattr(part, "max_norm", None) is None
        and next(part.buffers(), None) is None
        for part in module.modules()
    )

"""Shows which ATen calls a piece of PyTorch code makes, with einsum, linear and their kin left whole."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.utils._python_dispatch import TorchDispatchMode

from fxfuse.internals.fakes import FakeTensorMode, known_scalar, tree_leaves

_DEPENDS_ON_DATA = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_SCALAR_READS = {torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default}
_DETACHES = {torch.ops.aten.detach.default, torch.ops.aten.detach_.default}


class AtenCall(NamedTuple):
    target: Any
    args: dict[str, Any]
    written: list[torch.Tensor]
    result: Any

    @property
    def name(self) -> str:
        namespace, name = self.target._schema.name.split("::")
        if namespace != "aten":
            return f"{namespace}::{name}"
        if name.endswith("__"):  # __and__ and __iand__
            return name.strip("_").removeprefix("i")
        return name.removesuffix("_")

    @property
    def defaults(self) -> dict[str, Any]:
        return _defaults(self.target)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.target.tags


@functools.cache
def _defaults(target: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in target._schema.arguments}


class _SeveralCalls(Exception):
    pass


class _Recorder(TorchDispatchMode):
    def __init__(self, expected: Any, compute: bool) -> None:
        super().__init__()
        self.expected, self.compute = expected, compute
        self.calls: list[AtenCall] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":
            return func(*args, **kwargs)
        if func in _SCALAR_READS and (number := known_scalar(args[0])) is not None:
            return number
        if func in _DETACHES and self._has_just_made(args[0]):
            return args[0]
        if self.calls and not self.compute:
            raise _SeveralCalls
        bound = _bind(func, args, kwargs)
        written = [
            tensor
            for argument in func._schema.arguments
            if argument.alias_info and argument.alias_info.is_write
            for tensor in tree_leaves(bound[argument.name])
            if tensor is not None
        ]
        if written and func._schema.returns and func._schema.returns[0].alias_info:
            result = written[0] if len(func._schema.returns) == 1 else tuple(written)
        elif not func._schema.returns:
            result = None
        elif self.compute and not _DEPENDS_ON_DATA.intersection(func.tags):
            with enable_python_dispatcher():
                result = func(*args, **kwargs)
        else:
            result = self.expected
        self.calls.append(AtenCall(func, bound, written, result))
        return result

    def _has_just_made(self, tensor: torch.Tensor) -> bool:
        """Under a dispatch mode, `arange`, `tensor` and their kin detach what they make."""
        if not self.calls or self.calls[-1].result is not tensor:
            return False
        call = self.calls[-1]
        is_factory = not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(call.args))
        return is_factory or call.name.startswith("lift_fresh") or call.name.endswith("_like")


def record_calls(
    run: Callable[[], Any], expected: Any, mode: FakeTensorMode, is_one_call: bool
) -> tuple[list[AtenCall], Any] | None:
    """The calls that `run` makes and what it returns, or None if it cannot be run again.

    `expected` is its known result. That answers a lone call, which saves computing it. No write is made.
    """
    for compute in (False, True) if is_one_call else (True,):
        recorder = _Recorder(expected, compute)
        try:
            # With no autograd above them, composite ops reach a dispatch mode undecomposed.
            with (
                mode,
                _forgetting_new_sizes(mode),
                torch.inference_mode(),
                torch._C._DisableAutocast(),
                recorder,
            ):
                return recorder.calls, run()
        except Exception:
            continue
    return None


def _forgetting_new_sizes(mode: FakeTensorMode) -> AbstractContextManager[None]:
    """A slice with bounds read from data makes a symbol, which the next trace would expect a node to bind."""
    return mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else nullcontext()


def _bind(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return {
        argument.name: args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        for place, argument in enumerate(func._schema.arguments)
    }


def call_again(target: Any, args: dict[str, Any]) -> Any:
    arguments = target._schema.arguments
    positional = [args[argument.name] for argument in arguments if not argument.kwarg_only]
    return target(*positional, **{x.name: args[x.name] for x in arguments if x.kwarg_only})


@functools.cache
def out_of_place(target: Any) -> Any:
    """`exp` for `exp_`: the overload that takes the same arguments and writes none, if there is one."""

    def types(overload: Any) -> dict[str, str]:
        return {argument.name: str(argument.type) for argument in overload._schema.arguments}

    if not target._schema.is_mutable:
        return target
    packet = getattr(getattr(torch.ops, target.namespace), target._opname.removesuffix("_"), None)
    overloads = (getattr(packet, name) for name in packet.overloads()) if packet else ()
    return next((x for x in overloads if not x._schema.is_mutable and types(x) == types(target)), None)


def name_of_operator(target: Any) -> str:
    return f"{target._schema.name}.{target._overloadname}"


@functools.cache
def pure_operator(name: str) -> Any:
    """The inverse of `name_of_operator`, for the ops of ATen and fxfuse that take a tensor and write none."""
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    if namespace not in ("aten", "fxfuse"):
        return None
    found = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not isinstance(found, OpOverload) or found._schema.is_mutable or not found._schema.returns:
        return None
    return found if any("Tensor" in str(argument.type) for argument in found._schema.arguments) else None


def gives_several(target: Any) -> bool:
    returns = target._schema.returns
    return len(returns) > 1 or isinstance(returns[0].type, torch.ListType)


def is_operator(target: Any) -> bool:
    return isinstance(target, (OpOverload, OpOverloadPacket))


def is_pure_pointwise(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def is_higher_order(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator)


def changes_metadata(name: str) -> bool:
    """Whether the ATen op of this name changes its argument's shape, strides or storage."""
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    return isinstance(packet, OpOverloadPacket) and any(
        torch.Tag.inplace_view in getattr(packet, overload).tags for overload in packet.overloads()
    )


def operands_of_body(call: Node) -> list[Node] | None:
    """Those of a checkpoint or a `cond`, in the order of its bodies' placeholders."""
    name = getattr(call.target, "__name__", "")
    given: Any = (
        call.args[3] if name == "cond" else call.args[1:] if name == "tag_activation_checkpoint" else None
    )
    return list(given) if given is not None and is_higher_order(call.target) else None


def set_operands_of_body(call: Node, operands: list[Node]) -> None:
    is_cond = getattr(call.target, "__name__", "") == "cond"
    call.args = (*call.args[:3], tuple(operands)) if is_cond else (call.args[0], *operands)


def writes_an_argument(target: Any) -> bool:
    return bool(target._schema.is_mutable)


def arguments_of(call: Node) -> dict[str, Any]:
    return _bind(call.target, call.args, dict(call.kwargs))

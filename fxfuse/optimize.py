"""`optimize`: a compiled twin of a module or a function."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from fxfuse.backend import Backend
from fxfuse.discard import without
from fxfuse.internals.compiler import IGNORING_MODULE_COMPILE, compile_apart
from fxfuse.options import parse_options

Model = TypeVar("Model", bound=Callable[..., Any])
_ORIGINAL = "_fxfuse_original"  # a slot, since the two modules share one __dict__


def optimize(model: Model, **options: Any) -> Model:
    """Returns `model` with its huge temporaries removed. It compiles on the first call.

    For a module, the result is an instance of the same class that shares all state with `model`, which
    stays eager. The options are `lower`, `kernels`, `force`, `prefer`, `memory_budget`, `target`, `disable`,
    `discard`, and `dynamic`, `mode`, `fullgraph` and `options` as for `torch.compile`.
    """
    check_model(model)
    clean = {name: value for part in parse_options(options) for name, value in vars(part).items()}
    twin: Any = _optimize_module if isinstance(model, nn.Module) else _optimize_function
    return twin(unoptimized(model), clean)


def check_model(model: Any) -> None:
    if isinstance(model, (torch.jit.ScriptModule, torch.jit.ScriptFunction)):
        raise TypeError("fxfuse cannot see inside TorchScript: pass the model as it was before scripting")
    if isinstance(model, type):
        raise TypeError(f"the model is the class {model.__name__}: pass an instance of it")
    if not callable(model):
        raise TypeError(f"the model must be a module or a function, not {type(model).__name__}")


def unoptimized(model: Any) -> Any:
    """The module that `model` was made from, or `model` itself."""
    return getattr(model, _ORIGINAL, model)


def _compile(entry: Callable[..., Any], like: Any, options: dict[str, Any]) -> Callable[..., Any]:
    for_dynamo = {name: options[name] for name in ("dynamic", "fullgraph")}
    backend = Backend(
        **{name: value for name, value in options.items() if name not in (*for_dynamo, "discard")}
    )
    return functools.update_wrapper(compile_apart(entry, backend, **for_dynamo), like, updated=())


def _optimize_function(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return without(function(*args, **kwargs), discard)

    discard = options["discard"]
    return _compile(call, function, options)


def _optimize_module(module: nn.Module, options: dict[str, Any]) -> nn.Module:
    base: Any = type(module)
    discard = options["discard"]
    if getattr(module, "cls_to_become", None):
        raise ValueError(f"{base.__name__} changes its class on the first call: call it once before optimize")

    def eager(self: nn.Module) -> nn.Module:
        """A slice of a Sequential is of the twin's class, but has no original."""
        return getattr(self, _ORIGINAL) if hasattr(self, _ORIGINAL) else _sharing_state(base, self)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return without(base.forward(self, *args, **kwargs), discard)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return functools.partial(optimize, **options), (eager(self),)

    def shallow_copy(self: nn.Module) -> nn.Module:
        return optimize(copy.copy(eager(self)), **options)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        return optimize(copy.deepcopy(eager(self), memo), **options)

    patched = vars(module).get("forward")
    namespace = {
        "forward": _OverPatched(patched, options) if patched else _compile(forward, base.forward, options),
        "__reduce_ex__": reduce,
        "__copy__": shallow_copy,
        "__deepcopy__": deepcopy,
        **IGNORING_MODULE_COMPILE,
        "__slots__": (_ORIGINAL,),
        # transformers keys a registry on str(self.__class__)
        **{name: getattr(base, name) for name in ("__qualname__", "__module__", "__doc__")},
    }
    subclass = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(namespace))
    twin = _sharing_state(subclass, module)
    object.__setattr__(twin, _ORIGINAL, module)
    return twin


def _sharing_state(kind: type, module: nn.Module) -> nn.Module:
    twin: nn.Module = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


class _OverPatched:
    """`forward` for a module whose instance has one of its own, which would hide a plain method."""

    def __init__(self, patched: Callable[..., Any], options: dict[str, Any]) -> None:
        self.patched, self.compiled = patched, _optimize_function(patched, options)

    def __get__(self, module: nn.Module | None, owner: type) -> Callable[..., Any]:
        current = self.patched if module is None else vars(module).get("forward", self.patched)
        return self.compiled if current is self.patched else current

    def __set__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        vars(module)["forward"] = forward

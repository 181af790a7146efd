"""`optimize`: a compiled twin of a module or a function."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fxfuse.backend import Backend
from fxfuse.capture.history import HISTORY, History
from fxfuse.capture.methods import ORIGINAL, STANDS_FOR, OnInstance, diverting_methods
from fxfuse.discard import without
from fxfuse.internals.compiler import IGNORING_MODULE_COMPILE, compile_apart
from fxfuse.internals.diversion import (
    blind_to_diversion,
    call_with_hooks,
    guarding_hooks,
    is_building_guards,
    undiverted,
    within,
)
from fxfuse.options import parse_options

Model = TypeVar("Model", bound=Callable[..., Any])


def optimize(model: Model, **options: Any) -> Model:
    """Returns `model` with its huge temporaries removed. It compiles on the first call.

    For a module, the result is an instance of the same class that shares all state with `model`, which
    stays eager. Its `forward` is compiled, and so are the submodules that its other methods call.

    The options are `lower`, `kernels`, `force`, `prefer`, `memory_budget`, `memory_limit`, `target`,
    `disable`, `discard`, and `dynamic`, `mode`, `fullgraph` and `options` as for `torch.compile`.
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
    return getattr(model, ORIGINAL, model)


@dataclass(eq=False)
class _Compiler:
    """Compiles the parts of one optimised model, each with a recompile limit of its own."""

    options: dict[str, Any]
    history: History = field(default_factory=lambda: History(is_watching=True))
    submodules: WeakKeyDictionary[nn.Module, Callable[..., Any]] = field(default_factory=WeakKeyDictionary)

    def function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            return without(function(*args, **kwargs), discard)

        discard = self.options["discard"]
        return functools.update_wrapper(self._compile(call, function), function, updated=())

    def method(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return without(method(self, *args, **kwargs), discard)

        discard = self.options["discard"]
        return self._compile(forward, method)

    def submodule(self, module: nn.Module) -> Callable[..., Any]:
        """Nothing is discarded, since the method that calls it reads the result."""
        if module not in self.submodules:
            compiled = self._compile(call_with_hooks, type(module).forward, guarding_hooks)
            self.submodules.setdefault(module, compiled)
        return self.submodules[module]

    def _compile(
        self, entry: Any, like: Any, settings: Callable[[], AbstractContextManager[Any]] = nullcontext
    ) -> Callable[..., Any]:
        @contextmanager
        def around(code: types.CodeType) -> Iterator[None]:
            with history.watching(like, code), blind_to_diversion(), settings():
                yield

        history, options = self.history, self.options
        for_dynamo = {name: options[name] for name in ("dynamic", "fullgraph")}
        backend = Backend(**{name: x for name, x in options.items() if name not in (*for_dynamo, "discard")})
        setattr(backend, HISTORY, history)
        return compile_apart(entry, backend, around=around, **for_dynamo)


def _optimize_function(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    compiler = _Compiler(options)
    compiled = compiler.function(function)
    setattr(compiled, HISTORY, compiler.history)
    return compiled


def _optimize_module(module: nn.Module, options: dict[str, Any]) -> nn.Module:
    base: Any = type(module)
    if getattr(module, "cls_to_become", None):
        raise ValueError(f"{base.__name__} changes its class on the first call: call it once before optimize")

    def eager(self: nn.Module) -> nn.Module:
        """A slice of a Sequential is of the twin's class, but has no original."""
        return getattr(self, ORIGINAL) if hasattr(self, ORIGINAL) else _sharing_state(base, self)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return functools.partial(optimize, **options), (eager(self),)

    def shallow_copy(self: nn.Module) -> nn.Module:
        return optimize(copy.copy(eager(self)), **options)

    def deepcopy(self: nn.Module, memo: dict[int, Any]) -> nn.Module:
        return optimize(copy.deepcopy(eager(self), memo), **options)

    compiler = _Compiler(options)
    namespace = {
        "__reduce_ex__": reduce,
        "__copy__": shallow_copy,
        "__deepcopy__": deepcopy,
        **IGNORING_MODULE_COMPILE,
        HISTORY: compiler.history,
        "__slots__": (ORIGINAL,),
        # transformers keys a registry on str(self.__class__)
        **{name: getattr(base, name) for name in ("__qualname__", "__module__", "__doc__")},
    }
    subclass = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(namespace))
    members = diverting_methods(module, compiler.submodule) | {
        "forward": _Forward(module, subclass, compiler)
    }
    for name, member in members.items():
        setattr(subclass, name, member)
    twin = _sharing_state(subclass, module)
    object.__setattr__(twin, ORIGINAL, module)
    return twin


def _sharing_state(kind: type, module: nn.Module) -> nn.Module:
    twin: nn.Module = object.__new__(kind)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


class _Forward(OnInstance):
    """The twin's `forward`. One that is set on the instance would hide a plain method."""

    def __init__(self, module: nn.Module, kind: type, compiler: _Compiler) -> None:
        @functools.wraps(type(module).forward)
        def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The original's other methods are the plain ones, which Dynamo traces as it always does.
            with undiverted():
                return compiled(unoptimized(self) if type(self) is kind else self, *args, **kwargs)

        super().__init__("forward", self._for_instance)
        self.plain, self.forward, self.compiler = type(module).forward, forward, compiler
        compiled = compiler.method(self.plain)
        STANDS_FOR[forward] = self.plain
        self.replacements: list[tuple[Any, Callable[..., Any]]] = []
        if "forward" in vars(module):
            self._compile_replacement(vars(module)["forward"])

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if module is None:
            return self.forward
        if torch.compiler.is_dynamo_compiling():  # within another model; Dynamo cannot make a method
            if "forward" in module.__dict__:
                return self._if_compiled(unoptimized(module).forward)
            return functools.partial(self.forward, module)
        current = vars(module).get("forward")
        if current is not None and is_building_guards():  # at run time they read the instance's __dict__
            return current
        if current is None or current == types.MethodType(self.plain, unoptimized(module)):
            return types.MethodType(self.forward, module)
        return self._for_instance(current)

    def _for_instance(self, forward: Any) -> Any:
        """One set after `optimize` may wrap the compiled one, and stays, unless it is a module's own."""
        if (compiled := self._if_compiled(forward)) is not forward:
            return compiled
        owner = unoptimized(getattr(forward, "__self__", None))
        is_plain = isinstance(owner, nn.Module) and forward == types.MethodType(type(owner).forward, owner)
        return self._compile_replacement(forward) if is_plain else forward

    def _if_compiled(self, forward: Any) -> Any:
        for known, compiled in self.replacements:
            if known is forward or (not torch.compiler.is_dynamo_compiling() and known == forward):
                return compiled
        return forward

    def _compile_replacement(self, forward: Any) -> Callable[..., Any]:
        compiled = within(undiverted, self.compiler.function(forward))
        STANDS_FOR[compiled] = forward
        self.replacements.append((forward, compiled))
        return compiled

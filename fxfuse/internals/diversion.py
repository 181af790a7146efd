"""Sends the calls of a model's submodules elsewhere, for one thread and the length of a `with` block.

It uses the attribute that `Module.compile` sets. The modules keep their identity and class, so code that
edits or inspects the model meanwhile sees the model itself.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import MethodType
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables import ConstantVariable, UnspecializedNNModuleVariable
from torch._guards import CompileContext
from torch.utils._contextlib import context_decorator

Function = TypeVar("Function", bound=Callable[..., Any])
Divert = Callable[[nn.Module], Callable[..., Any]]  # its result takes the module, then the call's arguments
_CALL = "_compiled_call_impl"
# A replica of DataParallel would copy that attribute, and so call the module on the first device.
_LEFT_ALONE = (nn.DataParallel, torch.jit.ScriptModule)


class _Scope(NamedTuple):
    divert: Divert
    modules: dict[int, nn.Module]
    replay: Any


_scope: ContextVar[_Scope | None] = ContextVar("scope", default=None)
_users: Counter[int] = Counter()  # for each module, the scopes of all threads that hold it
_lock = threading.Lock()


def call_with_hooks(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return self._call_impl(*args, **kwargs)


def _dispatch(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    scope = None if torch.compiler.is_dynamo_compiling() else _scope.get()
    if scope is None or id(module) not in scope.modules or scope.replay != _replay():
        return module._call_impl(*args, **kwargs)
    with undiverted():
        return scope.divert(module)(module, *args, **kwargs)


skip_code(_dispatch.__code__)  # after a graph break, all modules would share its recompile limit


def _replay() -> Any:
    """Changes within a checkpoint. That runs its code again after the scope, and must get the same result."""
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks, in_function, torch._C._current_graph_task_id()


def is_diverting(divert: Divert) -> bool:
    scope = _scope.get()
    return scope is not None and scope.divert == divert


def diverting(root: Callable[[], nn.Module | None], divert: Divert) -> AbstractContextManager[None]:
    """`root` is a weak reference."""
    if torch.compiler.is_dynamo_compiling() or is_diverting(divert) or (module := root()) is None:
        return nullcontext()
    return _diverting(module, divert)


def undiverted() -> AbstractContextManager[None]:
    if torch.compiler.is_dynamo_compiling() or _scope.get() is None:
        return nullcontext()
    return _in_scope(None)


@contextmanager
def _in_scope(scope: _Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def _diverting(root: nn.Module, divert: Divert) -> Iterator[None]:
    with _lock:
        modules = {id(x): x for x in _submodules(root) if _is_free(vars(x).get(_CALL))}
        for key, module in modules.items():
            _users[key] += 1
            vars(module)[_CALL] = MethodType(_dispatch, module)
    try:
        with _in_scope(_Scope(divert, modules, _replay())):
            yield
    finally:
        with _lock:
            for key, module in modules.items():
                _users[key] -= 1
                if not _users[key]:
                    del _users[key]
                    if _is_free(vars(module).get(_CALL)):
                        vars(module).pop(_CALL, None)


def _is_free(call: Any) -> bool:
    """A module that its user compiled stays so."""
    return call is None or getattr(call, "__func__", None) is _dispatch


def _submodules(root: nn.Module) -> Iterator[nn.Module]:
    """Without torch's own single layers, which hold nothing to rewrite."""
    seen, pending = {id(root)}, [*root._modules.values(), *vars(root).values()]
    while pending:
        module = pending.pop()
        if isinstance(module, nn.Module) and id(module) not in seen and not isinstance(module, _LEFT_ALONE):
            seen.add(id(module))
            pending += module._modules.values()
            if module._modules or not is_torchs_own(type(module)):
                yield module


def is_torchs_own(kind: type) -> bool:
    return kind.__module__.startswith("torch.nn.")


def within(context: Callable[[], AbstractContextManager[None]], function: Function) -> Function:
    """A generator enters the context again each time that it goes on."""
    return context_decorator(context, function)


@contextmanager
def blind_to_diversion() -> Iterator[None]:
    """While Dynamo traces. Else a graph would be guarded on whether any thread is diverting calls."""
    # Torch 2.14 renames it.
    method = "var_getattr" if hasattr(UnspecializedNNModuleVariable, "var_getattr") else "tp_getattro_impl"
    get = getattr(UnspecializedNNModuleVariable, method)

    def var_getattr(variable: Any, tx: Any, name: str) -> Any:
        if name == _CALL and _is_free(getattr(variable.value, _CALL)):
            return ConstantVariable.create(None)
        return get(variable, tx, name)

    with mock.patch.object(UnspecializedNNModuleVariable, method, var_getattr):
        yield


def is_building_guards() -> bool:
    """Whether Dynamo itself is asking, while it compiles a frame in this thread."""
    return CompileContext.try_get() is not None


def guarding_hooks() -> AbstractContextManager[Any]:
    """While Dynamo traces. By default a graph would miss a hook that a wrapper adds for one call."""
    return torch._dynamo.config.patch(skip_nnmodule_hook_guards=False)

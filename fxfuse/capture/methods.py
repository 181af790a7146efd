"""The methods of an optimised module, other than `forward`: the submodules that they call are compiled."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from fxfuse.internals.diversion import Divert, diverting, is_diverting, is_torchs_own, within

ORIGINAL = "_fxfuse_original"  # a slot, since the two modules share one __dict__
# By identity, since `functools.wraps` would copy an attribute to other people's wrappers.
STANDS_FOR: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def diverting_methods(module: nn.Module, divert: Divert) -> dict[str, Any]:
    """Members for a subclass of the module's class, whose instance shares the module's `__dict__`."""
    base: Any = type(module)
    original = weakref.ref(module)  # only the garbage collector frees a class, so it must hold no weights

    def context() -> AbstractContextManager[None]:
        return diverting(original, divert)

    def wrapped(function: Any) -> Any:
        @functools.wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with context():
                return await function(*args, **kwargs)

        wrapper = awaited if inspect.iscoroutinefunction(function) else within(context, function)
        STANDS_FOR[wrapper] = function
        return wrapper

    def handed_out(value: Any) -> Any:
        """Within a method the value stays plain, since the method may store it."""
        if torch.compiler.is_dynamo_compiling() or not _is_method_of_module(value) or is_diverting(divert):
            return value
        return MethodType(wrapped(value.__func__), value.__self__)

    def get_forwarded(self: nn.Module, name: str) -> Any:
        return handed_out(base.__getattr__(self, name))

    def set_plain(self: nn.Module, name: str, value: Any) -> None:
        base.__setattr__(
            self, name, value if torch.compiler.is_dynamo_compiling() else _plain(value, self, original())
        )

    members = {name: wrapped(function) for name, function in _own_methods(base).items()}
    for name, value in vars(module).items():
        if name != "forward" and _is_method_of_module(value):
            members[name] = OnInstance(name, handed_out)
    if base.__getattr__ is not nn.Module.__getattr__:
        members["__getattr__"] = get_forwarded
    return members | {"__setattr__": set_plain}


def _own_methods(kind: type[nn.Module]) -> dict[str, FunctionType]:
    """The public ones that the model's authors wrote, and `__call__` if that stands in for `forward`."""
    owners = {name: owner for owner in reversed(kind.__mro__) for name in vars(owner)}
    found = {name: vars(owner)[name] for name, owner in owners.items() if not is_torchs_own(owner)}
    return {
        name: function
        for name, function in found.items()
        if (name[0] != "_" and name != "forward") or (name == "__call__" and "forward" not in found)
        if isinstance(function, FunctionType) and not inspect.isasyncgenfunction(function)
    }


def _is_method_of_module(value: Any) -> bool:
    return isinstance(value, MethodType) and isinstance(value.__self__, nn.Module)


def _plain(value: Any, twin: nn.Module, module: nn.Module | None) -> Any:
    """A method that is put back, as after `old = self.forward`, must leave the original eager."""
    if isinstance(value, FunctionType):
        return STANDS_FOR.get(value, value)
    if (
        isinstance(value, MethodType)
        and isinstance(value.__func__, FunctionType)
        and value.__func__ in STANDS_FOR
    ):
        return MethodType(
            STANDS_FOR[value.__func__],
            module if value.__self__ is twin and module is not None else value.__self__,
        )
    return value


class OnInstance:
    """For a method in the instance's `__dict__`, as after `self.generate = model.generate`."""

    def __init__(self, name: str, handed_out: Callable[[Any], Any]) -> None:
        self.name, self.handed_out = name, handed_out

    def __get__(self, module: nn.Module | None, owner: type) -> Any:
        if torch.compiler.is_dynamo_compiling():  # torch 2.11 reads __dict__ through this descriptor again
            return getattr(getattr(module, ORIGINAL), self.name)
        if module is not None and self.name in module.__dict__:
            return self.handed_out(module.__dict__[self.name])
        kind = next(kind for kind in owner.__mro__ if vars(kind).get(self.name) is self)
        return getattr(super(kind, owner if module is None else module), self.name)

    def __set__(self, module: nn.Module, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: nn.Module) -> None:
        if vars(module).pop(self.name, self) is self:
            raise AttributeError(self.name)

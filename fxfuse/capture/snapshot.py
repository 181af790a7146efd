"""Puts a model and its inputs back as they were."""

from __future__ import annotations

import functools
import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

import numpy
import torch
from torch import Tensor


class Snapshot(ExitStack):
    """On exit, restores the random state and all that can be reached from `roots`.

    Working on a deep copy instead would fail on many models, and miss a module that a function closes over.
    """

    def __init__(self, *roots: Any) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self._values_saved = False
        self._walk(roots)
        gpus = {x.device for x in self.tensors if x.is_cuda}
        self.enter_context(torch.random.fork_rng(devices=gpus))
        self.callback(random.setstate, random.getstate())
        self.callback(numpy.random.set_state, numpy.random.get_state())

    def save_values(self) -> None:
        """Call before anything runs. It is a step of its own because it copies every tensor."""
        if not self._values_saved:
            self._values_saved = True
            for tensor in self.tensors:
                self._save_tensor(tensor)

    def _walk(self, roots: Iterable[Any]) -> None:
        seen: dict[int, Any] = {}
        pending = list(roots)
        while pending:
            item = pending.pop()
            if id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif isinstance(item, torch.nn.Module):
                self.modules.append(item)
            elif isinstance(item, torch.Generator):
                self.callback(item.set_state, item.get_state())
            elif isinstance(item, (dict, list, set, deque)):
                self.callback(_restore_items, item, _items(item))
            pending.extend(_parts(item))

    def _save_tensor(self, tensor: Tensor) -> None:
        if type(tensor.data) is not Tensor or tensor.is_meta or tensor.layout != torch.strided:
            return
        values = tensor.data.to("cpu", copy=True)  # a GPU may have no room for a second model
        self.callback(_restore_tensor, tensor, tensor.data, values, tensor.requires_grad)
        if tensor.is_leaf:
            self.callback(setattr, tensor, "grad", tensor.grad)


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, Tensor):
        return [item.grad] if item.is_leaf else []
    if isinstance(item, (dict, list, tuple, set, deque)):
        return _items(item)
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if isinstance(item, types.MethodType):
        return [item.__self__]
    if isinstance(item, types.FunctionType):
        with suppress(ValueError):  # a variable of the closure is not bound yet
            variables = inspect.getclosurevars(item)
            ours = [x for x in variables.globals.values() if isinstance(x, (torch.nn.Module, Tensor))]
            return *variables.nonlocals.values(), *ours
    is_library = type(item).__module__.split(".")[0] in sys.stdlib_module_names  # loggers, files, locks
    if isinstance(item, (type, types.ModuleType)) or (is_library and type(item) is not types.SimpleNamespace):
        return []
    return [vars(item)] if hasattr(item, "__dict__") else []


def _items(container: Any) -> list[Any]:
    """A dict gives keys and values by turns. A subclass's methods may do anything, so none is called."""
    if isinstance(container, dict):
        return [part for pair in dict.items(container) for part in pair]
    kind: Any = next(kind for kind in (list, tuple, set, deque) if isinstance(container, kind))
    return list(kind.__iter__(container))


def _restore_items(container: Any, saved: list[Any]) -> None:
    if list(map(id, _items(container))) == list(map(id, saved)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(saved[::2], saved[1::2]):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(saved)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def _restore_tensor(tensor: Tensor, alias: Tensor, values: Tensor, required_grad: bool) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if not torch.equal(_bits(alias.cpu()), _bits(values)):
            alias.copy_(values)
        if not tensor.is_set_to(alias):
            tensor.data = alias
    if tensor.requires_grad and not required_grad:
        with suppress(RuntimeError):  # a view cannot leave the autograd graph in place
            tensor.detach_()

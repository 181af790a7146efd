"""Finds the model that a command names."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fxfuse.optimize import check_model, unoptimized
from fxfuse.options import suggestion

FORMS = "file.py:name, package.module:name, file.pt2, hf:ORG/NAME or a saved model's folder"


@dataclass
class Example:
    """A model and the arguments to call it with."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_exported: bool = False
    input_gradients: bool = True  # whether a backward pass also finds those of the floating-point inputs


def split_reference(reference: str) -> tuple[str, str]:
    """The file or module, and the name in it if there is one."""
    where, colon, name = (part.strip() for part in reference.rpartition(":"))
    if not colon or name.lower().endswith((".pt2", ".py")):  # a path may hold a colon
        return reference.strip(), ""
    return where.removesuffix(":"), name.removesuffix("()")


def load_example(reference: str, has_inputs: bool) -> Example:
    where, name = split_reference(reference)
    is_exported = where.lower().endswith(".pt2")
    if is_exported and not name:
        return _load_exported(_existing_file(where))
    if is_exported or not (where and name) or where.lower().endswith(".ipynb"):
        raise ValueError(f"the model must be given as {FORMS}, not {reference!r}")
    if "(" in name:
        raise ValueError(f"{name!r} is a call: name a function that builds the model with no arguments")
    found = _attribute(_import(where), where, name)
    example = _built(found, has_inputs) if _is_factory(found) else _as_example(found)
    check_model(example.model)
    example.model = unoptimized(example.model)
    return example


def _existing_file(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    if not path.is_file():
        raise ValueError(f"there is no file {name!r}")
    return path.resolve()


def _load_exported(path: Path) -> Example:
    try:
        program = torch.export.load(path)
        module = program.module()
    except Exception as error:  # each damaged part fails in its own way
        raise ValueError(
            f"{path.name!r} was not written by torch.export.save, is damaged, "
            "or needs another version of torch"
        ) from error
    args, kwargs = program.example_inputs or ((), {})
    return Example(module, args, kwargs, is_exported=True)


def _import(where: str) -> ModuleType:
    """As under `python file.py` and `python -m`, the model can import what lies beside it."""
    sys.path.insert(0, str(Path.cwd()))
    if not where.lower().endswith(".py") and all(part.isidentifier() for part in where.split(".")):
        return importlib.import_module(where)
    path = _existing_file(where)
    if b"\0" in path.read_bytes():
        raise ValueError(f"{where!r} is not Python source in UTF-8")
    sys.path.insert(0, str(path.parent))
    packages = list(itertools.takewhile(_is_package, path.parents))
    # Dynamo finds a function's globals through sys.modules, where the file's own name may be taken.
    is_taken = packages or path.stem in sys.modules or "." in path.stem
    name = f"_model_{len(sys.modules)}" if is_taken else path.stem
    if packages:  # for its relative imports
        sys.path.insert(1, str(packages[-1].parent))
        name = ".".join([*(folder.name for folder in reversed(packages)), name])
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_loader(name, loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _is_package(folder: Path) -> bool:
    return folder.name.isidentifier() and (folder / "__init__.py").is_file()


def _attribute(owner: Any, where: str, dotted_name: str) -> Any:
    for name in dotted_name.split("."):
        if not hasattr(owner, name):
            known = [
                each
                for each, value in getattr(owner, "__dict__", {}).items()
                if callable(value) and each[0] != "_"
            ]
            raise ValueError(f"{where} has no {name!r}" + (f"; {suggestion(name, known)}" if known else ""))
        owner, where = getattr(owner, name), name
    return owner


def _is_factory(found: Any) -> bool:
    """A function that needs arguments is the model itself."""
    if isinstance(found, nn.Module) or not callable(found):
        return False
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        if isinstance(found, type):
            raise ValueError(
                f"{found.__name__} needs arguments ({error}): name a function that builds it"
            ) from None
        return False
    return True


def _built(factory: Callable[..., Any], has_inputs: bool) -> Example:
    """`f(*xs)` and `f(x=None)` may only look like factories, which shows when they build no model."""
    parameters = inspect.signature(factory).parameters.values()
    are_open = (x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) or x.default is None for x in parameters)
    if not (has_inputs and any(are_open)) or isinstance(factory, type):
        return _as_example(factory())
    with suppress(Exception):
        example = _as_example(factory())
        if callable(example.model):
            return example
    return Example(factory)


def refuse_factory(result: Any) -> None:
    """`result` is what the model returned. A factory that needs arguments passes for a model until then."""
    first = result[0] if isinstance(result, (tuple, list)) and result else result
    if isinstance(first, nn.Module) or inspect.isroutine(first):
        raise ValueError(
            "the function returns a model, so it is a factory, and a factory must need no arguments: "
            "name a function that calls it"
        )


def _as_example(built: Any) -> Example:
    match built:
        case (model, Mapping() as kwargs):
            return Example(model, (), dict(kwargs))
        case (model, tuple() | list() as args, Mapping() as kwargs):
            return Example(model, tuple(args), dict(kwargs))
        case (model, tuple() | list() as args):
            return Example(model, tuple(args))
        case (model, *args):
            return Example(model, tuple(args))
    return Example(built)

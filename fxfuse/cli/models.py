"""Finds the model that a command names."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fxfuse.optimize import check_model, unoptimized
from fxfuse.options import suggestion

FORMS = "file.py:name, package.module:name or file.pt2"


@dataclass
class Example:
    """A model and the arguments to call it with."""

    model: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)


def load_example(reference: str) -> Example:
    reference = reference.strip()
    if reference.lower().endswith(".pt2"):
        return _load_exported(_existing_file(reference))
    where, colon, name = (part.strip() for part in reference.rpartition(":"))
    if not (where and colon and name):
        raise ValueError(f"the model must be given as {FORMS}, not {reference!r}")
    found = _attribute(_import(where), where, name.removesuffix("()"))
    example = _as_example(found() if _is_factory(found) else found)
    check_model(example.model)
    example.model = unoptimized(example.model)
    return example


def _existing_file(name: str) -> Path:
    path = Path(name).expanduser()
    if not path.is_file():
        raise ValueError(f"there is no file {name!r}")
    return path.resolve()


def _load_exported(path: Path) -> Example:
    if not zipfile.is_zipfile(path):
        raise ValueError(f"{path.name!r} was not written by torch.export.save")
    program = torch.export.load(path)
    return Example(program.module(), *(program.example_inputs or ()))


def _import(where: str) -> ModuleType:
    """As under `python file.py` and `python -m`, the model can import what lies beside it."""
    sys.path.insert(0, str(Path.cwd()))
    if not where.lower().endswith(".py") and all(part.isidentifier() for part in where.split(".")):
        return importlib.import_module(where)
    path = _existing_file(where)
    sys.path.insert(0, str(path.parent))
    # Dynamo finds a function's globals through sys.modules, where the file's own name may be taken.
    name = f"_model_{len(sys.modules)}" if path.stem in sys.modules or "." in path.stem else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec: Any = importlib.util.spec_from_loader(name, loader)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def _attribute(owner: Any, where: str, dotted_name: str) -> Any:
    for name in dotted_name.split("."):
        if not hasattr(owner, name):
            known = [each for each, value in vars(owner).items() if callable(value) and each[0] != "_"]
            raise ValueError(f"{where} has no {name!r}; {suggestion(name, known[-12:] or ['nothing'])}")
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


def _as_example(built: Any) -> Example:
    match built:
        case (model, dict() as kwargs):
            return Example(model, (), kwargs)
        case (model, tuple() | list() as args, dict() as kwargs):
            return Example(model, tuple(args), kwargs)
        case (model, tuple() | list() as args):
            return Example(model, tuple(args))
        case (model, *args):
            return Example(model, tuple(args))
    return Example(built)

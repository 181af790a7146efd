"""Lets Dynamo read the globals of code that cannot be imported, as from `runpy`, `exec` or a file's path.

`torch.compile` reads those of its first frame directly. Under `optimize` that frame is fxfuse's own, and
for any other frame Dynamo imports the module by name.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

from torch._dynamo.source import AttrSource, GlobalSource
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.builder import VariableBuilder

_by_import = InliningInstructionTranslator.get_globals_source_and_value


class _Scope:
    """Stands in for the module."""

    def __init__(self, names: dict[str, Any]) -> None:
        self.__dict__ = names


def any_globals() -> AbstractContextManager[Any]:
    scopes: dict[int, _Scope] = {}

    def globals_of(frame: Any, name: str) -> tuple[Any, Any, Any]:
        names = frame.f_globals
        if "__name__" not in names or getattr(sys.modules.get(names["__name__"]), "__dict__", None) is names:
            return _by_import(frame, name)
        scope = scopes.setdefault(id(names), _Scope(names))
        source = GlobalSource(frame.output.install_global_by_id("___fxfuse_scope", scope))
        return scope, VariableBuilder(frame, source)(scope), AttrSource(source, name)

    return mock.patch.object(InliningInstructionTranslator, "get_globals_source_and_value", globals_of)

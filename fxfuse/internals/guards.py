"""Conditions that Dynamo does not check by itself before it reuses a compiled graph."""

from __future__ import annotations

from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch.fx import Node

from fxfuse.internals.fakes import storage_key


def guard_forward_ad() -> None:
    """That forward-mode AD is off, or on, as it is now."""
    if TracingContext.try_get():  # a backend can also be called by hand
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def _source(node: Node | None) -> Any:
    return getattr(node, "_dynamo_source", None)


def can_guard_apart(first: Node | None, second: Node | None) -> bool:
    """Whether both are inputs of Dynamo's graph, and apart in the example."""
    keys = {storage_key(node.meta["example_value"]) for node in (first, second) if node and _source(node)}
    return len(keys) == 2


def guard_apart(first: Node | None, second: Node | None) -> None:
    """That these two inputs are in different memory."""

    def not_aliased(builder: Any, _: Any) -> None:
        names = (builder.arg_ref(_source(node).name) for node in (first, second))
        code = [f"not torch._C._is_alias_of({', '.join(names)})"]
        builder.add_python_lambda_leaf_guard_to_root(code, code)

    install_guard(_source(first).make_guard(not_aliased))

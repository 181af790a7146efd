"""`explain`: what fxfuse would do to a model."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse.errors import MemoryBudgetError
from fxfuse.internals.compiler import compile_apart, unwrapped_by_dynamo
from fxfuse.ir.findings import Findings
from fxfuse.optimize import unoptimized
from fxfuse.options import parse_options
from fxfuse.passes.pipeline import run_passes


def explain(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Findings:
    clean, for_torch = parse_options(options)
    model, args, kwargs = copy.deepcopy((unoptimized(model), args, kwargs or {}))
    total = Findings()

    def backend(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        with unwrapped_by_dynamo(MemoryBudgetError):
            findings = run_passes(gm, example_inputs, clean)
        total.rewrites += findings.rewrites
        total.declined += findings.declined
        return gm.forward

    def call() -> Any:
        return model(*args, **kwargs)

    with torch.random.fork_rng():
        compile_apart(call, backend, dynamic=for_torch.dynamic, fullgraph=for_torch.fullgraph)()
    return total

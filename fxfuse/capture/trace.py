"""Takes a model through Dynamo and the passes, running as little of it as it can."""

from __future__ import annotations

import inspect
import itertools
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fxfuse.capture.breaks import add_once, describe_break, users_line
from fxfuse.capture.listing import list_graph
from fxfuse.capture.remedies import NEEDS_REAL_INPUTS
from fxfuse.capture.snapshot import Snapshot
from fxfuse.discard import without
from fxfuse.errors import MemoryBudgetError
from fxfuse.internals.compiler import compile_apart, unwrapped_by_dynamo
from fxfuse.internals.fakes import (
    FakeTensor,
    FakeTensorMode,
    fake_mode_of,
    faking,
    tree_leaves,
    tree_map_only,
)
from fxfuse.internals.observers import NEEDS_VALUES, Stack, observing
from fxfuse.ir.findings import Findings
from fxfuse.options import CompileOptions, Options
from fxfuse.passes.pipeline import run_passes
from fxfuse.records import FixedSize, GraphPair
from fxfuse.report import Report

LARGEST_REAL_TENSOR = 2**28


class _SeenEnough(BaseException):
    """Ends the call. It is no `Exception`, so that the model's own handlers let it pass."""


def trace(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    for_torch: CompileOptions,
    last_pass: str | None = None,
    check_result: Callable[[Any], None] = lambda _: None,
    lifted: bool = False,
) -> Report:
    """A model of one graph never runs. One with graph breaks must, to reach the code after them.

    Its small graphs run for real, which keeps fake tensors out of the model's caches. Its large ones run
    on fake tensors, unless their values turn out to be needed and the inputs have any. `check_result` is
    given what the model returns, if it runs.
    """
    has_values = not any(isinstance(x, FakeTensor) or _is_meta(x) for x in tree_leaves((args, kwargs)))
    tracer = _Tracer(options, for_torch, last_pass, lifted, LARGEST_REAL_TENSOR)
    result = None
    try:
        result = tracer.run(model, args, kwargs)
    except Exception as error:
        if has_values and tracer.has_faked and not isinstance(error, MemoryBudgetError):
            tracer = _Tracer(options, for_torch, last_pass, lifted, math.inf)
            result = tracer.run(model, args, kwargs)
        elif isinstance(error, NEEDS_VALUES):
            stack = traceback.extract_tb(error.__traceback__)
            tracer.report.stopped_at = describe_break(stack, NEEDS_REAL_INPUTS)
        else:
            raise
    check_result(result)
    return tracer.report


@dataclass(eq=False)
class _Tracer:
    options: Options
    for_torch: CompileOptions
    last_pass: str | None
    lifted: bool
    largest_real_tensor: float
    has_faked: bool = False
    parameters: Sequence[str] = ()
    report: Report = field(default_factory=Report)
    fake_mode: FakeTensorMode = field(default_factory=lambda: FakeTensorMode(allow_non_fake_inputs=True))

    def run(self, model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                snapshot.save_values()
            return without(self(*args, **kwargs), discard)

        def on_break(stack: Stack, message: str) -> None:
            snapshot.save_values()
            add_once(self.report.graph_breaks, describe_break(stack, message))

        def on_fixed_size(stack: Stack) -> None:
            add_once(self.report.fixed_sizes, FixedSize(*users_line(stack)))

        discard = self.for_torch.discard
        self.parameters = _positional_names(model)
        dynamic, fullgraph = self.for_torch.dynamic, self.for_torch.fullgraph
        compiled = compile_apart(call, self.backend, dynamic=dynamic, fullgraph=fullgraph)
        with Snapshot(model, args, kwargs) as snapshot, observing(on_break, on_fixed_size):
            if any(map(nn.parameter.is_lazy, snapshot.tensors)):
                raise ValueError(
                    "the model has lazy parameters, which tracing would create: call it once first"
                )
            args, kwargs = self.with_fakes_for_meta(snapshot, (args, kwargs))
            try:
                return compiled(model, *args, **kwargs)
            except _SeenEnough:
                return None

    def with_fakes_for_meta(self, snapshot: Snapshot, inputs: Any) -> Any:
        """A meta tensor cannot meet a real one, but a fake on its device can. The modules get theirs too."""
        device = next((x.device for x in snapshot.tensors if not x.is_meta), torch.device("cpu"))
        fakes = {}
        for x in filter(_is_meta, snapshot.tensors):
            with self.fake_mode:
                fake = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
                is_parameter = isinstance(x, nn.Parameter)
                fakes[id(x)] = (nn.Parameter(fake) if is_parameter else fake).requires_grad_(x.requires_grad)
        for module in snapshot.modules if fakes else ():
            own = module.named_parameters("", False, False), module.named_buffers("", False, False)
            for name, value in list(itertools.chain(*own, vars(module).items())):
                if id(value) in fakes:
                    setattr(module, name, fakes[id(value)])
        return tree_map_only(Tensor, lambda x: fakes.get(id(x), x), inputs) if fakes else inputs

    def backend(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        after = self.rewrite_and_record(gm, example_inputs).after
        largest = max((step.bytes for step in after.steps if step.role != "input"), default=0)

        def run_graph(*inputs: Any) -> Any:
            if inputs and not self.report.graph_breaks:  # a graph that reads nothing may build a model
                raise _SeenEnough
            mode = fake_mode_of(inputs)
            if mode is None and largest <= self.largest_real_tensor:
                return gm(*inputs)
            self.has_faked = True
            mode = mode or self.fake_mode
            fakes = [mode.from_tensor(x) if type(x) in (Tensor, nn.Parameter) else x for x in inputs]
            with faking(mode):
                return gm(*fakes)

        return run_graph

    def rewrite_and_record(self, gm: GraphModule, example_inputs: Sequence[Any]) -> GraphPair:
        listing = partial(list_graph, gm, () if self.report.graph_breaks else self.parameters, self.lifted)
        before = listing()

        def record(findings: Findings) -> None:
            self.report.rewrites += findings.rewrites
            self.report.declined += findings.declined
            self.report.graphs.append(GraphPair(before, listing()))

        def after_pass(name: str, so_far: Findings) -> None:
            if name == self.last_pass:
                record(so_far)

        with unwrapped_by_dynamo(MemoryBudgetError):
            findings = run_passes(gm, example_inputs, self.options, after_pass)
        if not self.last_pass:
            record(findings)
        return self.report.graphs[-1]


def _positional_names(model: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # a function written in C
        return []
    return [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta

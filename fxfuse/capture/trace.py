"""Takes a model through Dynamo and the passes, running as little of it as it can."""

from __future__ import annotations

import copy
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
from fxfuse.capture.estimates import Estimates
from fxfuse.capture.listing import list_graph
from fxfuse.capture.remedies import NEEDS_REAL_INPUTS
from fxfuse.capture.snapshot import Snapshot
from fxfuse.discard import without
from fxfuse.errors import MemoryBudgetError
from fxfuse.internals.compiler import compile_apart, inductor_mode_config, unwrapped_by_dynamo
from fxfuse.internals.fakes import (
    FakeTensor,
    FakeTensorMode,
    fake_mode_of,
    faking,
    tree_leaves,
    tree_map_only,
)
from fxfuse.internals.lowering import copy_for_backend
from fxfuse.internals.observers import NEEDS_VALUES, Stack, observing
from fxfuse.ir.findings import Findings
from fxfuse.options import CompileOptions, Options
from fxfuse.passes.pipeline import run_passes
from fxfuse.records import FixedSize, GraphPair
from fxfuse.report import Report
from fxfuse.step.compile import Compiler
from fxfuse.step.prepare import prepare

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
    tracer.report.memory_before, tracer.report.memory_after = tracer.estimates.memories()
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
    fakes: dict[int, Tensor] = field(default_factory=dict)  # by the id of a meta tensor
    estimates: Estimates = field(init=False)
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
            self.estimates = Estimates([*snapshot.tensors, *self.fakes.values()], not self.last_pass)
            try:
                return compiled(model, *args, **kwargs)
            except _SeenEnough:
                return None

    def with_fakes_for_meta(self, snapshot: Snapshot, inputs: Any) -> Any:
        """A meta tensor cannot meet a real one, but a fake on its device can. The modules get theirs too."""
        device = next((x.device for x in snapshot.tensors if not x.is_meta), torch.device("cpu"))
        fakes = self.fakes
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
        config = inductor_mode_config(self.for_torch.mode) | dict(self.for_torch.options)
        compiler = Compiler(example_inputs, self.options, config)
        as_written = copy_for_backend(gm)
        with unwrapped_by_dynamo(MemoryBudgetError):
            prepared = prepare(gm, compiler, lambda: self.estimates.after)
            pair, findings = self.rewritten(gm, example_inputs, prepared.compiler.options)
        fixed_sizes = len(self.report.fixed_sizes)
        footprints = self.estimates.footprints(as_written, gm, prepared, findings)
        del self.report.fixed_sizes[fixed_sizes:]  # torch's tracing fixed those, and not the model
        # Only now, since that tracing can make Dynamo start the graph again.
        self.report.rewrites += findings.rewrites
        self.report.declined += findings.declined
        self.report.graphs.append(pair)
        largest = max((step.bytes for step in pair.after.steps if step.role != "input"), default=0)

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

        limit = self.options.memory_limit if prepared.is_one_of_many else None
        return self.estimates.following(run_graph, footprints, limit) if footprints else run_graph

    def rewritten(
        self, gm: GraphModule, inputs: Sequence[Any], options: Options
    ) -> tuple[GraphPair, Findings]:
        """As `last_pass` leaves them, if there is one."""
        listing = partial(list_graph, gm, () if self.report.graph_breaks else self.parameters, self.lifted)
        before, shown = listing(), []

        def after_pass(name: str, so_far: Findings) -> None:
            if name == self.last_pass:
                shown.append((GraphPair(before, listing()), copy.deepcopy(so_far)))

        findings = run_passes(gm, inputs, options, after_pass)
        return shown[0] if shown else (GraphPair(before, listing()), findings)


def _positional_names(model: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # a function written in C
        return []
    return [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


def _is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta

"""Runs a function through the passes and compares it with eager."""

import contextlib
import copy
import dataclasses
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from fxfuse.internals.compiler import compile_apart, compile_with_inductor
from fxfuse.internals.fakes import storage_key
from fxfuse.ir.findings import Findings
from fxfuse.ir.program import Schedule
from fxfuse.kernels.stream.returned import compiled_but_for_returned
from fxfuse.options import parse_options
from fxfuse.passes.pipeline import run_passes
from fxfuse.passes.rules.attention.general import rule as attention_rule
from fxfuse.passes.rules.stream import splice
from fxfuse.passes.rules.stream.loops import loop
from tests.accuracy import rms_error

TOLERANCE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float16: 1e-2, torch.bfloat16: 3e-2}


def _uncompiled(*args, **kwargs):
    return dataclasses.replace(Schedule(*args, **kwargs), compiles=False)


class Rewritten:
    """A compiled function that keeps its rewritten graphs and what the passes found.

    It runs them as they are, unless `compiles` hands them to Inductor.
    """

    def __init__(self, function, dynamic=None, compiles=False, streams=False, attention=False, **options):
        self.graphs, self.findings, self._compiles = [], Findings(), compiles
        self._options, _ = parse_options({"force": True, **options})
        # When forced, these two would take whatever the rule under test leaves.
        general = {kind for kind, is_on in (("stream", streams), ("attention", attention)) if not is_on}
        self._options = dataclasses.replace(self._options, disable=self._options.disable | general)

        def call(*args, **kwargs):
            return function(*args, **kwargs)

        self._compiled = compile_apart(call, self._backend, dynamic=dynamic, fullgraph=False)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    def _backend(self, gm, example_inputs):
        # Planned for Inductor, a stream would compile its body even here.
        with contextlib.ExitStack() as patches:
            for module in () if self._compiles else (splice, loop, attention_rule):
                patches.enter_context(mock.patch.object(module, "Schedule", _uncompiled))
            found = run_passes(gm, example_inputs, self._options)
        self.findings.rewrites += found.rewrites
        self.findings.declined += found.declined
        self.graphs.append(gm)
        if not self._compiles:
            return gm.forward
        return compiled_but_for_returned(gm, lambda x: compile_with_inductor(x, example_inputs, {}, "test"))

    @property
    def kinds(self):
        return [rewrite.kind for rewrite in self.findings.rewrites]

    def reasons(self, kind):
        return " | ".join(declined.reason for declined in self.findings.declined if declined.kind == kind)

    def largest_tensor(self, but_inputs=False):
        """In elements, among those that the last graph makes. Its sizes must be static."""
        graphs = [x.graph for x in self.graphs[-1].modules() if isinstance(x, torch.fx.GraphModule)]
        nodes = [node for graph in graphs for node in graph.nodes if node.op != "placeholder"]
        fakes = tensors_in([node.meta.get("example_value") for node in nodes])
        given = [
            x.meta.get("example_value")
            for x in graphs[0].nodes
            if x.op == "placeholder" or _copies_an_input(x)
        ]
        skipped = {storage_key(x) for x in tensors_in(given)} if but_inputs else ()
        return max(
            x.untyped_storage().nbytes() // x.element_size() for x in fakes if storage_key(x) not in skipped
        )


def _copies_an_input(node):
    return any(x in str(node.target) for x in ("snapshot", "clone")) and node.args[0].op == "placeholder"


def assert_reason(rewritten, kind, reason):
    """With None, the report must not call the code a near miss of that kind."""
    given = rewritten.reasons(kind)
    assert not given if reason is None else reason and reason in given, f"the reasons are {given!r}"


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def assert_close(got, want, least_scale=0.0):
    if want is None or not (want.is_floating_point() or want.is_complex()):
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        return
    rtol = TOLERANCE.get(want.dtype, 1e-4)
    atol = rtol * max(_magnitude(want), least_scale)
    torch.testing.assert_close(got, want, rtol=rtol, atol=atol, equal_nan=True)


def _magnitude(x):
    finite = x.detach()[x.isfinite()].abs()
    return finite.max().item() if finite.numel() else 0.0


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


class Run(NamedTuple):
    outputs: list
    inputs: list  # as the call left them
    gradients: tuple
    layout: list  # each output's strides, dtype, need of a gradient and aliases

    def by_name(self):
        named = {"result": self.outputs, "result in input": self.inputs, "gradient": self.gradients}
        return {f"{kind} {n}": x for kind, some in named.items() for n, x in enumerate(some) if x is not None}


def _called(function, inputs, trained, autocast):
    """On copies of the inputs. `trained` is true for all, or holds the places of those that train."""
    inputs = copy.deepcopy(inputs)  # unlike clone, this keeps offsets and aliasing
    chosen = inputs if trained is True else [inputs[place] for place in sorted(trained or ())]
    leaves = [x.requires_grad_() for x in tensors_in(chosen) if x.is_floating_point() or x.is_complex()]
    torch.manual_seed(1)
    with torch.autocast("cpu") if autocast else contextlib.nullcontext():
        return tensors_in(function(*inputs)), inputs, leaves


def run_once(function, inputs, trained, parameters=(), autocast=False, refilled=()):
    """The inputs at the places in `refilled` are overwritten between the forward and the backward."""
    outputs, inputs, leaves = _called(function, inputs, trained, autocast)
    tensors = tensors_in(inputs)
    layout = [(_strides(y), y.dtype, y.requires_grad, _aliases(y, outputs + tensors)) for y in outputs]
    as_left = [x.detach().clone() for x in tensors]
    for place in refilled:
        inputs[place].detach().fill_(1)
    roots = [y for y in outputs if y.requires_grad and trained]
    leaves += [p for p in parameters if p.requires_grad]
    found = torch.autograd.grad(roots, leaves, [*map(_seed_for, roots)], allow_unused=True) if roots else ()
    return Run(outputs, as_left, found, layout)


def _seed_for(output):
    """The same in every dtype."""
    real, imaginary = torch.randn(2, *output.shape).bfloat16().float()
    return (torch.complex(real, imaginary) if output.is_complex() else real).to(output)


def free_inputs(function, inputs, trained, autocast):
    """The places of the tensors that eager neither saves for the backward nor returns."""
    held = []
    with torch.autograd.graph.saved_tensors_hooks(held.append, lambda _: None):
        outputs, inputs, _ = _called(function, inputs, trained, autocast)
    return [n for n, x in enumerate(inputs) if torch.is_tensor(x) and not any(_aliases(x, held + outputs))]


def assert_like_eager(function, rewritten, *inputs, gradients=True):
    """Results, strides, aliasing, writes to inputs and gradients."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    want, got = (run_once(each, inputs, gradients, parameters) for each in (function, rewritten))
    assert got.layout == want.layout, f"laid out as {got.layout}, not {want.layout}"
    for mine, theirs in zip(got.outputs + got.inputs, want.outputs + want.inputs, strict=True):
        assert_close(mine, theirs)
    # A gradient that is zero in exact arithmetic holds only rounding noise.
    scale = 1e-2 * max((_magnitude(x) for x in want.gradients if x is not None), default=0)
    for mine, theirs in zip(got.gradients, want.gradients, strict=True):
        assert_close(mine, theirs, scale)


def _aliases(x, others):
    address = x.untyped_storage().data_ptr()
    return [bool(x.numel()) and address == y.untyped_storage().data_ptr() for y in others]


def rewritten_like_eager(function, *inputs, gradients=True, **options):
    """Rewrites with `force` unless told otherwise, checks it against eager, and gives the `Rewritten`."""
    torch.compiler.reset()
    rewritten = Rewritten(function, **options)
    assert_like_eager(function, rewritten, *inputs, gradients=gradients)
    return rewritten


def rewritten_as_accurately(function, *inputs, autocast=False, **options):
    """Holds the error of the result and of each gradient, against fp64, to twice eager's."""
    torch.compiler.reset()
    rewritten = Rewritten(function, **options)

    got, eager = (run_once(each, inputs, True, autocast=autocast) for each in (rewritten, function))
    assert got.layout == eager.layout
    for name, exact in run_once(function, [x.double() for x in inputs], True).by_name().items():
        mine, theirs = (rms_error(run.by_name()[name], exact) for run in (got, eager))
        assert mine <= 2 * theirs, f"{name} has an error of {mine:.2g}, and eager's {theirs:.2g}"
    return rewritten

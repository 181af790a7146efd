"""Runs a function through the passes and compares it with eager."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from fxfuse.internals.compiler import compile_apart
from fxfuse.ir.findings import Findings
from fxfuse.options import parse_options
from fxfuse.passes.pipeline import run_passes
from tests.accuracy import rms_error

TOLERANCE = {torch.float64: 1e-9, torch.complex128: 1e-9, torch.float16: 1e-2, torch.bfloat16: 3e-2}


class Rewritten:
    """A compiled function that keeps its rewritten graphs and what the passes found."""

    def __init__(self, function, dynamic=None, **options):
        self.graphs, self.findings = [], Findings()
        self._options, _ = parse_options({"force": True, **options})

        def call(*args, **kwargs):
            return function(*args, **kwargs)

        self._compiled = compile_apart(call, self._backend, dynamic=dynamic, fullgraph=False)

    def __call__(self, *args, **kwargs):
        return self._compiled(*args, **kwargs)

    def _backend(self, gm, example_inputs):
        found = run_passes(gm, example_inputs, self._options)
        self.findings.rewrites += found.rewrites
        self.findings.declined += found.declined
        self.graphs.append(gm)
        return gm.forward

    @property
    def kinds(self):
        return [rewrite.kind for rewrite in self.findings.rewrites]

    def reasons(self, kind):
        return " | ".join(declined.reason for declined in self.findings.declined if declined.kind == kind)

    def largest_tensor(self):
        """In elements, among those that the last graph makes. Its sizes must be static."""
        nodes = [node for node in self.graphs[-1].graph.nodes if node.op != "placeholder"]
        fakes = tensors_in([node.meta.get("example_value") for node in nodes])
        return max(fake.untyped_storage().nbytes() // fake.element_size() for fake in fakes)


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


def _run(function, inputs, parameters, gradients):
    inputs = copy.deepcopy(inputs)  # unlike clone, this keeps offsets and aliasing
    leaves = [x for x in tensors_in(inputs) if gradients and (x.is_floating_point() or x.is_complex())]
    leaves = [x.requires_grad_() for x in leaves] + [p for p in parameters if p.requires_grad]
    torch.manual_seed(1)
    outputs = tensors_in(function(*inputs))
    roots = [y for y in outputs if y.requires_grad and gradients]
    seeds = [torch.randn(y.shape, dtype=y.dtype).to(y.device) for y in roots]
    found = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else ()
    return outputs, tensors_in(inputs), found


def assert_like_eager(function, rewritten, *inputs, gradients=True):
    """Results, strides, aliasing, writes to inputs and gradients."""
    parameters = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
    want, want_inputs, want_gradients = _run(function, inputs, parameters, gradients)
    got, got_inputs, got_gradients = _run(rewritten, inputs, parameters, gradients)
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs)
        assert (_strides(mine), mine.requires_grad) == (_strides(theirs), theirs.requires_grad)
        assert _aliases(mine, got + got_inputs) == _aliases(theirs, want + want_inputs)
    for mine, theirs in zip(got_inputs, want_inputs, strict=True):
        assert_close(mine, theirs)
    # A gradient that is zero in exact arithmetic holds only rounding noise.
    scale = 1e-2 * max((_magnitude(x) for x in want_gradients if x is not None), default=0)
    for mine, theirs in zip(got_gradients, want_gradients, strict=True):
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

    def results(function, inputs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        with torch.autocast("cpu", enabled=autocast):
            result = function(*leaves)
        seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
        return result, *torch.autograd.grad(result, leaves, seed.to(result.dtype))

    exact = results(function, [x.double() for x in inputs])
    for got, eager, want in zip(results(rewritten, inputs), results(function, inputs), exact, strict=True):
        mine, theirs = rms_error(got, want), rms_error(eager, want)
        assert got.dtype == eager.dtype and mine <= 2 * theirs, f"error {mine:.2g}, eager's {theirs:.2g}"
    return rewritten

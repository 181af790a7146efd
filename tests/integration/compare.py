from contextlib import contextmanager
from unittest import mock

import torch

import fxfuse
from fxfuse import backend
from tests.passes.harness import assert_close


def optimized(model, **options):
    return fxfuse.optimize(model, **{"force": True, "lower": "eager", **options})


@contextmanager
def watching_compiles():
    """Gives a list that gains the kinds of rewrite in each graph that is compiled."""
    seen, run_passes = [], backend.run_passes

    def watched(*args):
        findings = run_passes(*args)
        seen.append({rewrite.kind for rewrite in findings.rewrites})
        return findings

    with mock.patch.object(backend, "run_passes", watched):
        yield seen


def loss_of(out):
    return (out.float() - 1).square().mean()


def step(model, x, call=None):
    """The result, and the gradients of the input and of the parameters."""
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = (call or model)(x)
    loss_of(out).backward()
    return [out.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def assert_all_close(got, want):
    for mine, theirs in zip(got, want, strict=True):
        assert_close(mine, theirs)


def assert_steps_alike(fast, model, x):
    assert_all_close(step(fast, x), step(model, x))


def distance(got, want):
    """Relative, over all tensors at once."""
    got, want = (torch.cat([x.flatten().double() for x in tensors]) for tensors in (got, want))
    return ((got - want).norm() / want.norm()).item()

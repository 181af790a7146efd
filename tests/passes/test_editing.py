"""What every rewrite must leave as it was, whichever rule proposed it."""

import pytest
import torch

import fxfuse
from fxfuse.passes import pipeline
from tests.passes.harness import Rewritten, assert_like_eager, rewritten_like_eager

N = 12


def band(q, k, v):
    columns = (torch.arange(N)[:, None] + torch.arange(-1, 2)) % N
    return (q @ k.T).tanh().gather(1, columns)


def window(q, k, v):
    too_far = (torch.arange(N)[:, None] - torch.arange(N)).abs() > 2
    return (q @ k.T).masked_fill(too_far, -torch.inf).softmax(-1) @ v


def chain(q, k, v):
    return (q @ k.T) @ v


def inputs():
    return [torch.randn(N, 4, dtype=torch.float64) for _ in range(3)]


@pytest.mark.parametrize("function", [band, window, chain])
def test_the_graph_may_write_a_result_before_the_backward(function):
    assert rewritten_like_eager(lambda *x: function(*x).mul_(2), *inputs()).kinds


@pytest.mark.parametrize("function", [band, window, chain])
def test_the_caller_may_write_a_result_before_the_backward(function):
    rewritten = Rewritten(function)
    assert_like_eager(lambda *x: function(*x).mul_(2), lambda *x: rewritten(*x).mul_(2), *inputs())
    assert rewritten.kinds


@pytest.mark.slow
def test_the_caller_may_write_a_result_of_inductor_before_the_backward():
    def function(q, k, v):
        return window(q, k, v), window(k, v, q).clone(), band(q, k, v)

    def written(call):
        return lambda *x: [result.mul_(2) for result in call(*x)]

    assert_like_eager(written(function), written(fxfuse.optimize(function, force=True)), *inputs())


@pytest.mark.slow
def test_inductor_saves_an_input_as_it_was_before_the_graph_wrote_it():
    def function(q, k, v, keep):
        visible = ((torch.arange(N)[:, None] - torch.arange(N)).abs() <= 2) & keep
        result = torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], visible)
        keep.logical_not_()
        return result.sin()

    arguments = *inputs(), torch.arange(N) % 3 > 0
    assert rewritten_like_eager(function, *arguments).kinds == ["window_attention"]
    assert_like_eager(function, fxfuse.optimize(function, force=True), *arguments)


def test_a_hooked_intermediate_stays():
    def function(q, k, v):
        scores = q @ k.T
        scores.register_hook(lambda grad: grad * 3)
        return scores @ v

    assert not rewritten_like_eager(function, *inputs()).kinds


def test_a_rule_that_raises_leaves_the_graph_and_warns_once(monkeypatch):
    rule, calls = pipeline.PASSES["contraction"].rule, []

    def fails_after_one_edit(site):
        if any(calls):
            raise KeyError("a fault")
        calls.append(rule(site))
        return calls[-1]

    monkeypatch.setitem(pipeline.PASSES, "contraction", pipeline.Pass("contraction", fails_after_one_edit))
    monkeypatch.setattr(pipeline, "_warned", set())
    monkeypatch.delenv("FXFUSE_STRICT")
    with pytest.warns(UserWarning, match="contraction pass failed") as caught:
        for _ in range(2):
            calls.clear()
            rewritten = rewritten_like_eager(lambda q, k, v: (q.exp() @ k.T) @ v, *inputs())
    assert sum("pass failed" in str(warning.message) for warning in caught) == 1
    assert any(calls) and not rewritten.kinds and rewritten.largest_tensor() == N * N

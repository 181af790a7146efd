"""At a graph break, no tensor stays alive that eager would have freed."""

import weakref

import pytest
import torch

import fxfuse
from fxfuse.internals.resumes import CAN_FREE_ARGUMENTS


def watched_model():
    """Also gives, for each break, how many of the tensors that earlier breaks saw are still alive."""
    seen, alive = [], []

    @torch.compiler.disable
    def watch(x):
        alive.append(sum(reference() is not None for reference in seen))
        seen.append(weakref.ref(x))

    def model(x):
        x = x.sin()
        watch(x)
        with torch.no_grad():
            x = x.cos()
            watch(x)
        x = x * 2 if x.sum() > 0 else x
        watch(x)
        x = x + 1
        watch(x)
        return x.exp()

    return model, alive


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model: fxfuse.optimize(model, lower="eager"),
        lambda model: torch.compile(model, backend=fxfuse.Backend(lower="eager")),
    ],
    ids=["optimize", "backend"],
)
def test_tensors_of_earlier_breaks_are_freed(compiled):
    torch.compiler.reset()
    x, (eager, _), (model, alive) = torch.randn(5), watched_model(), watched_model()
    torch.compile(eager, backend="eager")(x)  # what it leaves in Dynamo's caches must not matter
    torch.testing.assert_close(compiled(model)(x), eager(x))
    assert len(alive) == 4 and max(alive) == (0 if CAN_FREE_ARGUMENTS else 1)


def test_a_list_and_an_error_pass_through_the_breaks():
    def model(x, fails):
        x = x + 1
        torch._dynamo.graph_break()
        x = x * 2
        torch._dynamo.graph_break()
        if fails:
            raise KeyError("late")
        return [torch.neg, [x]]

    optimized = fxfuse.optimize(model, lower="eager")
    assert optimized(torch.ones(()), False) == [torch.neg, [4]]
    with pytest.raises(KeyError, match="late"):
        optimized(torch.ones(()), True)

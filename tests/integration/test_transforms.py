"""Higher derivatives and function transforms give eager's answer."""

import pytest
import torch
from torch.autograd import forward_ad

from tests.integration.compare import assert_all_close, loss_of, optimized
from tests.integration.models import MODELS, tokens


@pytest.mark.usefixtures("must_fire")
def test_double_backward(model):
    x = tokens().requires_grad_()

    def penalty_gradients(module):
        (slope,) = torch.autograd.grad(loss_of(module(x)), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [x, *model.parameters()])

    assert_all_close(penalty_gradients(optimized(model)), penalty_gradients(model))


def dual_numbers(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, -x])),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x.cos(),))[1],
    "grad": lambda module, x: torch.func.grad(lambda x: loss_of(module(x)))(x),
    "dual numbers": dual_numbers,
}


def test_transforms_around_a_model_that_was_already_rewritten(model, kind, compiles):
    x, fast = tokens(), optimized(model)
    fast(x)
    assert kind in compiles[0]
    for name in ("vmap", "jvp", "dual numbers"):
        assert_all_close([TRANSFORMS[name](fast, x)], [TRANSFORMS[name](model, x)])


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_transform_inside_an_optimised_function_turns_the_rewrites_off(transform, compiles):
    model, x, apply = MODELS["band"](), tokens(), TRANSFORMS[transform]
    assert_all_close([optimized(apply)(model, x)], [apply(model, x)])
    assert compiles and not any(compiles)


def test_dual_numbers_keep_their_tangents_where_inductor_would_lower():
    x = tokens()
    assert_all_close([dual_numbers(optimized(torch.sin, lower="inductor"), x)], [x.cos() ** 2])

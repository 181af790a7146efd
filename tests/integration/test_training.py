"""The rewrites together with the rest of a training loop."""

import copy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.integration.compare import (
    assert_all_close,
    assert_steps_alike,
    distance,
    loss_of,
    optimized,
    step,
)
from tests.integration.models import tokens

pytestmark = pytest.mark.usefixtures("must_fire")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler(model, dtype):
    x = tokens(24)

    def scaled_step(module):
        scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
        optimizer = torch.optim.SGD(module.parameters())
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            out = module(x)
        scaler.scale(loss_of(out)).backward()
        scaler.unscale_(optimizer)
        return out.detach(), *(parameter.grad for parameter in module.parameters())

    got, eager = scaled_step(optimized(model)), scaled_step(model)
    out, _, *gradients = step(copy.deepcopy(model).double(), x.double())
    assert [mine.dtype for mine in got] == [theirs.dtype for theirs in eager]
    assert distance(got[:1], [out]) <= 2 * distance(eager[:1], [out])
    assert distance(got[1:], gradients) <= 2 * distance(eager[1:], gradients)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_inside_the_model(model, reentrant):
    x, fast = tokens(), optimized(lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_all_close(step(model, x, fast), step(model, x))


def test_a_checkpoint_around_the_model(model):
    x, fast = tokens(), optimized(model)
    for reentrant in (False, True):
        assert_all_close(step(model, x, partial(checkpoint, fast, use_reentrant=reentrant)), step(model, x))


def test_accumulation_with_tied_and_frozen_parameters(model):
    model.last.weight = model.first.weight
    model.keys.requires_grad_(False)
    batches = [tokens() for _ in range(3)]

    def accumulated(module):
        module.zero_grad()
        for loss in [loss_of(module(x)) for x in batches]:  # all forward passes come first
            loss.backward()
        return [parameter.grad for parameter in module.parameters()]

    fast = optimized(model)
    assert_all_close(accumulated(fast), accumulated(model))
    for parameter in model.parameters():
        parameter.requires_grad_(not parameter.requires_grad)
    assert_all_close(accumulated(fast), accumulated(model))


def test_hooks_fire_and_take_effect(model):
    seen = []
    model.register_forward_pre_hook(lambda _, args: args[0] * 2)
    model.first.register_forward_hook(lambda _, args, out: seen.append(out))
    model.keys.register_forward_hook(lambda _, args, out: out + 1)
    model.last.register_forward_pre_hook(
        lambda _, args: args[0].register_hook(lambda grad: grad * 3) and None
    )
    model.keys.weight.register_hook(lambda grad: -grad)
    assert_steps_alike(optimized(model), model, tokens())
    assert len(seen) == 2
    assert_all_close(seen[:1], seen[1:])


def test_inference_mode_then_deterministic_training(model, poisoned_memory):
    x, fast = tokens(), optimized(model)
    with torch.inference_mode():
        assert_all_close([fast(x.clone())], [model(x)])
    first, second = step(fast, x), step(fast, x)
    assert all(map(torch.equal, first, second))
    assert_all_close(first, step(model, x))


def test_200_steps_follow_the_loss_curve_of_eager(model):
    batches = [tokens(8, 2) for _ in range(4)]

    def curve(module):
        optimizer, losses = torch.optim.SGD(module.parameters(), lr=0.02, momentum=0.9), []
        for x in batches * 50:
            optimizer.zero_grad()
            loss = loss_of(module(x))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    got, want = curve(optimized(copy.deepcopy(model))), curve(model)
    assert want[-1] < want[0] / 10
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-6)

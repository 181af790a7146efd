"""Keeps a graph whole around another library's op whose backward reads its data, as a loop over experts does.

Such a backward cannot be traced. Dynamo would then drop the graph, with its rewrites, and compile each module
apart. So it runs inside an op instead, at the price of running the forward of that one op again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from fxfuse.internals.autograd import autograd_within_an_op, backward_reads_data
from fxfuse.internals.fakes import tensors_in, tree_map_only
from fxfuse.kernels.registry import custom_op

_calls: list[Callable[..., Tensor]] = []  # an op takes a function only by its number


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.get_device_module(device).default_generators[device.index]


@custom_op("foreign_forward")
def _forward(inputs: list[Tensor], call: int) -> tuple[Tensor, Tensor]:
    """Also gives the random state, in case the op draws numbers without saying so."""
    state = _generator(inputs[0].device).get_state()
    return _calls[call](*inputs), state


@_forward.register_fake
def _(inputs: list[Tensor], call: int) -> tuple[Tensor, Tensor]:
    size = _generator(inputs[0].device).get_state().numel()
    return _calls[call](*inputs), torch.empty(size, dtype=torch.uint8, device="cpu")


@custom_op("foreign_backward")
def _backward(
    grad: Tensor, inputs: list[Tensor], state: Tensor, trained: list[int], call: int
) -> list[Tensor]:
    generator = _generator(inputs[0].device)
    later = generator.get_state()
    with autograd_within_an_op():
        given = [x.detach().requires_grad_(n in trained) for n, x in enumerate(inputs)]
        generator.set_state(state)
        result = _calls[call](*given)
        generator.set_state(later)
        found = torch.autograd.grad(result, [given[n] for n in trained], grad, materialize_grads=True)
    return [torch.empty_like(inputs[n]).copy_(x) for n, x in zip(trained, found)]


_backward.register_fake(
    lambda grad, inputs, state, trained, call: [torch.empty_like(inputs[n]) for n in trained]
)


class _Hidden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: int, *inputs: Tensor) -> Tensor:
        result, state = _forward(list(inputs), call)
        ctx.call = call
        ctx.save_for_backward(state, *inputs)
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (state, *inputs), needs = ctx.saved_tensors, ctx.needs_input_grad[1:]
        found = iter(_backward(grads[0], inputs, state, [n for n, x in enumerate(needs) if x], ctx.call))
        return None, *(next(found) if x else None for x in needs)


def _with_hidden_backward(target: Any, *args: Any, **kwargs: Any) -> Tensor:
    inputs = tensors_in((args, kwargs))
    slots, device = tree_map_only(Tensor, lambda _: ..., (args, kwargs)), inputs[0].device.type
    autocast = functools.partial(
        torch.autocast, device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    )

    def call(*tensors: Tensor) -> Tensor:
        remaining = iter(tensors)
        own_args, own_kwargs = tree_map_only(type(...), lambda _: next(remaining), slots)
        with autocast():
            return target(*own_args, **own_kwargs)

    _calls.append(call)
    return _Hidden.apply(len(_calls) - 1, *inputs)


def _hiding(target: Any) -> Callable[..., Tensor]:
    def hidden(*args: Any, **kwargs: Any) -> Tensor:
        return _with_hidden_backward(target, *args, **kwargs)

    return hidden


def hide_untraceable_backwards(gm: GraphModule, fake_of: Callable[[Node], Any]) -> None:
    for module in (x for x in gm.modules() if isinstance(x, GraphModule)):
        for node in module.graph.nodes:
            given = map_arg((node.args, node.kwargs), fake_of)
            takes_tensors = all(isinstance(fake_of(x), Tensor) for x in node.all_input_nodes)
            if takes_tensors and backward_reads_data(node.target, *given, fake_of(node)):
                node.target = _hiding(node.target)
                module.recompile()

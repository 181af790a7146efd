"""A large result that the caller gets but seldom differentiates, as a language model's logits.

A compiled graph is handed zeros for every output that the backward does not reach, and they would be as large
as the logits. So the stream gives such a result no gradient, and it gets one here, after the compiled graph.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fxfuse.ir.program import Program
from fxfuse.kernels.stream.op import gradients_of


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, how: tuple[list[int], str, int], *inputs: Tensor) -> Tensor:
        ctx.how = how
        ctx.save_for_backward(*inputs)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (sizes, text, result), inputs = ctx.how, list(ctx.saved_tensors)
        wanted = [
            n for n in sorted(Program.from_text(text).inputs_behind(result)) if ctx.needs_input_grad[2 + n]
        ]
        found = gradients_of(text, inputs, sizes, {result: list(grads)}, wanted)
        return None, None, *map(found.get, range(len(inputs)))


def with_gradient(value: Tensor, inputs: list[Tensor], sizes: list[int], program: str, result: int) -> Tensor:
    """`value` is that result of the stream."""
    if torch.overrides.has_torch_function((value,)):  # so that a tracer records it as one call
        return torch.overrides.handle_torch_function(
            with_gradient, (value,), value, inputs, sizes, program, result
        )
    return _Attached.apply(value, (sizes, program, result), *inputs)


def compiled_but_for_returned(
    gm: GraphModule, compile_graph: Callable[[GraphModule], Callable[..., Any]]
) -> Callable[..., Any]:
    """Compiles all but the calls of `with_gradient`, and the views that are taken of what they give."""
    late: dict[Node, None] = {}
    for node in gm.graph.nodes:
        if node.target is with_gradient or not late.keys().isdisjoint(node.all_input_nodes):
            late[node] = None
    if not late:
        return compile_graph(gm)
    placeholders, end, rest = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node(), Graph()
    given = [x for node in late for x in node.all_input_nodes if x not in late and x.op != "placeholder"]
    given = list(dict.fromkeys(given))
    copies = {node: rest.placeholder(node.name) for node in (*placeholders, *given)}
    for node in late:
        copies[node] = rest.node_copy(node, copies.__getitem__)
    end.args = (tuple(given),)
    for node in reversed(late):
        if node is not end:
            gm.graph.erase_node(node)
    gm.recompile()
    first, then = compile_graph(gm), GraphModule(torch.nn.Module(), rest).forward
    then = torch.enable_grad()(then)  # as where the stream ran, whatever mode the graph ends in
    return lambda *inputs: then(*inputs, *first(*inputs))

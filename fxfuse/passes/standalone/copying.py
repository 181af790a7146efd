"""A copy of a graph to edit, in which the rules can see inside torch's simplest layers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule, Node, Tracer, map_arg

from fxfuse.internals.modules import has_hooks, share_members

# Each is one call that does not depend on train() or eval().
_LAYERS = (
    nn.Linear, nn.Bilinear, nn.Embedding, nn.Flatten, nn.Unflatten, nn.Identity, nn.Softmax,
    nn.ConstantPad1d, nn.ConstantPad2d, nn.ConstantPad3d, nn.ZeroPad1d, nn.ZeroPad2d, nn.ZeroPad3d,
    nn.ReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid, nn.LogSoftmax, nn.LayerNorm, nn.CrossEntropyLoss,
)  # fmt: skip


def copy_of(gm: GraphModule) -> GraphModule:
    """It has its own graph and bodies, and shares all other state."""
    copied = GraphModule(gm, copy.deepcopy(gm.graph), type(gm).__name__)
    share_members(gm, copied)
    vars(copied).update({name: value for name, value in vars(gm).items() if name not in vars(copied)})
    copied.meta = dict(gm.meta)
    for name, body in bodies_of(gm).items():
        setattr(copied, name, copy_of(body))
    return copied


def bodies_of(gm: GraphModule) -> dict[str, GraphModule]:
    """The graphs that it hands to checkpoints, `cond` and their kin."""
    fetched = {node.target for node in gm.graph.find_nodes(op="get_attr")}
    return {name: x for name, x in gm.named_children() if name in fetched and isinstance(x, GraphModule)}


@contextmanager
def layers_opened(gm: GraphModule) -> Iterator[None]:
    """A layer that no rewrite absorbs is called as a module again afterwards, so later hooks still fire."""
    before = set(gm.graph.nodes)
    layers = {node: gm.get_submodule(str(node.target)) for node in gm.graph.find_nodes(op="call_module")}
    opened = {
        _open(node, layer): (node.target, 1 + isinstance(layer, (nn.Bilinear, nn.CrossEntropyLoss)))
        for node, layer in layers.items()
        if type(layer) in _LAYERS and not has_hooks(layer)
    }
    fetched = set(gm.graph.find_nodes(op="get_attr")) - before
    yield
    for node in list(gm.graph.nodes):
        if node in opened:
            target, input_count = opened[node]
            _replace(node, "call_module", target, node.args[:input_count], {})
    for node in gm.graph.find_nodes(op="get_attr"):
        if node in fetched and not node.users:
            gm.graph.erase_node(node)


def _open(node: Node, layer: nn.Module) -> Node:
    inner = Tracer().trace(layer)
    inputs = inner.find_nodes(op="placeholder")
    outer: dict[Node, Any] = dict(zip(inputs, node.args))
    outer |= {each: node.kwargs[each.target] for each in inputs[len(node.args) :]}
    with node.graph.inserting_before(node):
        outer |= {
            x: node.graph.get_attr(f"{node.target}.{x.target}") for x in inner.find_nodes(op="get_attr")
        }
    (call,) = inner.output_node().all_input_nodes
    if call in inputs:
        return _replace(node, "call_function", torch.ops.aten.alias.default, (outer[call],), {})
    return _replace(node, call.op, call.target, *map_arg((call.args, call.kwargs), outer.__getitem__))


def _replace(old: Node, op: str, target: Any, args: Any, kwargs: Any) -> Node:
    with old.graph.inserting_before(old):
        new = old.graph.create_node(op, target, args, kwargs)
    old.replace_all_uses_with(new, propagate_meta=True)
    old.graph.erase_node(old)
    new.name = old.name
    return new

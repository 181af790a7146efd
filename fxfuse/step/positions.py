"""Keeps indices that follow from positions alone, as `unfold`'s do, out of what the backward saves."""

from __future__ import annotations

from torch.fx import GraphModule, Node

from fxfuse.internals.fakes import tensors_in
from fxfuse.internals.lowering import never_save
from fxfuse.internals.tracing import size_hint
from fxfuse.step.calls import Kind, bytes_of, kind_of, name_of, value_of
from fxfuse.units import MIB

_LEAST_BYTES = 32 * MIB  # of what is gathered


def recompute_positions(module: GraphModule) -> None:
    """Inductor reads a saved index from memory in both passes, and a CPU then has no vectorised loop."""
    for node in module.graph.nodes:
        if _is_large_gather(node):
            for index in node.all_input_nodes[1:]:
                for each in _made_from_no_tensor(index):
                    never_save(each)


def _made_from_no_tensor(index: Node) -> list[Node]:
    """The calls behind it, or none if they read an input or take more than a loop."""
    calls = [index]
    for call in calls:
        if kind_of(call, fuses=True) not in (Kind.POINTWISE, Kind.VIEW):
            return []
        calls += [x for x in call.all_input_nodes if tensors_in(value_of(x)) and x not in calls]
    return calls


def _is_large_gather(node: Node) -> bool:
    is_gather = name_of(node) in ("index", "_unsafe_index")
    return is_gather and value_of(node).is_cpu and (size_hint(bytes_of(node)) or 0) >= _LEAST_BYTES

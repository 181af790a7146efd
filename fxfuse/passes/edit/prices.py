"""Carries what a rule found that its op costs to the plan of the whole step."""

from __future__ import annotations

from collections.abc import Iterable

from torch.fx import Node

from fxfuse.planner.cost import Cost

# AOTAutograd copies this entry to all that it traces from a node, its gradients too.
_INHERITED, _PRICE = "custom", "fxfuse_price"


def set_price(nodes: Iterable[Node], cost: Cost) -> None:
    for node in nodes:
        node.meta[_INHERITED] = {**node.meta.get(_INHERITED, {}), _PRICE: (cost.seconds, cost.scratch_bytes)}


def price_of(node: Node) -> Cost | None:
    found = node.meta.get(_INHERITED, {}).get(_PRICE)
    return found and Cost(found[0], scratch_bytes=found[1])

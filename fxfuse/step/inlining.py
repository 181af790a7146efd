"""Which pointwise values Inductor computes within their readers, and which it stores."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch.fx import Node

from fxfuse.step.calls import Kind, is_write, keeps_places, name_of, shifts_places

# Inductor's thresholds: for a value with several readers, and for any value.
_MOST_SHARED_LOADS, _MOST_SHARED_OPS, _MOST_LOADS, _MOST_OPS = 4, 50, 10, 100
_SLOW_ON_A_CPU = {"exp", "log", "log1p", "log2", "log10", "sigmoid", "tanh"}
_OPS_OF_A_MASKED_LOAD = 8


class Cone(NamedTuple):
    """A value in terms of stored ones."""

    calls: frozenset[Node]
    sources: dict[Node, bool]  # whether each is read only at the place of the value's own element
    loads: frozenset[tuple[Node, ...]]  # each source, with the calls that shift its index

    @staticmethod
    def of_stored(node: Node) -> Cone:
        return Cone(frozenset(), {node: True}, frozenset({(node,)}))

    @staticmethod
    def of_call(node: Node, operands: dict[Node, Cone]) -> Cone:
        sources: dict[Node, bool] = {}
        for operand, cone in operands.items():
            is_aligned = keeps_places(node, operand)
            for source, was_aligned in cone.sources.items():
                sources[source] = sources.get(source, True) and was_aligned and is_aligned
        shift = (node,) * shifts_places(node)
        loads = frozenset((*load, *shift) for cone in operands.values() for load in cone.loads)
        return Cone(frozenset({node}).union(*(cone.calls for cone in operands.values())), sources, loads)


class Inlining:
    """A stretch is the nodes from one library call to the next."""

    def __init__(self, kinds: dict[Node, Kind], on_gpu: bool) -> None:
        self._kinds, self._on_gpu = kinds, on_gpu
        self.stretches = _counted(list(kinds), lambda x: kinds[x] is Kind.LIBRARY)
        self._writes = _counted(list(kinds), is_write)

    def readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            yield from self.readers(user) if self._kinds[user] is Kind.VIEW else (user,)

    def is_inlined(self, node: Node, cone: Cone) -> bool:
        readers = list(self.readers(node))
        if any(self._writes[x] != self._writes[node] or x.op == "output" for x in readers):
            return False
        calls = [x for x in cone.calls if self._kinds[x] is not Kind.VIEW]
        if any(self._kinds[x] is Kind.LIBRARY for x in readers):
            # Inductor drops a clone that changes no strides.
            is_copy = calls == [node] and name_of(node) == "clone"
            return is_copy and keeps_places(node, node.all_input_nodes[0])
        ops = sum(_OPS_OF_A_MASKED_LOAD if shifts_places(x) else 1 for x in calls) + len(cone.loads)
        if len(cone.loads) > _MOST_LOADS or ops > _MOST_OPS:
            return False
        is_slow = not self._on_gpu and any(name_of(x) in _SLOW_ON_A_CPU for x in calls)
        is_costly = is_slow or len(cone.loads) > _MOST_SHARED_LOADS or ops > _MOST_SHARED_OPS
        return len(node.users) < 2 or not is_costly or self._is_read_in_its_own_loop(node)

    def _is_read_in_its_own_loop(self, node: Node) -> bool:
        """What Inductor means to store then never reaches memory."""
        return all(
            keeps_places(user, node)
            and self.stretches[user] == self.stretches[node]
            and (self._is_read_in_its_own_loop(user) if kind is Kind.VIEW else kind is Kind.POINTWISE)
            for user, kind in ((user, self._kinds[user]) for user in node.users)
        )


def _counted(nodes: list[Node], counts: Callable[[Node], bool]) -> dict[Node, int]:
    """For each node, how many before it count."""
    return dict(zip(nodes, itertools.accumulate(map(counts, nodes), initial=0)))

"""Which tensors new code must copy before its backward may keep them.

The caller may refill a buffer between the forward and the backward, as long as eager has not saved it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node

from fxfuse.internals.autograd import saved_behind
from fxfuse.internals.fakes import storage_key, tensors_in
from fxfuse.ir.values import Value
from fxfuse.passes.lift.reader import values_behind
from fxfuse.passes.shape_prop import fake_of


class Saved:
    """It reads autograd's record on the fakes, so it must be made before the graph is edited."""

    def __init__(self, graph: Graph) -> None:
        self._seen: set[Any] = set()
        self._by_eager = self.newly_by(graph.nodes)

    def newly_by(self, nodes: Iterable[Node]) -> set[int]:
        """The storages that these nodes save, apart from nodes that were asked about before."""
        return saved_behind((x for node in nodes for x in tensors_in(fake_of(node))), self._seen)

    def may_be_refilled(self, value: Value, time: int, for_inductor: bool) -> bool:
        if storage_key(value.storage.values[0].fake) in self._by_eager:
            return False
        sources = [value]
        if for_inductor and is_recomputed(value):
            sources = [x for x, _ in values_behind(value, time, lambda x, _: is_recomputed(x))]
        return any(source.storage.exposed_at is not None for source in sources)


def is_recomputed(value: Value) -> bool:
    """Inductor saves what a mask or an index was made from, and makes it again in the backward."""
    return not (value.dtype.is_floating_point or value.dtype.is_complex)

"""Which tensors new code must copy before its backward may keep them.

The caller may refill a buffer between the forward and the backward, as long as eager has not saved it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.fx import Graph, Node
from torch.nn import Parameter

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
        """A parameter changes only after the backward, and may be too large to copy at each step."""
        whole = value.storage.values[0].fake
        if storage_key(whole) in self._by_eager or isinstance(whole, Parameter):
            return False
        # Inductor saves what a mask or an index was made from.
        sources = values_behind(value, time, lambda x, _: for_inductor and not x.is_inexact)
        return any(source.storage.exposed_at is not None for source, _ in sources)

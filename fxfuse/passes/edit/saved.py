"""Copies what new code would save for the backward, and eager does not.

The caller may refill such a buffer between the forward and the backward.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import Parameter

from fxfuse.internals.autograd import saved_behind
from fxfuse.internals.fakes import storage_key, tensors_in
from fxfuse.internals.symbols import Symbols, size_of
from fxfuse.ir.values import Value
from fxfuse.kernels.snapshot import snapshot
from fxfuse.passes.edit.tracer import Tracer
from fxfuse.passes.lift.reader import values_behind
from fxfuse.passes.shape_prop import fake_of


class Saved:
    """It reads autograd's record on the fakes, so it must be made before the graph is edited."""

    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self._graph, self._symbols = graph, symbols
        self._seen: set[Any] = set()
        self._by_eager = saved_behind(_fakes(graph.nodes), self._seen)
        self._copies: dict[tuple[Tracer, Value], Node] = {}

    def safe_to_save(self, tracer: Tracer, value: Value, time: int, for_inductor: bool) -> Tensor:
        """The value's tensor, which the tracer must know, or a copy of it."""
        key = tracer, value
        if key not in self._copies and self._may_be_refilled(value, time, for_inductor):
            self._copies[key] = tracer.node_of(snapshot(value.fake) if for_inductor else value.fake.clone())
        return fake_of(self._copies[key]) if key in self._copies else value.fake

    def drop_needless_copies(self, added: list[Node], for_inductor: bool) -> None:
        """Once the new code is whole, it shows which of them it saves."""
        saved = saved_behind(_fakes(added), self._seen)
        largest = max((self._count(x) for x in _fakes(added) if x.requires_grad), default=0)
        for (_, value), copy in self._copies.items():
            # Inductor may save a mask or a bias in place of a larger tensor, and make that again from it.
            is_small = not value.fake.requires_grad and self._count(value.fake) < largest
            may_be_saved = for_inductor and saved and (is_small or not value.is_inexact)
            if copy in added and not (may_be_saved or storage_key(fake_of(copy)) in saved):
                copy.replace_all_uses_with(copy.all_input_nodes[0])
                self._graph.erase_node(copy)
        self._copies.clear()

    def _may_be_refilled(self, value: Value, time: int, for_inductor: bool) -> bool:
        """A parameter changes only after the backward, and may be too large to copy at each step."""
        whole = value.storage.values[0].fake
        if storage_key(whole) in self._by_eager or isinstance(whole, Parameter):
            return False
        # Inductor saves what a mask or an index was made from.
        sources = values_behind(value, time, lambda x, _: for_inductor and not x.is_inexact)
        return any(source.storage.exposed_at is not None for source, _ in sources)

    def _count(self, fake: Tensor) -> int:
        return self._symbols.example(size_of(fake.numel())) or 0


def _fakes(nodes: Iterable[Node]) -> list[Tensor]:
    return [fake for node in nodes for fake in tensors_in(fake_of(node))]

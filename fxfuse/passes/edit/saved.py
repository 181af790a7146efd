"""Finds what new code saves for the backward, and eager does not.

That must be copied, since the caller may refill it between the forward and the backward.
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
from fxfuse.passes.lift.origins import values_behind
from fxfuse.passes.shape_prop import fake_of


class Saved:
    """It reads autograd's record on the fakes, so it must be made before the graph is edited."""

    def __init__(self, graph: Graph, symbols: Symbols) -> None:
        self._symbols, self._seen = symbols, set[Any]()
        self._by_eager = saved_behind(_fakes(graph.nodes), self._seen)

    def to_copy(self, read: Iterable[Value], time: int, added: list[Node], for_inductor: bool) -> list[Value]:
        """Among the values that the added nodes read."""
        saved = saved_behind(_fakes(added), self._seen)
        largest = max((self._count(x) for x in _fakes(added) if x.requires_grad), default=0)

        def may_be_saved(value: Value) -> bool:
            # Inductor may save a mask or a bias in place of a larger tensor, and make that again from it.
            is_small = not value.fake.requires_grad and self._count(value.fake) < largest
            return storage_key(value.fake) in saved or (for_inductor and (is_small or not value.is_inexact))

        return [x for x in read if saved and may_be_saved(x) and self._may_be_refilled(x, time, for_inductor)]

    def _may_be_refilled(self, value: Value, time: int, for_inductor: bool) -> bool:
        """A parameter changes only after the backward, and may be too large to copy at each step."""
        whole = value.storage.values[0].fake
        if storage_key(whole) in self._by_eager or isinstance(whole, Parameter):
            return False
        # Inductor saves what a mask or an index was made from.
        sources = values_behind([value], time, lambda x, _: for_inductor and not x.is_inexact)
        return any(source.storage.exposed_at is not None for source, _ in sources)

    def _count(self, fake: Tensor) -> int:
        return self._symbols.example(size_of(fake.numel())) or 0


def _fakes(nodes: Iterable[Node]) -> list[Tensor]:
    return [fake for node in nodes for fake in tensors_in(fake_of(node))]

"""Puts checks on its inputs at the top of a graph."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

from fxfuse.internals.assertions import assert_on_host
from fxfuse.internals.symbols import SYMBOLIC, expression_of, proxy_for
from fxfuse.ir.values import Mode


class _Place(NamedTuple):
    """An input, or an item in one that is a container."""

    node: Node
    keys: tuple[Any, ...] = ()

    def __str__(self) -> str:
        return str(self.node.target).lstrip("*") + "".join(f"[{key!r}]" for key in self.keys)


class Assertions:
    """Make it before anything equates two symbols, while each still shows which input it came from."""

    def __init__(self, graph: Graph, fakes: Iterable[Any]) -> None:
        self._graph, self._proxies = graph, dict[tuple[_Place, int | None], Any]()
        inputs = zip(graph.find_nodes(op="placeholder"), fakes, strict=True)
        self._fakes = dict(item for node, fake in inputs for item in _items(_Place(node), fake))
        self._origins: dict[sympy.Basic, tuple[_Place, int | None]] = {}
        for place, fake in self._fakes.items():
            for dim, size in enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)]:
                if isinstance(size, SYMBOLIC):
                    self._origins.setdefault(expression_of(size), (place, dim))

    def symbols_in(self, inputs: Collection[Node]) -> set[sympy.Symbol]:
        fakes = (fake for place, fake in self._fakes.items() if place.node in inputs)
        sizes = (size for fake in fakes for size in (fake.shape if isinstance(fake, Tensor) else [fake]))
        return {s for size in sizes if isinstance(size, SYMBOLIC) for s in expression_of(size).free_symbols}

    def add(
        self, inputs: Collection[Node], facts: Iterable[sympy.Basic], mode: Mode, strides: bool, dtypes: bool
    ) -> None:
        """Without `dtypes`, fp64 may take the place of fp32."""
        fakes = {place: fake for place, fake in self._fakes.items() if place.node in inputs}
        if not fakes:
            return
        tensors = {place: fake for place, fake in fakes.items() if isinstance(fake, Tensor)}
        with self._graph.inserting_before(self._graph.find_nodes(op="placeholder")[-1].next):
            for place, fake in tensors.items():
                self._require(self._proxy(place).dim() == fake.ndim, f"{place}.dim() == {fake.ndim}")
                self._require_dtype(place, fake.dtype, dtypes)
            for place, fake in fakes.items():
                self._require_sizes(place, fake)
            for fact in dict.fromkeys(facts):
                if fact.free_symbols and fact.free_symbols <= self._origins.keys():
                    self._require(self._computed(fact), self._spelled(fact))
            for place, fake in tensors.items() if strides else ():
                self._require_strides(place, fake)
            for device, place in {fake.device: place for place, fake in tensors.items()}.items():
                self._require_autocast(place, mode.autocast_dtype(device))

    def _require_dtype(self, place: _Place, dtype: torch.dtype, is_exact: bool) -> None:
        given = self._proxy(place).dtype
        if is_exact or dtype not in (torch.float32, torch.float64):
            self._require(given == dtype, f"{place}.dtype == {dtype}")
        else:
            self._require((given == torch.float32) | (given == torch.float64), f"{place} to be fp32 or fp64")

    def _require_sizes(self, place: _Place, fake: Any) -> None:
        for dim, size in enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)]:
            wanted = expression_of(size)
            if not isinstance(size, SYMBOLIC) or self._origins.get(wanted) != (place, dim):
                condition = self._proxy(place, dim) == self._computed(wanted)
                self._require(condition, f"{_name(place, dim)} == {self._spelled(wanted)}")

    def _require_strides(self, place: _Place, fake: Tensor) -> None:
        tensor = self._proxy(place)
        for dim, stride in enumerate(map(expression_of, fake.stride())):
            condition = (tensor.stride(dim) == self._computed(stride)) | (self._proxy(place, dim) == 1)
            self._require(condition, f"{place}.stride({dim}) == {self._spelled(stride)}")
        self._require(tensor.storage_offset() == 0, f"{place}.storage_offset() == 0")

    def _require_autocast(self, place: _Place, dtype: torch.dtype | None) -> None:
        """Asked of a tensor, since TorchScript and unpickling would lose a direct question."""
        empty = self._proxy(place).new_empty([0, 0], dtype=torch.float32)
        self._require(empty.mm(empty).dtype == (dtype or torch.float32), f"autocast to be {dtype or 'off'}")

    def _require(self, condition: Proxy, wanted: str) -> None:
        message = f"fxfuse rewrote this graph for other inputs: it needs {wanted}"
        self._graph.call_function(assert_on_host, (condition.node, message))

    def _proxy(self, place: _Place, dim: int | None = None) -> Any:
        if (place, dim) not in self._proxies:
            if dim is not None:
                proxy = self._proxy(place).size(dim)
            elif place.keys:
                proxy = self._proxy(_Place(place.node, place.keys[:-1]))[place.keys[-1]]
            else:
                proxy = Proxy(place.node, GraphAppendingTracer(self._graph))
            self._proxies[place, dim] = proxy
        return self._proxies[place, dim]

    def _computed(self, value: Any) -> Any:
        if not isinstance(value, sympy.Basic):
            return value
        return proxy_for(value, {s: self._proxy(*self._origins[s]) for s in value.free_symbols})

    def _spelled(self, value: Any) -> str:
        if not isinstance(value, sympy.Basic):
            return repr(value)
        if value.is_Relational:
            return f"{self._spelled(value.lhs)} {value.rel_op} {self._spelled(value.rhs)}"
        names = {s: sympy.Symbol(_name(*self._origins[s]), **s.assumptions0) for s in value.free_symbols}
        return str(value.xreplace(names))


def _name(place: _Place, dim: int | None) -> str:
    return str(place) if dim is None else f"{place}.size({dim})"


def _items(place: _Place, fake: Any) -> Iterator[tuple[_Place, Any]]:
    if not isinstance(fake, (tuple, list, Mapping)):
        yield place, fake
        return
    for key, item in fake.items() if isinstance(fake, Mapping) else enumerate(fake):
        yield from _items(_Place(place.node, (*place.keys, key)), item)

"""What the rewrites of a graph rely on, in terms of its inputs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from fxfuse.errors import ShapeError
from fxfuse.internals.fakes import tree_leaves
from fxfuse.passes.driver import Driver
from fxfuse.passes.flow.flow import Flow
from fxfuse.passes.flow.targets import name_of, reads_layout
from fxfuse.passes.shape_prop import EfficientShapeProp, fake_of
from fxfuse.passes.standalone.inputs import SymbolicInputs, Values, value_of

_VIEW_OR_COPY = {"reshape", "reshape_as", "flatten", "ravel", "contiguous"}


class Reliance:
    """Make it before the rules run, and ask it afterwards."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._graph = driver, driver.module.graph
        self._sources = _sources(self._graph)
        self._writers = {op.node for op in driver.flow.ops if op.written}
        self._shapes = {node.name: _shapes(node) for node in self._graph.nodes}
        self.on_strides = depends_on_strides(driver.flow)

    def inputs(self) -> set[Node]:
        """The tensors that reach a write or a node that came or went, and all plain values."""
        now = _sources(self._graph)
        sources, changed = self._sources | now, (self._sources.keys() ^ now.keys()) | self._writers
        placeholders = self._graph.find_nodes(op="placeholder")
        plain = {x for x in placeholders if not all(isinstance(y, Tensor) for y in tree_leaves(fake_of(x)))}
        return plain.union(*(sources[node] for node in changed))

    def names_a_dtype(self) -> bool:
        new = (x for x in self._graph.nodes if x not in self._sources and not _gives_only_sizes(x))
        return any(
            name_of(x) == "stream"
            or any(isinstance(leaf, torch.dtype) for leaf in tree_leaves((x.args, x.kwargs)))
            for x in new
        )

    def facts(
        self, symbols: set[sympy.Symbol], inputs: SymbolicInputs, original: GraphModule
    ) -> Iterator[sympy.Basic]:
        """torch records no guard where it takes a size to be 2 or more, so each is tried at 1."""
        guards = (*self._driver.symbols.guards(), *self._driver.assumed)
        yield from (fact for fact in guards if fact.free_symbols <= symbols)
        for size in (symbol for symbol in inputs.example if symbol in symbols and symbol.is_positive):
            if not self._has_its_shapes(original, inputs, {**inputs.example, size: 1}):
                yield sympy.Ge(size, 2, evaluate=False)

    def _has_its_shapes(self, original: GraphModule, inputs: SymbolicInputs, values: Values) -> bool:
        def evaluated(shapes: list[Any]) -> list[Any]:
            return [[value_of(size, values) for size in shape] for shape in shapes]

        try:
            EfficientShapeProp(original).propagate_flat(inputs.at(values))
        except ShapeError:
            return False
        return all(evaluated(self._shapes[x.name]) == evaluated(_shapes(x)) for x in original.graph.nodes)


def depends_on_strides(flow: Flow) -> bool:
    """They decide what `as_strided` reads, and whether a write reaches through a reshape."""
    reshaped = (value for op in flow.ops if op.name in _VIEW_OR_COPY for value in (*op.reads, *op.results))
    is_read = any(op.name == "as_strided" for op in flow.ops) or any(map(reads_layout, flow.times))
    return is_read or any(write.name for value in reshaped for write in value.storage.writes)


def _gives_only_sizes(node: Node) -> bool:
    """True of most stand-ins for a tensor that is gone."""
    name = node.args[1] if node.target is getattr else name_of(node)
    if name in ("empty", "empty_strided", "expand"):
        return all(map(_gives_only_sizes, node.users))
    return name in ("shape", "size", "sym_size", "dim", "ndim", "numel")


def _shapes(node: Node) -> list[Any]:
    return [x.shape for x in tree_leaves(fake_of(node)) if isinstance(x, Tensor)]


def _sources(graph: Graph) -> dict[Node, set[Node]]:
    """The inputs that each node is computed from."""
    sources: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        own = {node} if node.op == "placeholder" else set()
        sources[node] = own.union(*(sources[given] for given in node.all_input_nodes))
    return sources

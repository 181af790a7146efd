"""Turns ordinary PyTorch code, run on fakes, into nodes."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer
from torch.overrides import TorchFunctionMode

from fxfuse.internals.aten import is_operator
from fxfuse.internals.fakes import tensors_in
from fxfuse.internals.symbols import SYMBOLIC, expression_of, proxy_for
from fxfuse.passes.shape_prop import annotate_new, fake_of

_AS_OPERATOR: dict[str, Any] = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


class Tracer(TorchFunctionMode):
    """Adds a node, at the graph's insertion point, for each call that gives or writes a tensor."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # holding a tensor keeps its id its own
        self._scalars: dict[sympy.Basic, Node] = {}

    def bind(self, tensor: Tensor, node: Node) -> Tensor:
        self._nodes[id(tensor)] = tensor, node
        return tensor

    def node_of(self, tensor: Tensor) -> Node:
        return self._nodes[id(tensor)][1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        if tensors_in(result) or (result is None and (is_operator(func) or name == "__setitem__")):
            node_args, node_kwargs = map_aggregate((tuple(args), kwargs), self._argument)
            if name == "__get__":
                node = self.graph.call_function(getattr, (node_args[0], func.__self__.__name__))
            elif name not in _AS_OPERATOR and getattr(Tensor, name, None) is func:
                node = self.graph.call_method(name, node_args, node_kwargs)
            else:
                node = self.graph.call_function(_AS_OPERATOR.get(name, func), node_args, node_kwargs)
            self._give(node, result)
        return result

    def _give(self, node: Node, result: Any) -> None:
        annotate_new(node, result)
        if isinstance(result, Tensor):
            self.bind(result, node)
        elif result is not None:
            for place, part in enumerate(result):
                self._give(self.graph.call_function(operator.getitem, (node, place)), part)

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Tensor):
            return self.node_of(argument)
        return self.scalar(expression_of(argument)) if isinstance(argument, SYMBOLIC) else argument

    def scalar(self, expression: sympy.Basic) -> Any:
        """The node that computes a symbolic scalar from the graph's own sizes, or a literal."""
        if not expression.free_symbols:
            return int(expression) if expression.is_integer else float(expression)
        if expression not in self._scalars:
            appender = GraphAppendingTracer(self.graph)
            symbols = {s: Proxy(self._symbol(s), appender) for s in expression.free_symbols}
            self._scalars[expression] = _annotated(proxy_for(expression, symbols).node)
        return self._scalars[expression]

    def _symbol(self, symbol: sympy.Symbol) -> Node:
        if symbol not in self._scalars:
            node, dim, times = next(_multiples_of(symbol, self.graph))
            node = node if dim is None else self.graph.call_method("size", (node, dim))
            node = node if times == 1 else self.graph.call_function(operator.floordiv, (node, times))
            self._scalars[symbol] = _annotated(node)
        return self._scalars[symbol]


def _multiples_of(symbol: sympy.Symbol, graph: Graph) -> Iterator[tuple[Node, int | None, int]]:
    """The scalars and the dims that are a whole multiple of the symbol, earliest first."""
    for node in graph.nodes:
        fake = fake_of(node)
        sizes: Any = enumerate(fake.shape) if isinstance(fake, Tensor) else [(None, fake)]
        for dim, size in sizes:
            if isinstance(size, (torch.SymInt, torch.SymFloat)):
                times, rest = expression_of(size).as_coeff_Mul()
                if rest == symbol and times.is_Integer:
                    yield node, dim, int(times)


def _annotated(node: Node) -> Node:
    if fake_of(node) is None:
        first, *rest = map_arg(node.args, lambda given: fake_of(_annotated(given)))
        target = node.target
        annotate_new(node, getattr(first, target)(*rest) if isinstance(target, str) else target(first, *rest))
    return node


@contextmanager
def nodes_added_before(node: Node) -> Iterator[list[Node]]:
    """Sets the insertion point. The list fills as the block ends, and its nodes take the source line."""
    added: list[Node] = []
    cursor = node.prev
    with node.graph.inserting_before(node):
        yield added
    while (cursor := cursor.next) is not node:
        added.append(cursor)
        cursor.meta.update(
            {key: node.meta[key] for key in ("stack_trace", "nn_module_stack") if key in node.meta}
        )

"""Groups the calls of both passes into the kernels that Inductor makes, and finds what it stores."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import SymInt, Tensor
from torch.fx import Node, map_arg

from fxfuse.internals.lowering import Lowered, is_saved_unchecked, is_tangent, outputs_of
from fxfuse.internals.tracing import size_hint
from fxfuse.kernels.graph_matmul import has_faster_kernel
from fxfuse.planner.cost import Cost
from fxfuse.planner.machine import Machine
from fxfuse.step.calls import Kind, bytes_of, is_ours, is_repeatable, is_write, kind_of, name_of, value_of
from fxfuse.step.costs import fused_cost, library_cost
from fxfuse.step.inlining import Cone, Inlining

_IN_PLACE_WORDS = ("scatter", "index_put", "auto_functionalized")


@dataclass(eq=False)
class Stored:
    """A value that is in memory. An input was there before the call, so only a copy of it takes bytes."""

    node: Node
    bytes: int
    maker: Kernel | None = None
    may_be_saved: bool = True  # the caller may write an input or a result before the backward


@dataclass(eq=False)
class Kernel:
    root: Node
    kind: Kind
    inlined: list[Node]  # the views and pointwise calls that it computes for itself, in order
    reads: list[Stored]
    makes: list[Stored] = field(default_factory=list)
    overwrites: list[Stored] = field(default_factory=list)  # its result can take the place of any of these
    cost: Cost = Cost()
    is_repeatable: bool = False
    number: int = 0  # its place in the step


class Step:
    """The kernels of the forward and then of the backward. Each pass ends in one that reads its outputs.

    If it `is_planned`, Inductor will be held to these kernels, and a pointwise value is stored wherever that
    frees as much as it takes. Else they are an estimate of what Inductor does by itself.
    """

    def __init__(self, graphs: Lowered, machine: Machine, is_planned: bool) -> None:
        self.graphs, self.machine, self._is_planned = graphs, machine, is_planned
        self.kernels: list[Kernel] = []
        self.stored: dict[Node, Stored] = {}
        self.has_unknown_sizes = self.has_symbolic_sizes = False
        self.outputs = outputs_of(graphs.forward)
        nodes = [node for x in (graphs.forward, graphs.backward) if x is not None for node in x.graph.nodes]
        self._positions = {node: position for position, node in enumerate(nodes)}
        self._kinds = {node: kind_of(node, machine.fuses) for node in nodes}
        self._inlining = Inlining(self._kinds, machine.on_gpu)
        self.saved = _saved_tensors(graphs)
        self._cones: dict[Node, Cone] = {}
        self._received: dict[Node, list[Node]] = {}  # for a stored value, the backward's views of it
        for node in nodes:
            self._add(node)
        self.kernels.sort(key=self._turn)
        for number, kernel in enumerate(self.kernels):
            kernel.number = number
        self.backward_starts = next(x.number for x in self.kernels if x.root.op == "output") + 1
        self._protect_the_callers_tensors()

    @property
    def can_be_rewritten(self) -> bool:
        """A strided view would see the layout of its base, which Inductor may change once that is saved."""
        crossing = (node for saved in self.saved.values() for node in (saved, *self._cones[saved].calls))
        return not self.has_unknown_sizes and not any(
            is_saved_unchecked(node) or name_of(node) == "as_strided" for node in crossing
        )

    def sources_of(self, node: Node) -> list[Stored]:
        return [self.stored[source] for source in self._cones[node].sources]

    def is_copied_to_input(self, node: Node) -> bool:
        """Inductor then computes it in the input's place."""
        return self.machine.fuses and any(name_of(x) == "copy_" and x.args[1] is node for x in node.users)

    def _operands(self, node: Node) -> list[Node]:
        """Of the forward's end, not the saved tensors: the backward reads those itself."""
        if node.op != "output" or node.graph is not self.graphs.forward.graph:
            return node.all_input_nodes
        given, saved, count = list[Node](), set(self.saved.values()), self.graphs.results
        map_arg([*self.outputs[:count], *(x for x in self.outputs[count:] if x not in saved)], given.append)
        return given

    def _add(self, node: Node) -> None:
        kind = self._kinds[node]
        if node in self.saved:
            self._cones[node] = self._cones[self.saved[node]]
            self._received.setdefault(next(iter(self._cones[node].sources)), []).append(node)
        elif kind is Kind.INPUT:
            self._store(node, self._bytes(node) * (is_tangent(node) or self._is_copied(node)), None)
        elif kind is not Kind.PART:
            cone = self._cones[node] = Cone.of_call(node, {x: self._cones[x] for x in self._operands(node)})
            is_inlined = kind is Kind.POINTWISE and self._inlining.is_inlined(node, cone)
            if kind is not Kind.VIEW and (not is_inlined or self._frees_its_own_size(node)):
                self._add_kernel(node, cone)

    def _is_copied(self, given: Node) -> bool:
        is_read = self.graphs.copies_images and any(name_of(x) == "convolution" for x in given.users)
        image = value_of(given)
        return is_read and image.ndim == 4 and size_hint(image.stride(1)) != 1

    def _turn(self, kernel: Kernel) -> float:
        """Left to itself, Inductor stores a pointwise value just before the one call that reads it."""
        readers = list(self._inlining.readers(kernel.root))
        is_late = kernel.kind is Kind.POINTWISE and not self._is_planned and len(readers) == 1
        if is_late and self._kinds[readers[0]] is Kind.LIBRARY and readers[0].op != "output":
            return self._positions[readers[0]] - 0.5
        return self._positions[kernel.root]

    def _frees_its_own_size(self, node: Node) -> bool:
        now = self._inlining.stretches[node]
        if not self._is_planned or self._last_stretch(node) == now:
            return False
        sources = (x for x in self.sources_of(node) if x.maker and self._last_stretch(x.node) <= now)
        return sum(x.bytes for x in sources) >= max(self._bytes(node), 1)

    def _last_stretch(self, node: Node) -> float:
        views, stretches = self._received.get(node, ()), self._inlining.stretches
        readers = [reader for x in views or (node,) for reader in self._inlining.readers(x)]
        return max((float("inf") if x.op == "output" else stretches[x] for x in readers), default=0)

    def _store(self, node: Node, size_bytes: int, maker: Kernel | None) -> Stored:
        self.stored[node], self._cones[node] = Stored(node, size_bytes, maker), Cone.of_stored(node)
        return self.stored[node]

    def _add_kernel(self, root: Node, cone: Cone) -> None:
        inlined = sorted(cone.calls - {root}, key=self._positions.__getitem__)
        kernel = Kernel(root, self._kinds[root], inlined, self.sources_of(root))
        self.kernels.append(kernel)
        if root.op == "output":
            return
        results = [root]
        for result in results:
            results += [x for x in result.users if self._kinds[x] is Kind.PART]
        is_in_input = is_write(root) or any(map(self.is_copied_to_input, results))
        for node in results:
            is_new = isinstance(value_of(node), Tensor) and not is_in_input
            kernel.makes.append(self._store(node, self._bytes(node) * is_new, kernel))
        made = sum(x.bytes for x in kernel.makes)
        kernel.cost = self._cost(kernel, unread_bytes=0 if is_in_input else max(self._bytes(root) - made, 0))
        kernel.overwrites = [x for x in self._overwritable(kernel, cone) if x.maker and x.bytes == made]
        is_pure = kernel.kind is not Kind.SCALAR and all(map(is_repeatable, cone.calls))
        kernel.is_repeatable = is_pure and not is_in_input

    def _cost(self, kernel: Kernel, unread_bytes: int) -> Cost:
        read, written = sum(self._bytes(x.node) for x in kernel.reads), self._bytes(kernel.root)
        if kernel.kind is Kind.LIBRARY:
            is_faster = self._is_planned and not self.machine.on_gpu and has_faster_kernel(kernel.root)
            machine = self.machine.with_faster_matmul() if is_faster else self.machine
            cost = library_cost(kernel.root, machine, read, written, self.graphs.backward is not None)
            return replace(cost, scratch_bytes=cost.scratch_bytes + unread_bytes)
        loops = [x for x in (*kernel.inlined, kernel.root) if self._kinds[x] is not Kind.VIEW]
        return Cost() if kernel.kind is Kind.SCALAR else fused_cost(loops, self.machine, read, written)

    def _overwritable(self, kernel: Kernel, cone: Cone) -> list[Stored]:
        root = kernel.root
        if self.machine.fuses and kernel.kind is Kind.LIBRARY:
            is_in_place = any(word in name_of(root) for word in _IN_PLACE_WORDS)
            return self.sources_of(root.all_input_nodes[0]) if is_in_place else []
        # A large operand in another order may give the result its layout.
        large = [x for x in kernel.reads if self._bytes(x.node) >= self._bytes(root)]
        if kernel.kind is not Kind.POINTWISE:
            return []
        alike = [x for x in large if getattr(value_of(x.node), "dtype", None) == value_of(root).dtype]
        if all(cone.sources[x.node] for x in large):
            return [x for x in alike if not self._is_from_a_fallback(x.node)]
        # Left to itself, it chooses the layout of what only loops make and read.
        if self._is_planned or any(self._kinds[x] is Kind.LIBRARY for x in self._inlining.readers(root)):
            return []
        return [x for x in alike if self._kinds[x.node] is Kind.POINTWISE]

    def _is_from_a_fallback(self, node: Node) -> bool:
        """Inductor writes over no result that an op has allocated for itself."""
        return self._kinds[node] is Kind.PART or is_ours(node)

    def _protect_the_callers_tensors(self) -> None:
        """No plan saves one that the partitioner did not, but for weights, or reads a written one again."""
        inputs, weights = self.graphs.forward.graph.find_nodes(op="placeholder"), self.graphs.weights
        theirs = [self.stored[node] for number, node in enumerate(inputs) if number not in weights]
        for value in (*theirs, *self.kernels[self.backward_starts - 1].reads):
            value.may_be_saved = value.node in self._received or isinstance(value_of(value.node), SymInt)
        for value in (x for x in self.stored.values() if x.maker):  # only sizes and tensors can be saved
            value.may_be_saved &= isinstance(value_of(value.node), (Tensor, SymInt))
        targets = (node.all_input_nodes[0] for node in self._kinds if is_write(node))
        written = {value for target in targets for value in self.sources_of(target)}
        for kernel in self.kernels:
            kernel.is_repeatable &= written.isdisjoint(kernel.reads)

    def _bytes(self, node: Node) -> int:
        hint = size_hint(size := bytes_of(node))
        self.has_symbolic_sizes |= not isinstance(size, int)
        self.has_unknown_sizes |= hint is None
        return hint or 0


def _saved_tensors(graphs: Lowered) -> dict[Node, Node]:
    """The forward's tensor behind each of the backward's inputs that it saves."""
    given: list[Any] = outputs_of(graphs.forward)[graphs.results :]
    tensors = {x.name: x for x in given if isinstance(value_of(x), Tensor)}
    inputs = () if graphs.backward is None else graphs.backward.graph.find_nodes(op="placeholder")
    return {node: tensors[node.name] for node in inputs if node.name in tensors}

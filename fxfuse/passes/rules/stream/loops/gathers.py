"""The ways in which a loop gathers what its turns make, as a stream's result and in the new graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.ir.cuts import WHOLE
from fxfuse.ir.program import Count, Ref
from fxfuse.ir.sizes import product, quotient
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.layout import memory_order
from fxfuse.passes.edit.tracer import Tracer
from fxfuse.passes.edit.views import taken_again
from fxfuse.passes.lift.reader import whole
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.rules.stream.bodies import Piece
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.loops.body import TurnSteps
from fxfuse.passes.rules.stream.loops.slices import (
    Tiling,
    is_whole_view,
    require_alike,
    slice_of,
)
from fxfuse.passes.rules.stream.loops.turns import Column, arguments, description
from fxfuse.passes.rules.stream.reductions import SCATTER_ADDS
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.shape_prop import fake_of


class Entry(NamedTuple):
    """One turn's share."""

    parts: tuple[Version, ...]  # a scatter has its index and its source, and all others have one
    link: Version  # what the op that gathers it gives
    before: Version | None = None  # of an accumulator: what it held
    number: int = 0  # among the operands of a `cat`


class Made(NamedTuple):
    """A stream's result, as new code at a later node gets it."""

    tensor: Tensor
    node: Node


@dataclass(frozen=True, eq=False)
class Gather(ABC):
    graph: Graph
    entries: Sequence[Entry]

    def __len__(self) -> int:
        return len(self.entries)

    def during(self, start: int, stop: int) -> Gather:
        return replace(self, entries=self.entries[start:stop])

    @property
    def columns(self) -> list[Column]:
        return list(zip(*(x.parts for x in self.entries)))

    @property
    def last(self) -> Version:
        return self.entries[-1].link

    @property
    def op(self) -> Op:
        assert self.last.op is not None
        return self.last.op

    @property
    def links(self) -> set[Version]:
        """The readers of the turns' values that go with the loop."""
        return {x.link for x in self.entries}

    def readings(self) -> Iterator[tuple[Version, Version]]:
        """Each part, with a reader that will get the stream's result instead."""
        links = self.links
        for part in (x for column in self.columns for x in column):
            readers = [user for user in part.users if user in links for x in user.operands if x is part]
            yield from ((part, user) for user in readers if len(readers) == 1)

    def node(self, inside: Collection[Version]) -> Node:
        """Before which the result takes its place. `inside` is what the turns make."""
        return self.op.node

    @abstractmethod
    def write(self, steps: TurnSteps, columns: Sequence[Column]) -> int:
        """Gives the number of the program's result. `columns` are its own, as the steps know them."""

    @abstractmethod
    def rebuild(self, emit: Emitter, tracer: Tracer, made: Made, node: Node) -> None: ...

    def _sum(self, steps: TurnSteps, ref: Ref, like: Value) -> int:
        dtype = wide_dtype(like.dtype) if like.dtype.is_floating_point else like.dtype
        place = steps.writer.place(like.shape, WHOLE)
        return steps.writer.result("sum", ref, place, dtype, order=self._order(like))

    def _tiles(self, steps: TurnSteps, column: Column, ref: Ref, dim: int, like: Value) -> int:
        """The turns' values side by side, along one of their dims or a new one, laid out as `like`."""
        first, last, shape = column[0].value, column[-1].value, steps.shape_of(column)
        is_new = first.ndim < like.ndim
        cut = steps.axis.cut(dim, *((1, 1) if is_new else (first.shape[dim], last.shape[dim])))
        rest, last_rest = (x.shape if is_new else replaced(x.shape, dim) for x in (first, last))
        require_alike([*[rest] * (len(column) - 1), last_rest])
        if is_new:
            ref = steps.writer.step("reshape", x=ref, shape=[*shape[:dim], Count(1), *shape[dim:]])
        place = steps.writer.place([*rest[:dim], cut.inner * cut.size, *rest[dim:]], frozenset([cut]))
        return steps.writer.result("sum", ref, place, like.dtype, order=self._order(like))

    def _order(self, value: Value) -> list[int]:
        return memory_order(value.fake, self.graph.sweep.symbols)

    def _hand_over(self, tracer: Tracer, version: Version, tensor: Tensor, node: Node, first: int) -> None:
        """From the position `first` on, code gets the new tensor."""
        graph, value, editor = self.graph, version.value, self.graph.sweep.editor
        new = tracer.node_of(editor.fit(tensor, whole(value, version.time), node))
        for holder in [x for x in graph.flow.holders[value] if isinstance(fake_of(x), Tensor)]:
            editor.redirect(holder, new, [x for x in holder.users if graph.positions.get(x, -1) >= first])
        value.node = new
        graph.flow.holders[value].append(new)

    def _replace(self, tracer: Tracer, version: Version, tensor: Tensor, node: Node) -> None:
        tensor = tensor if tensor.dtype == version.value.dtype else tensor.to(version.value.dtype)
        self._hand_over(tracer, version, tensor, node, self.graph.positions[node] + 1)


@dataclass(frozen=True, eq=False)
class Joined(Gather):
    """By `cat` or `stack`, which may have other operands too."""

    root: Version
    dim: int
    every: Sequence[Entry]
    reduction: Version | None  # a `sum` or a `mean` along that dim, if nothing else reads the root
    rolled: dict[int, Made | None] = field(default_factory=dict)  # by entry, for all loops of one root

    @property
    def last(self) -> Version:
        return self.reduction if self.reduction and len(self) == len(self.every) else self.root

    def write(self, steps: TurnSteps, columns: Sequence[Column]) -> int:
        (column,), root = columns, self.root.value
        if self.last is self.root:
            return self._tiles(steps, column, steps[column], self.dim, root)
        dims, is_stacked = steps.dims(self.op), column[0].value.ndim < root.ndim
        if is_stacked:
            dims = [dim - (dim > self.dim) for dim in dims if dim != self.dim]
        dtype = wide_dtype(root.dtype)
        summed = steps.writer.step("sum", x=steps[column], dims=dims, dtype=dtype)
        shape = list(map(steps.writer.count, self.last.value.shape))
        return self._sum(steps, steps.writer.step("reshape", x=summed, shape=shape), self.last.value)

    def rebuild(self, emit: Emitter, tracer: Tracer, made: Made, node: Node) -> None:
        root, result = self.root.value, self.last.value
        if self.last is not self.root:
            total = tracer.bind(*made)
            if self.op.name == "mean":
                total = total / emit.size(quotient(product(root.shape), product(result.shape)))
            return self._replace(tracer, self.last, total, node)
        self.rolled.update({x.number: None for x in self.entries} | {self.entries[0].number: made})
        pieces = []
        for entry in self.every:
            if entry.number not in self.rolled:
                assert entry.link.op is not None
                piece = emit.tensor(entry.parts[0].value, entry.link.op.time)
                pieces.append(piece.unsqueeze(self.dim) if self.op.name == "stack" else piece)
            elif own := self.rolled[entry.number]:
                pieces.append(tracer.bind(*own))
        return self._replace(
            tracer, self.root, torch.cat(pieces, self.dim) if pieces[1:] else pieces[0], node
        )


@dataclass(frozen=True, eq=False)
class Accumulated(Gather):
    """By `total = total + part`, `total -= part`, `total.index_add_(...)` and their kin."""

    def write(self, steps: TurnSteps, columns: Sequence[Column]) -> int:
        total = self.last.value
        require_alike([x.link.value.shape for x in self.entries])
        if self.op.name in SCATTER_ADDS:
            require_alike([description(x.link) for x in self.entries])
            zeros = {"shape": list(map(steps.writer.count, total.shape)), "dtype": total.dtype}
            start = steps.writer.step("full", value=0, device=steps.writer.device, **zeros)
            operands = [start, *(steps[x] for x in columns)]
            return self._sum(steps, steps.call(Piece(self.last, WHOLE), operands), total)
        return self._sum(steps, steps[columns[0]], total)

    def rebuild(self, emit: Emitter, tracer: Tracer, made: Made, node: Node) -> None:
        total, (_, link, before, _) = tracer.bind(*made), self.entries[0]
        if before and link.op:
            start = emit.tensor(before.value, link.op.time)
            total = start - total if self.op.name == "sub" else start + total
        self._replace(tracer, self.last, total, node)


@dataclass(frozen=True, eq=False)
class Written(Gather):
    """By `out[start:stop] = part` or `+=`. Nothing reads `out` until the last turn has written it."""

    def _tiling(self, facts: Facts) -> tuple[Value, Tiling | None]:
        """The tensor whose slices are written, or the one view to which every turn adds."""
        targets = [_without_whole_views(x.link.value) for x in self.entries]
        if self.op.name != "copy" and _are_one_view(*targets[:2]):
            require_alike([_are_one_view(targets[0], x) for x in targets])
            return targets[-1], None
        tiling = Tiling.of([slice_of(x, facts) for x in targets])
        sources = [_without_whole_views(x.op.first) for x in targets if x.op]
        require_alike([_are_one_view(sources[0], x) for x in sources])
        return sources[-1], tiling

    def write(self, steps: TurnSteps, columns: Sequence[Column]) -> int:
        (column,), (target, tiling) = columns, self._tiling(steps.writer.facts)
        if tiling is None:
            return self._sum(steps, steps[column], target)
        return self._tiles(steps, column, steps[column], tiling.first.dim, target)

    def rebuild(self, emit: Emitter, tracer: Tracer, made: Made, node: Node) -> None:
        (target, tiling), editor = self._tiling(Facts(self.graph.sweep.symbols)), self.graph.sweep.editor
        held = target
        while held.node is None and held.op:  # a view that only an assignment takes
            held = held.op.first
        tensor = taken_again(emit, target, {held: emit.itself(held)})
        tensor = tiling.within(emit, tensor) if tiling else tensor
        getattr(tensor, f"{self.op.name}_")(tracer.bind(*made))
        for entry in self.entries:
            assert entry.link.op is not None
            editor.drop(entry.link.op.node)


@dataclass(frozen=True, eq=False)
class Listed(Gather):
    """By any other code, such as a running maximum. That stays, and reads the entries of a stack."""

    @property
    def links(self) -> set[Version]:
        return {user for x in self.entries for user in x.link.users}

    def readings(self) -> Iterator[tuple[Version, Version]]:
        return ((x.link, user) for x in self.entries for user in x.link.users)

    def node(self, inside: Collection[Version]) -> Node:
        nodes = (x.op.node for x in self.links if x.op and x not in inside)
        return min(nodes, key=self.graph.positions.__getitem__, default=self.op.node)

    def write(self, steps: TurnSteps, columns: Sequence[Column]) -> int:
        (column,), writer, value = columns, steps.writer, self.last.value
        require_alike([x.value.shape for x in column])
        ref = writer.step("reshape", x=steps[column], shape=[Count(1), *steps.shape_of(column)])
        place = writer.place([len(self), *value.shape], frozenset([steps.axis.cut(0, 1, 1)]))
        return writer.result("sum", ref, place, value.dtype, order=[0, *(x + 1 for x in self._order(value))])

    def rebuild(self, emit: Emitter, tracer: Tracer, made: Made, node: Node) -> None:
        for entry, tensor in zip(self.entries, tracer.bind(*made).unbind(), strict=True):
            self._hand_over(tracer, entry.link, tensor, node, self.graph.positions[node])


def _without_whole_views(value: Value) -> Value:
    while value.op and value.is_view and is_whole_view(value):
        value = value.op.first
    return value


def _are_one_view(first: Value, second: Value) -> bool:
    if first is second or not (first.is_view and second.is_view and first.op and second.op):
        return first is second
    is_alike = (first.op.target, first.op.mode, first.slot) == (second.op.target, second.op.mode, second.slot)
    is_alike &= first.shape == second.shape and arguments(first.op) == arguments(second.op)
    return is_alike and _are_one_view(first.op.first, second.op.first)

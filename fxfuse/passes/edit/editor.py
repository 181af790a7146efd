"""Edits a graph during one sweep from its end to its start. Until `finish`, all of it can be undone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.internals.aten import call_again
from fxfuse.internals.autograd import base_of, is_saved_by_its_maker, without_autocast
from fxfuse.internals.fakes import faking, known_scalar, tensors_in, tree_map_only
from fxfuse.internals.switches import autocast_switched_off
from fxfuse.internals.symbols import Symbols
from fxfuse.ir.index import axes_in
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Mode, Op, Storage, Value
from fxfuse.kernels.snapshot import snapshot
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.layout import is_dense, laid_out_like, memory_order
from fxfuse.passes.edit.liveness import Liveness
from fxfuse.passes.edit.saved import Saved
from fxfuse.passes.edit.tracer import Tracer, nodes_added_before
from fxfuse.passes.edit.views import can_be_called_again, taken_again
from fxfuse.passes.flow.flow import Flow
from fxfuse.passes.flow.recording import Recordings
from fxfuse.passes.flow.targets import name_of, reads_layout
from fxfuse.passes.shape_prop import fake_of

Build = Callable[[Emitter], Labeled | Tensor]


class Editor:
    def __init__(
        self,
        flow: Flow,
        recordings: Recordings,
        symbols: Symbols,
        saved: Callable[[], Saved],
        for_inductor: bool,
        is_outermost: bool,
    ) -> None:
        self.is_outermost = is_outermost  # its results go to the caller, and not to a graph around it
        self.flow, self.liveness = flow, Liveness(flow, recordings)
        self.has_edited = False
        self.copies: list[Node] = []  # of values that the graph writes later
        self.redrawn: set[Node] = set()  # new code draws their random numbers, so they may go
        self.read_by_new_code: set[Storage] = set()  # the flow knows only the old code's reads
        self._recordings, self._symbols, self._saved = recordings, symbols, saved
        self._read: dict[Value, Node] = {}  # what the latest new code reads with no copy
        self._graph, self.for_inductor = recordings.module.graph, for_inductor
        self._superseded: set[Node] = set()  # writes that new code makes instead
        self._old_arguments: dict[Node, tuple[Any, Any]] = {}

    def can_replace(self, value: Value, node: Node) -> bool:
        """Whether, after `node`, only the value and views that can follow it reach its memory."""
        end = self.flow.times[node].stop
        if value.storage.is_exposed(end) or self._is_read_beyond(value, end):
            return False
        for other in value.storage.values:
            for holder in self._holders(other):
                is_redirected = self.flow.value_of(holder) is other and self._follows(other, value, node)
                if not is_redirected and self.liveness.element_users(holder):
                    return False
        if is_dense(value.fake, self._symbols):
            return True
        # A dense result in its place must not show.
        later = [op for op in value.readers if op.time >= end]
        return not value.escapes and not any(op.is_view or op.written for op in later)

    def replace(self, root: Element, node: Node, build: Build) -> None:
        """From `node` on, the root's value is what `build` gives. It runs just before `node`."""
        with self.emitting(node, root.value.fake.device) as (emit, tracer):
            result = build(emit)
            if isinstance(result, Labeled):
                result = emit.grouped(result, [axes_in([entry]) for entry in root.index])
            tensors = {root.value: self.fit(result, root, node)}
            news = {
                holder: tracer.node_of(taken_again(emit, value, tensors))
                for value in root.value.storage.values
                for holder in self._holders(value)
                if self.flow.value_of(holder) is value and self._follows(value, root.value, node)
                if value is root.value or self.liveness.element_users(holder)
            }
        for holder, new in news.items():
            self.redirect(holder, new)
        self.liveness.read_later.discard(root.value.storage)

    def fit(self, result: Tensor, root: Element, node: Node) -> Tensor:
        """Makes what new code gave fit to take the place of the root's value. Call it while emitting."""
        assert result.dtype == root.dtype and result.ndim == root.value.ndim
        return self._safe_to_write(laid_out_like(result, root.value.fake, self._symbols), root, node)

    def update(self, root: Element, node: Node, build: Build, writes: Iterable[Op]) -> None:
        """`build` writes the root's value in place just before `node`, and these writes go."""
        with self.emitting(node, root.value.fake.device) as (emit, _):
            build(emit)
        self._superseded.update(write.node for write in writes)

    @contextmanager
    def emitting(self, node: Node, device: torch.device) -> Iterator[tuple[Emitter, Tracer]]:
        """PyTorch code in the block becomes nodes just before `node`, with autocast off."""
        self.has_edited = True
        mode, tracer = self.flow.modes[node], Tracer(self._graph)
        emit = Emitter(self._symbols, partial(self._tensor, tracer, node))
        switched = (
            autocast_switched_off(self._graph, device) if mode.autocast_dtype(device) else nullcontext()
        )
        saved, self._read = self._saved(), {}
        with self._tracing(node, mode, tracer) as added, switched:
            yield emit, tracer
        now = self.flow.times[node].start
        for value in saved.to_copy(self._read, now, added, self.for_inductor) if mode.grad else ():
            with self._tracing(added[0], mode, tracer):
                source = self._read[value]
                tensor = tracer.bind(value.fake, source)
                copy = tracer.node_of(snapshot(tensor) if self.for_inductor else tensor.clone())
            for new in added:
                new.replace_input_with(source, copy)

    @contextmanager
    def _tracing(self, before: Node, mode: Mode, tracer: Tracer) -> Iterator[list[Node]]:
        copies = len(self.copies)
        with (
            nodes_added_before(before) as added,
            faking(self._recordings.fake_mode),
            torch.set_grad_enabled(mode.grad),
            without_autocast(),
            tracer,
        ):
            yield added
        for new in (*self.copies[copies:], *added):
            if fake_of(new) is not None or new.all_input_nodes:  # now, while its arguments are as traced
                self._recordings.add(new, mode._replace(autocast=frozenset()))

    def redirect(self, old: Node, new: Node, users: list[Node] | None = None) -> None:
        """By default among the nodes that are settled, which are those after the current one."""
        for user in self.liveness.users(old) if users is None else users:
            self._old_arguments.setdefault(user, (user.args, user.kwargs))
            user.replace_input_with(old, new)

    def drop(self, write: Node) -> None:
        """For a rule over a whole graph: new code makes this write instead."""
        if (written := self.flow.value_of(write)) and written.node:  # an in-place call gives its argument
            self.redirect(write, written.node, list(write.users))
        self.liveness.dead[write] = None

    def set_argument(self, node: Node, name: str, place: int, new: Node) -> None:
        """`place` is the argument's position, unless the node gives it by name."""
        self._old_arguments.setdefault(node, (node.args, node.kwargs))
        del self._recordings[node]  # it may have had the old tensor as two arguments
        if name in node.kwargs:
            node.update_kwarg(name, new)
        else:
            node.update_arg(place, new)

    def settle(self, node: Node) -> None:
        """Marks the node live or dead. Readers of a dead tensor's metadata get an empty stand-in."""
        liveness = self.liveness
        if node in self._superseded:
            if (written := self.flow.value_of(node)) and written.node:  # an in-place call gives its argument
                self.redirect(node, written.node)
            liveness.dead[node] = None
        elif liveness.is_needed(node) or (liveness.users(node) and not self._stand_in(node)):
            liveness.keep(node)
        else:
            liveness.dead[node] = None

    def finish(self) -> None:
        for node in self.liveness.dead if self.has_edited else ():
            self._graph.erase_node(node)

    def undo(self) -> None:
        for node, (args, kwargs) in self._old_arguments.items():
            node.args, node.kwargs = args, kwargs
        for node in reversed(self._graph.nodes):
            if node not in self.flow.times:
                self._graph.erase_node(node)

    def _follows(self, view: Value, value: Value, node: Node) -> bool:
        """Whether it is the value, or a view that can be taken again from a new tensor in its place."""
        if view is value or value.is_view or not (view.is_view and (op := view.op) and op.is_view):
            return view is value
        is_alike = op.mode.grad == self.flow.modes[node].grad and is_dense(value.fake, self._symbols)
        return (
            is_alike
            and can_be_called_again(op)
            and op.name != "detach"
            and self._follows(op.first, value, node)
        )

    def _is_read_beyond(self, value: Value, end: int) -> bool:
        """A later `as_strided` of a slice can reach the rest of its tensor."""
        whole, *views = value.storage.values
        later = (x.op for x in views if x.op and x.op.time >= end and x.op.node in self.liveness.live)
        return product(value.shape) != product(whole.shape) and any(op.name == "as_strided" for op in later)

    def _safe_to_write(self, result: Tensor, root: Element, node: Node) -> Tensor:
        """Later code may write the value in place, which the new code's backward might not survive."""
        storage = root.value.storage
        is_written = any(write.time >= root.time for write in storage.writes)
        if not self.flow.modes[node].grad:  # a view that is made now cannot be written with gradients on
            is_view = base_of(result) is not result
            return result.detach() if is_view and (is_written or _leaves_the_graph(storage)) else result
        if is_written:
            return result.clone()
        if _leaves_the_graph(storage) and is_saved_by_its_maker(result):
            return result.neg().neg_()  # Inductor would drop a clone, and return the memory that it saves
        return result

    def _holders(self, value: Value) -> list[Node]:
        """The nodes up to the current one that give this value."""
        settled = self.liveness
        return [
            node for node in self.flow.holders[value] if node not in settled.live and node not in settled.dead
        ]

    def _tensor(self, tracer: Tracer, reader: Node, value: Value, time: int | None) -> Tensor:
        self.read_by_new_code.add(value.storage)
        if time is None:
            assert value.node is not None
            return tracer.bind(value.fake, value.node)
        if value.node is None or value.node is reader and value.op in self.flow.ops_of(reader):
            return self._made_again(tracer, reader, value, time)
        tensor, now = tracer.bind(value.fake, value.node), self.flow.times[reader].start
        is_current = self.flow.is_unchanged(value, min(time, now), now)
        may_be_saved = self.flow.modes[reader].grad and any(
            write.time >= now for write in value.storage.writes
        )
        if is_current and not may_be_saved:
            self._read[value] = value.node
            return tensor
        with self._graph.inserting_before(reader if is_current else self.flow.ops[time].node):
            copy = snapshot(tensor) if self._needs_snapshot(reader, value, time) else tensor.clone()
        self.copies.append(tracer.node_of(copy))
        return copy

    def _needs_snapshot(self, reader: Node, value: Value, time: int) -> bool:
        storage, since = value.storage, min(time, self.flow.times[reader].start)
        is_overwritten = any(write.name and write.time >= since for write in storage.writes)
        trains = self.flow.modes[reader].grad
        return self.for_inductor and trains and storage.values[0].op is None and is_overwritten

    def _made_again(self, tracer: Tracer, reader: Node, value: Value, time: int) -> Tensor:
        """A value that exists only inside a node of several calls."""
        op = value.op
        assert op is not None and op.name
        if op.name == "literal":
            return torch.full(
                value.shape, known_scalar(value.fake), dtype=value.dtype, device=value.fake.device
            )
        read = partial(self._tensor, tracer, reader, time=time if value.is_view else op.time)
        return tensors_in(call_again(op.target, tree_map_only(Value, read, op.args)))[value.slot]

    def _stand_in(self, node: Node) -> bool:
        value, users = self.flow.value_of(node), self.liveness.users(node)
        if not self.has_edited or value is None or any(self._symbols.example(s) is None for s in value.shape):
            return False
        fake = value.fake
        is_contiguous = memory_order(fake, self._symbols) == list(range(fake.ndim))
        needs_strides = any(
            reads_layout(u) or (name_of(u).endswith("_like") and not is_contiguous) for u in users
        )
        with self.emitting(node, fake.device) as (emit, tracer):
            shape = [emit.size(size) for size in value.shape]
            if needs_strides:
                empty = torch.empty_strided(shape, list(fake.stride()), dtype=fake.dtype, device=fake.device)
            else:
                empty = torch.empty([], dtype=fake.dtype, device=fake.device).expand(shape)
        self.redirect(node, tracer.node_of(empty))
        return True


def _leaves_the_graph(storage: Storage) -> bool:
    """Itself, or as a clone that Inductor may drop."""
    clones = (op.result.storage for op in storage.uses() if op.name == "clone")
    return storage.exposed_at is not None or any(map(_leaves_the_graph, clones))

"""A whole graph as ops on values, in the order in which they run."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.internals.aten import AtenCall
from fxfuse.internals.fakes import is_ordinary, storage_key, tree_leaves, tree_map_only
from fxfuse.internals.switches import Switches
from fxfuse.internals.symbols import size_of
from fxfuse.ir.values import Mode, Op, Storage, Value
from fxfuse.passes.flow.recording import (
    Effect,
    Recording,
    Recordings,
    argument_nodes,
    draws_random_numbers,
    is_idle_dropout,
    read_arguments,
    tensors_in,
)
from fxfuse.passes.shape_prop import fake_of

# Others, such as float8 and uint16, only store numbers: most ops refuse them, and so does type promotion.
_ARITHMETIC_DTYPES = frozenset((
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16,
    torch.float32, torch.float64, torch.complex64, torch.complex128,
))  # fmt: skip


class Flow:
    """It describes the graph as it was when this was built. All inputs may alias one another."""

    def __init__(self, recordings: Recordings, mode: Mode) -> None:
        self.ops: list[Op] = []
        self.values: dict[Node, list[Value]] = {}
        self.holders: dict[Value, list[Node]] = defaultdict(list)
        self.times: dict[Node, range] = {}
        self.modes: dict[Node, Mode] = {}
        self._pinned: set[Node] = set()
        self._shared_writes: list[int] = []  # times at which any exposed memory may change
        self._used_as_numbers: list[tuple[Node, Value]] = []
        switches = Switches(mode)
        for node in recordings.module.graph.nodes:
            start, self.modes[node], self.values[node] = len(self.ops), switches.mode, []
            if node.op in ("placeholder", "get_attr"):
                self._hold(
                    node, [_new_value(x, Storage(exposed_at=-1), None) for x in tensors_in(fake_of(node))]
                )
                self._pinned.add(node)
            elif node.op == "output":
                self._add_closed(node, None, Effect.READS)
                self._expose(self.ops[-1])
            elif switches.follow(node):
                self._pinned.add(node)
            else:
                self._add(node, recordings.add(node, switches.mode))
            self.times[node] = range(start, len(self.ops))
        for node, value in self._used_as_numbers:
            if value.storage.writes:  # the recording saw its last number, not the one that the node saw
                for op in self.ops_of(node):
                    op.name = ""

    def ops_of(self, node: Node) -> list[Op]:
        return self.ops[self.times[node].start : self.times[node].stop]

    def value_of(self, node: Any) -> Value | None:
        """The value of a node that gives one tensor."""
        is_tensor = isinstance(node, Node) and self.values.get(node) and isinstance(fake_of(node), Tensor)
        return self.values[node][0] if is_tensor else None

    def is_removable(self, node: Node) -> bool:
        return node not in self._pinned

    def unpin(self, nodes: set[Node]) -> None:
        self._pinned -= nodes

    def is_unchanged(self, value: Value, since: int, until: int) -> bool:
        """Whether no op from `since` up to, but not including, `until` may write the value's memory."""
        storage = value.storage
        if any(since <= write.time < until for write in storage.writes):
            return False
        if storage.exposed_at is None:
            return True
        place = bisect_left(self._shared_writes, max(since, storage.exposed_at))
        return place == len(self._shared_writes) or self._shared_writes[place] >= until

    def _add(self, node: Node, recording: Recording) -> None:
        if recording.effect is not Effect.CALLS:
            self._add_closed(node, recording, recording.effect)
            return
        bindings = self._bindings(node, recording)
        for call in recording.calls:
            if is_idle_dropout(call):  # eager returns the very tensor, where a fake is cloned
                bindings.values[id(call.result)] = bindings.values[id(next(iter(call.args.values())))]
            else:
                self._add_call(node, call, bindings)
        results = [bindings.values[id(x)] for x in tensors_in(recording.result)]
        for value, fake in zip(results, tensors_in(fake_of(node))):
            if value.node is None:
                value.fake = fake  # this one knows whether it needs a gradient
        self._hold(node, results)
        passed = {id(x) for call in recording.calls for x in tensors_in(call.args)}
        for fake in recording.inputs if recording.calls else ():
            if isinstance(fake, Tensor) and id(fake) not in passed | recording.unread:
                self._used_as_numbers.append((node, bindings.values[id(fake)]))

    def _add_call(self, node: Node, call: AtenCall, bindings: _Bindings) -> None:
        is_literal = call.name.startswith("lift_fresh")
        args = {} if is_literal else tree_map_only(Tensor, lambda x: bindings.values[id(x)], call.args)
        op = self._new_op("literal" if is_literal else call.name, call.target, args, node)
        op.defaults = call.defaults
        read = [args[name] for name in read_arguments(call) if name in args]
        self._connect(op, [x for x in tree_leaves(read) if isinstance(x, Value)])
        self._write(op, [bindings.values[id(x)] for x in call.written])
        op.results = [bindings.result(x, op, slot) for slot, x in enumerate(tensors_in(call.result))]
        if any(value.dtype not in _ARITHMETIC_DTYPES for value in (*op.reads, *op.results)):
            op.name = ""
        is_ours = "::" not in call.name or call.name.startswith("fxfuse::")
        has_purpose = call.written or call.result is not None  # an op with neither is an assertion
        if not (is_ours and has_purpose) or draws_random_numbers(call):
            self._pinned.add(node)

    def _add_closed(self, node: Node, recording: Recording | None, effect: Effect) -> None:
        op = self._new_op("", node.target, {}, node)
        self._pinned.add(node)
        self._connect(op, [value for given in argument_nodes(node) for value in self.values[given]])
        if effect is Effect.UNKNOWN:
            self._expose(op)
            self._write(op, op.reads)
            self._shared_writes.append(op.time)
            op.results = [_new_value(x, Storage(exposed_at=op.time), op) for x in tensors_in(fake_of(node))]
        elif recording:
            bindings = self._bindings(node, recording)
            op.results = [bindings.result(x, op, 0) for x in tensors_in(recording.result)]
        self._hold(node, op.results)

    def _bindings(self, node: Node, recording: Recording) -> _Bindings:
        bindings = _Bindings()
        for given, fake in zip(argument_nodes(node), recording.inputs, strict=True):
            for tensor, value in zip(tensors_in(fake), self.values[given], strict=True):
                bindings.values[id(tensor)] = value
                bindings.storages[storage_key(tensor)] = value.storage
        return bindings

    def _new_op(self, name: str, target: Any, args: dict[str, Any], node: Node) -> Op:
        self.ops.append(Op(name, target, args, node, len(self.ops), self.modes[node]))
        return self.ops[-1]

    def _connect(self, op: Op, reads: list[Value]) -> None:
        op.reads = reads
        for value in reads:
            value.readers.append(op)

    def _write(self, op: Op, values: list[Value]) -> None:
        op.written = values
        for value in values:
            value.storage.writes.append(op)
            if value.storage.exposed_at is not None:
                self._shared_writes.append(op.time)

    def _expose(self, op: Op) -> None:
        for value in op.reads:
            value.escapes = True
            if value.storage.exposed_at is None:
                value.storage.exposed_at = op.time

    def _hold(self, node: Node, values: list[Value]) -> None:
        self.values[node] = values
        for value in values:
            self.holders[value].append(node)
            if value.node is None and isinstance(fake_of(node), Tensor):
                value.node = node


class _Bindings:
    """The values behind the fakes of one recording."""

    def __init__(self) -> None:
        self.values: dict[int, Value] = {}
        self.storages: dict[int, Storage] = {}

    def result(self, fake: Tensor, op: Op, slot: int) -> Value:
        if id(fake) not in self.values:
            storage = self.storages.setdefault(storage_key(fake), Storage())
            self.values[id(fake)] = _new_value(fake, storage, op, slot)
        return self.values[id(fake)]


def _new_value(fake: Tensor, storage: Storage, op: Op | None, slot: int = 0) -> Value:
    shape = tuple(map(size_of, fake.shape)) if is_ordinary(fake) else ()
    storage.values.append(Value(fake, shape, storage, op, slot))
    return storage.values[-1]

"""Moves the making of a mask into the checkpoints and branches that use it, where a rule can see it.

They then take the small tensors that define the mask. Where no rule removes it, it is made outside as before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Node

from fxfuse.internals.aten import operands_of_body, set_operands_of_body
from fxfuse.ir.sizes import product
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.snapshot import snapshot
from fxfuse.passes.driver import Driver
from fxfuse.passes.rules.attention.endings import SDPA, WEIGHTS, since_products
from fxfuse.passes.shape_prop import annotate_new, fake_of

_MOST_NODES, _SMALL_SHARE = 120, 4


@dataclass
class _Move:
    """One mask, in one body."""

    placeholder: Node
    copies: dict[Node, Node]  # by the outer node
    mask: Node  # among the copies


class MovedMasks:
    def __init__(self, drivers: Sequence[Driver]) -> None:
        self._drivers, self._moves = drivers, dict[Driver, list[_Move]]()
        self._bodies: dict[Node, list[Driver]] = {}
        self._copied: dict[tuple[Node, Node], Node] = {}
        for driver in drivers:
            if driver.caller and operands_of_body(driver.caller) is not None:
                self._bodies.setdefault(driver.caller, []).append(driver)

    def move_in(self) -> None:
        for outer in self._drivers:
            calls = [node for node in outer.module.graph.nodes if node in self._bodies]
            masks = [(call, place) for call in calls for place in self._masks_of(call)]
            for (call, place), nodes in {x: self._nodes_behind(outer, *x) for x in masks}.items():
                if nodes:
                    self._move(outer, call, place, nodes)

    def finish(self) -> None:
        """From the innermost body, so that each sees what those within it still take."""
        for outer in reversed(self._drivers):
            calls = [x for x in outer.module.graph.nodes if self._moves.keys() & self._bodies.get(x, ())]
            for call in calls:
                for body in self._bodies[call]:
                    for move in self._moves.get(body, ()):
                        _move_back_if_built(body, move)
                self._drop_unused_operands(outer, call)
            if calls:
                outer.remove_dead_code()

    def _masks_of(self, call: Node) -> list[int]:
        """The operands that reach a softmax with no matmul on the way."""
        places = set[int]()
        for body in self._bodies[call]:
            inputs = [body.flow.value_of(x) for x in _placeholders(body)]
            for op in body.flow.ops:
                behind = (x for x, _ in since_products(filter(None, self._logits_of(op, body)), op.time))
                masks = (x for x in behind if x.ndim > 1 and not x.fake.requires_grad)
                places.update(inputs.index(x) for x in masks if x in inputs)
        return sorted(places)

    def _logits_of(self, op: Op, body: Driver) -> Sequence[Value | None]:
        """What the op takes for a softmax."""
        if op.node in self._bodies:
            return [body.flow.value_of(_operands(op.node)[n]) for n in self._masks_of(op.node)]
        if op.name == SDPA:
            return [op["attn_mask"]]
        return op.reads if op.name in WEIGHTS else []

    def _only_reads(self, op: Op, value: Value, driver: Driver) -> bool:
        """Whether the op is a call of bodies that neither write that memory nor return it."""
        operands = operands_of_body(op.node) if op.node in self._bodies else None
        if operands is None:
            return False
        places = [
            n
            for n, x in enumerate(operands)
            if (own := driver.flow.value_of(x)) and own.storage is value.storage
        ]
        for body in self._bodies[op.node]:
            for given in filter(None, (body.flow.value_of(_placeholders(body)[n]) for n in places)):
                others = (x for x in given.storage.uses() if not x.name)
                if not all(self._only_reads(x, given, body) for x in (*given.storage.writes, *others)):
                    return False
        return True

    def _nodes_behind(self, outer: Driver, call: Node, place: int) -> list[Node]:
        """Those that make the mask from tensors that are far smaller, in order. Empty if there are none."""
        flow, mask = outer.flow, _operands(call)[place]
        small, found, pending = _count(outer, flow.values[mask][0]) / _SMALL_SHARE, set[Node](), [mask]
        for node in (x for x in pending if x not in found):
            if not _can_be_repeated(outer, node, call, small):
                if not _can_be_passed(outer, node, small):
                    return []
                continue
            writers = self._writers(outer, node, flow.times[call].start)
            if writers is None:
                return []
            found.add(node)
            pending += [*node.all_input_nodes, *writers]
        nodes = [node for node in flow.times if node in found]
        for leaf in {x for node in nodes for x in node.all_input_nodes} - found:
            readers = [flow.times[x] for x in nodes if leaf in x.all_input_nodes]
            if not all(flow.is_unchanged(x, readers[0].start, readers[-1].stop) for x in flow.values[leaf]):
                return []
        return nodes if len(nodes) <= _MOST_NODES else []

    def _writers(self, outer: Driver, node: Node, time: int) -> list[Node] | None:
        """Of the memory that the node makes or writes. None unless all are known, and done by that time."""
        found = []
        for value in (*outer.flow.values[node], *(x for op in outer.flow.ops_of(node) for x in op.written)):
            unknown = [x for x in value.storage.uses() if not x.name and x.time <= time]
            writes = [x for x in value.storage.writes if x.name]
            if any(x.time > time for x in writes) or not all(
                self._only_reads(x, value, outer) for x in unknown
            ):
                return None
            found += [x.node for x in writes]
        return found

    def _move(self, outer: Driver, call: Node, place: int, nodes: list[Node]) -> None:
        operands = _operands(call)
        leaves: dict[Node, Node] = {}
        for node in nodes:
            leaves |= {
                x: self._copy_of(x, node) for x in node.all_input_nodes if x not in nodes and x not in leaves
            }
        for body in self._bodies[call]:
            graph, placeholders, copies = body.module.graph, _placeholders(body), dict[Node, Node]()
            with graph.inserting_before(placeholders[-1].next):
                for leaf, given in leaves.items():
                    copies[leaf] = graph.placeholder(f"{leaf.name}_of_mask_{place}")
                    annotate_new(copies[leaf], fake_of(given))
                for node in nodes:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
            placeholders[place].replace_all_uses_with(mask := copies[operands[place]])
            self._moves.setdefault(body, []).append(
                _Move(placeholders[place], {x: copies[x] for x in nodes}, mask)
            )
            body.changed()
        set_operands_of_body(call, [*operands, *leaves.values()])
        outer.changed(call)

    def _copy_of(self, leaf: Node, reader: Node) -> Node:
        """A checkpoint saves what it takes, and the caller may refill its own tensor before the backward."""
        fake = fake_of(leaf)
        if isinstance(fake, Tensor) and (leaf, reader) not in self._copied:
            with reader.graph.inserting_before(reader), fake.fake_mode:  # type: ignore[attr-defined]
                self._copied[leaf, reader] = reader.graph.call_function(
                    torch.ops.fxfuse.snapshot.default, (leaf,)
                )
                annotate_new(self._copied[leaf, reader], snapshot(fake))
        return self._copied.get((leaf, reader), leaf)

    def _drop_unused_operands(self, outer: Driver, call: Node) -> None:
        operands, bodies = _operands(call), self._bodies[call]
        moved = {move.placeholder for body in bodies for move in self._moves[body]}
        for place, own in reversed(list(enumerate(zip(*map(_placeholders, bodies))))):
            is_ours = own[0] in moved or operands[place] in self._copied.values()
            if is_ours and not any(x.users for x in own):
                del operands[place]
                for placeholder in own:
                    placeholder.graph.erase_node(placeholder)
        for body in bodies:
            body.changed()
        set_operands_of_body(call, operands)
        outer.changed(call)


def _operands(call: Node) -> list[Node]:
    return list(operands_of_body(call) or ())


def _placeholders(body: Driver) -> list[Node]:
    return [node for node in body.module.graph.nodes if node.op == "placeholder"]


def _count(driver: Driver, value: Value) -> float:
    return driver.symbols.example(product(value.shape)) or math.inf


def _can_be_repeated(outer: Driver, node: Node, call: Node, small: float) -> bool:
    """A small tensor of floats may have been dear to compute, so it is passed in instead."""
    flow = outer.flow
    values, ops = flow.values[node], flow.ops_of(node)
    is_pure = flow.is_removable(node) and all(x.name for x in ops)
    is_own = all(x.storage.values[0].op is not None and not x.fake.requires_grad for x in values)
    is_data = any(x.is_inexact and x.ndim and _count(outer, x) <= small for x in values)
    if not (is_pure and is_own and (ops or values)) or (is_data and any(x.reads for x in ops)):
        return False
    return flow.modes[node].autocast == flow.modes[call].autocast


def _can_be_passed(outer: Driver, node: Node, small: float) -> bool:
    is_small = all(_count(outer, x) <= small and not x.fake.requires_grad for x in outer.flow.values[node])
    writes = any(x.written for x in outer.flow.ops_of(node))
    return is_small and not writes and isinstance(fake_of(node), (Tensor, torch.SymInt))


def _move_back_if_built(body: Driver, move: _Move) -> None:
    own = set(move.copies.values())
    if move.mask in body.module.graph.nodes:
        move.mask.replace_all_uses_with(move.placeholder, lambda user: user not in own)
        body.changed(*move.placeholder.users)
    body.remove_dead_code()

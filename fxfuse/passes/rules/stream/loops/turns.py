"""Proves that some values are made by one body, from slices that tile an axis and from what they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fxfuse.internals.aten import name_of_operator, out_of_place, pure_operator
from fxfuse.internals.fakes import known_scalar
from fxfuse.internals.symbols import expression_of
from fxfuse.ir.findings import Decline
from fxfuse.ir.program import Program, mapped
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.stream.attention.design import BLOCKS
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.rules.stream.loops.checkpoints import Unwrapped, drawing_at_random
from fxfuse.passes.rules.stream.loops.slices import (
    Differ,
    Tiling,
    TurnAxis,
    is_whole_view,
    require_alike,
    slice_of,
)
from fxfuse.passes.rules.stream.signatures import Form, can_be_stored, is_plain
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.site import describe

Column = tuple[Version, ...]  # one value of the body, as each turn has it
NESTED_STREAM = "fxfuse::stream"
EMPTIES = ("empty", "empty_like", "new_empty")
_WITH_POSITIONS = ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge")
_LONGEST_INVARIANT = 8


class Input(NamedTuple):
    version: Version
    tiling: Tiling | None = None  # None if every turn reads all of it


class Turns:
    """Raises `Differ` if they are not alike, and `Decline` for an op that no stream can run."""

    def __init__(self, unwrapped: Unwrapped, results: Sequence[Column], has_grad: bool) -> None:
        self.unwrapped, self.facts, self._has_grad = unwrapped, Facts(unwrapped.graph.sweep.symbols), has_grad
        self.made: dict[Column, list[Column]] = {}  # with its operands
        self.inputs: dict[Column, Input] = {}
        self.crossed: set[Version] = set()  # on the later side of a checkpoint's border
        self.results = [self._earliest(x) for x in results]
        pending = list(self.results)
        while pending:
            column = pending.pop()
            if column in self.made or column in self.inputs:
                continue
            if given := self._as_input(column):
                self.inputs[column] = given
                continue
            self._require_one_op(column)
            self.made[column] = self._operands(column)
            pending += self.made[column]
        draws = [x for each in self.made for x in each if x.op and x.op.name == "dropout" and not x.part]
        if len(set(draws)) < len(draws):  # two turns read one mask, and each would draw its own
            raise Differ(0)
        self.axis = self._axis(len(results[0]))
        self.turn_of = {x: turn for each in self.made for turn, x in enumerate(each) if not x.is_view}

    def in_order(self) -> list[Column]:
        """As the first turn makes them."""

        def when(column: Column) -> tuple[int, ...]:
            version, call = column[0], self.unwrapped.call_around(column[0])
            return (call.time, 1, version.time, version.serial) if call else (version.time, 0, version.serial)

        return sorted(self.made, key=when)

    def _earliest(self, column: Column) -> Column:
        while len(set(column)) > 1 and any(earlier := [self.unwrapped.across(x) for x in column]):
            require_alike([x is None for x in earlier])
            self.crossed.update(column)
            column = tuple(filter(None, earlier))
        return column

    def _operands(self, column: Column) -> list[Column]:
        return [self._earliest(x) for x in zip(*(version.operands for version in column))]

    def _as_input(self, column: Column) -> Input | None:
        first, graph = column[0], self.unwrapped.graph_of(column[0])
        if len(set(column)) == 1 or (first.is_view and self._is_invariant(column)):
            is_broadcast = graph.count(first) > graph.count(first.base)  # as an input, it would be built
            return None if is_broadcast and graph.signature(first) else Input(first)
        slices = [slice_of(x.value, self.facts) if x.is_view else None for x in column]
        if not (slices[0] and slices[1]) or slices[0].start == slices[1].start:
            return None
        require_alike([(x.op and x.op.mode.grad, bool(y)) for x, y in zip(column, slices)])
        tiling, (sources,) = Tiling.of(slices), self._operands(column)
        while len(set(sources)) > 1 and all(map(self._is_idle_view, sources)):
            (sources,) = self._operands(sources)
        require_alike([x is sources[0] or self._is_invariant((sources[0], x)) for x in sources])
        if not all(map(self._keeps_gradient, column)):
            raise Differ(0)
        return Input(sources[0], tiling)

    def _is_idle_view(self, version: Version) -> bool:
        return version.is_view and is_whole_view(version.value) and self._keeps_gradient(version)

    def _keeps_gradient(self, version: Version) -> bool:
        """Whether nothing changes if the gradient goes around it. A hook on it would miss that."""
        op, value = version.op, version.value
        if not (self._has_grad and value.is_inexact and self.unwrapped.graph.may_have_gradient(version)):
            return True
        return bool(op and op.mode.grad) and not value.escapes

    def _is_invariant(self, column: Column, depth: int = _LONGEST_INVARIANT) -> bool:
        """Whether each turn makes the same tensor anew, as `weight.T`. The first one's then serves all."""
        if len(set(column)) == 1:
            return True
        for version in column:
            op, flow = version.op, self.unwrapped.graph.flow
            if not (depth and op and op.name not in ("", "literal", *EMPTIES) and flow.is_removable(op.node)):
                return False
            is_own = self.unwrapped.call_around(version) or version.value.escapes or version.part
            if is_own or version.absorbed or description(version) != description(column[0]):
                return False
        return all(self._is_invariant(x, depth - 1) for x in zip(*(version.operands for version in column)))

    def _require_one_op(self, column: Column) -> None:
        first = column[0]
        require_alike([_kind(x) for x in column])
        if first.op is None:
            raise Differ(0)
        if first.op.name == NESTED_STREAM and _runs_as_torchs_kernel(first.op):
            raise Differ(0)
        require_alike([x.value.shape for x in column], but_last=True)
        self._require_a_step(column, first.op)
        graph = self.unwrapped.graph_of(first)
        signature, counter = graph.signature(first), counting_argument(first)
        self.facts.adopt(graph.facts[first])
        if first.part:
            require_alike([x.part and x.part.op and (arguments(x.part.op), x.part.slot) for x in column])
        elif first.op.name == "literal":
            require_alike([repr(known_scalar(x.value.fake)) for x in column])
        elif signature and signature.form in (Form.RESHAPE, Form.MOVE) or first.op.name in EMPTIES:
            require_alike([arguments(x.op, only=("fill_value", "value", "src")) for x in column])
        else:
            others = [x for x in first.op.args if x != counter and (first.op.name, x) != ("arange", "end")]
            require_alike([arguments(x.op, others) for x in column], but_last=True)

    def _require_a_step(self, column: Column, op: Op) -> None:
        version = column[0]
        graph = self.unwrapped.graph_of(version)
        is_fresh_draw = op.name == "dropout" and not graph.has_eagers_numbers and graph.signature(version)
        is_pure = op.name and (graph.flow.is_removable(op.node) or is_fresh_draw)
        if op.name and not is_pure and torch.Tag.nondeterministic_seeded in op.target.tags:
            raise drawing_at_random(op)
        for size in version.value.shape:
            self.facts.example(size)
        if not (
            is_pure and all(map(is_plain, column)) and _has_a_step(version, op, graph.signature(version))
        ):
            raise Decline(f"{describe(op)} cannot run in a stream, so its loop stays unrolled", op)

    def _axis(self, turns: int) -> TurnAxis:
        lengths = [(x.tiling.first.length, x.tiling.last.length) for x in self.inputs.values() if x.tiling]
        ranges = (x for x in self.made if x[0].op and x[0].op.name == "arange" and counting_argument(x[0]))
        lengths += [(*x[0].value.shape, *x[-1].value.shape) for x in ranges]
        if not lengths:
            raise Differ(0)
        return TurnAxis.of(turns, *next((x for x in lengths if x[0] != x[1]), lengths[0]))


def counting_argument(version: Version) -> str | None:
    """The one whole number that may count along with the turns, as the start of `arange(start, stop)`."""
    op = version.op
    if op is None or version.part:
        return None
    if op.name in _WITH_POSITIONS and isinstance(op.first, Value) and op.first.ndim:
        name = "other" if op.first.dtype in (torch.int32, torch.int64) else ""
    else:
        name = {"arange": "start", "tril": "diagonal", "triu": "diagonal"}.get(op.name, "")
    return name if type(op.args.get(name)) is int else None


def _runs_as_torchs_kernel(stream: Op) -> bool:
    """Such an attention stays in the graph, where SDPA or FlexAttention will take its place."""
    attention = Program.from_text(stream["program"]).attention
    return attention is not None and attention.kernel != BLOCKS


def _has_a_step(version: Version, op: Op, signature: Any) -> bool:
    if op.name == "literal":
        return known_scalar(version.value.fake) is not None
    if op.name == "arange":
        is_exact = not version.value.is_inexact or version.value.dtype.itemsize >= 4
        return is_exact and all(type(op.args.get(name, 0)) is int for name in ("start", "step"))
    if op.name == "as_strided" or (version.is_view or version.part) and not signature:
        return False  # a block may have other strides than the turn's tensor had
    if op.name in EMPTIES or signature and (version.part or signature.form in (Form.RESHAPE, Form.MOVE)):
        return True
    target = out_of_place(op.target)
    is_pure = target and len(op.written) < 2 and pure_operator(name_of_operator(target))
    return bool(is_pure) and can_be_stored(op) and op.args.get("out") is None


def _kind(version: Version) -> object:
    op, value, part = version.op, version.value, version.part
    if op is None:
        return version
    how = op.target, op.mode, version.is_view, bool(version.absorbed), part and part.op and part.op.target
    return *how, len(version.operands), value.slot, value.dtype, value.fake.device


def arguments(op: Op | None, only: Sequence[str] | None = None) -> str:
    """As text, since 1 is not 1.0 here."""
    assert op is not None
    given = {name: x for name, x in op.args.items() if only is None or name in only}
    return repr(mapped(lambda x: Value if isinstance(x, Value) else expression_of(x), given))


def description(version: Version) -> object:
    return _kind(version), version.value.shape, arguments(version.op)

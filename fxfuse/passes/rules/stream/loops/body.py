"""Writes the steps of one turn. What differs in a shorter last turn must follow from its length."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.fakes import known_scalar
from fxfuse.internals.symbols import expression_of, size_of
from fxfuse.ir.cuts import WHOLE, Cut
from fxfuse.ir.program import Count, Ref
from fxfuse.ir.values import Op, Value
from fxfuse.passes.edit.dropout import drawn_seeds
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.writer import Writer, multiplied
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.rules.stream.bodies import Piece
from fxfuse.passes.rules.stream.calls import Calls
from fxfuse.passes.rules.stream.loops.slices import Differ, require_alike
from fxfuse.passes.rules.stream.loops.turns import EMPTIES, Column, Input, Turns, counting_argument
from fxfuse.passes.rules.stream.signatures import Form
from fxfuse.passes.rules.stream.versions import Version


class TurnSteps(Calls):
    def __init__(self, turns: Turns, device: torch.device) -> None:
        super().__init__(Writer([turns.axis.length], turns.facts, device))
        self.turns, self.axis = turns, turns.axis
        self.versions: dict[object, Version] = {}  # by the writer's key for each input
        self._shapes: dict[Version, list[Count]] = {}
        self._refs = {column: self._read(column, given) for column, given in turns.inputs.items()}
        for column in turns.in_order():
            self._shapes[column[0]] = self.shape_of(column)
            self._refs[column] = self._made(column, [self._refs[x] for x in turns.made[column]])

    def __getitem__(self, column: Column) -> Ref:
        return self._refs[column]

    def shape(self, piece: Piece) -> list[Count]:
        return self._shapes[piece.version]

    def shape_of(self, column: Column) -> list[Count]:
        first, last = column[0].value.shape, column[-1].value.shape
        if len(first) != len(last):
            raise Differ(len(column) - 1)
        return [self.axis.count(self.writer, *sizes) for sizes in zip(first, last)]

    def _read(self, column: Column, given: Input) -> Ref:
        version, tiling, shape = given.version, given.tiling, given.version.value.shape
        key = version, tiling and (tiling.first.dim, tiling.first.start, tiling.length)

        def tensor(emit: Emitter) -> Tensor:
            whole = emit.tensor(version.value, version.time)
            whole = whole.detach() if version.is_view and version.op and not version.op.mode.grad else whole
            return tiling.within(emit, whole) if tiling else whole

        self.versions[key] = version
        if tiling is None:
            return self.writer.read(key, tensor, shape, WHOLE)
        dim = tiling.first.dim
        window = frozenset([self.axis.cut(dim, tiling.first.length, tiling.last.length)])
        block = self.writer.read(key, tensor, replaced(shape, dim, tiling.length), window)
        if tiling.first.drops_dim:
            return self.writer.step("reshape", x=block, shape=self.shape_of(column))
        return block

    def _made(self, column: Column, operands: list[Any]) -> Ref:
        version, writer = column[0], self.writer
        op, piece = version.op, Piece(version, WHOLE)
        assert op is not None
        if version.value.fake.device != writer.device and op.name != "literal":
            raise Differ(0)
        signature = self.turns.unwrapped.graph_of(version).signature(version)
        if signature and signature.form is not Form.REPEAT:
            needed = [None if labels is None else x for x, labels in zip(operands, signature.operands)]
            if ref := self.rearranged(piece, signature, needed):
                return ref
        if op.name in ("literal", *EMPTIES):
            return self.full(piece, known_scalar(version.value.fake) if op.name == "literal" else 0)
        counter = counting_argument(version)
        position = self._position([x.op[counter] for x in column if x.op]) if counter else None
        if op.name == "arange":
            require_alike([x.op and x.op.args.get("step") for x in column])
            return self._range(piece, op, position or op.args.get("start", 0))
        changed = self._scaled_arguments(op, column[-1], counter if position else None)
        if position:
            return self._with_position(piece, op, operands[0], position)
        if op.name == "dropout":
            return self._dropout(piece, op, operands[0])
        if version.absorbed:
            operands[0] = self.absorbed(op, operands[0])
        return self.call(piece, operands, **changed)

    def _scaled_arguments(self, op: Op, last: Version, skipped: str | None) -> dict[str, Any]:
        """Those that the last turn gives otherwise."""
        other, changed = last.op, {}
        assert other is not None
        for name in (x for x in op.args if x != skipped):
            full, short = (x if isinstance(x, (list, tuple)) else [x] for x in (op[name], other[name]))
            if len(full) != len(short):
                raise Differ(self.axis.turns - 1)
            entries = list(map(self._scaled, full, short))
            if any(isinstance(x, Count) for x in entries):
                changed[name] = entries if isinstance(op[name], (list, tuple)) else entries[0]
        return changed

    def _scaled(self, given: Any, last: Any) -> Any:
        if isinstance(given, Value) and isinstance(last, Value):
            return given
        if repr(expression_of(given)) == repr(expression_of(last)):
            return given
        if not all(type(x) in (int, torch.SymInt) for x in (given, last)):
            raise Differ(self.axis.turns - 1)
        return self.axis.count(self.writer, size_of(given), size_of(last))

    def _block_edge(self, index: int) -> Ref:
        """The block's first or last position along the axis."""
        length = self.axis.length
        positions = self.writer.positions([length], frozenset([Cut(0, 0, 1, length)]), 0)
        return self.writer.step("aten::select.int", None, False, self=positions, dim=0, index=index)

    def _position(self, numbers: list[Any]) -> Ref | None:
        """A number that grows with the start of the turn, or with its end. None if it stays as it is."""
        require_alike([type(x) for x in numbers])
        first, axis = numbers[0], self.axis
        stride = numbers[1] - first
        require_alike([x - turn * stride for turn, x in enumerate(numbers)], but_last=True)
        rate, rest = divmod(stride, axis.step)
        lag = first + (axis.turns - 1) * stride - numbers[-1]
        if rest or lag not in (0, rate * (axis.step - axis.last_step)):
            raise Differ(axis.turns - 1)
        if not stride:
            return None
        scaled = self.writer.step("mul", factors=[self._block_edge(-1 if lag else 0), rate])
        return self.writer.step("add", terms=[scaled, first - rate * (axis.step - 1) * bool(lag)])

    def _counter(self, size: Count) -> Ref:
        return self.writer.step("arange", size=size, device=self.writer.device)

    def _range(self, piece: Piece, op: Op, start: Ref | int) -> Ref:
        steps = self.writer.step("mul", factors=[self._counter(*self.shape(piece)), op.args.get("step", 1)])
        return self.cast(self.writer.step("add", terms=[steps, start]), piece.version.value.dtype, False)

    def _with_position(self, piece: Piece, op: Op, x: Ref, position: Ref) -> Ref:
        if op.name not in ("tril", "triu"):
            alpha = {"alpha": op["alpha"]} if "alpha" in op.args else {}
            ref = self.writer.step(f"aten::{op.name}.Tensor", None, False, self=x, other=position, **alpha)
            return self.cast(ref, piece.version.value.dtype, False)
        rows, columns = map(self._counter, self.shape(piece)[-2:])
        rows = self.writer.step("add", terms=[rows, position])
        given = {"x": x, "rows": rows, "columns": columns, "diagonal": 0, "upper": op.name == "triu"}
        return self.writer.step("triangle", None, op.mode.grad, **given)

    def _dropout(self, piece: Piece, op: Op, x: Ref) -> Ref:
        """Each turn hashes seeds of its own with each element's position."""
        writer, p, shape, length = (
            self.writer,
            self.writer.number(op["p"]),
            self.shape(piece),
            self.axis.length,
        )
        window = frozenset([Cut(0, 0, 1, length)])
        seeds = writer.read(op, lambda _: drawn_seeds(writer.device, length), [length, 2], window)
        seeds = writer.step("aten::select.int", None, False, self=seeds, dim=0, index=0)
        positions = [self._counter(multiplied(*shape))]
        survivors = writer.step("survivors", None, False, seeds=seeds, positions=positions, p=p)
        survivors = writer.step("reshape", None, False, x=survivors, shape=shape)
        return writer.step("dropout", None, op.mode.grad, x=x, survivors=survivors, p=p)

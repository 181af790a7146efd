"""Writes the steps that make each piece of a body."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from fxfuse.ir.cuts import WHOLE
from fxfuse.ir.program import Count, Ref
from fxfuse.ir.values import Op
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.writer import Writer
from fxfuse.passes.rules.stream.bodies import Body, Piece
from fxfuse.passes.rules.stream.calls import Calls
from fxfuse.passes.rules.stream.signatures import BY_POSITION, Form, Signature
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.rules.stream.windows import spread_windows

_MOST_FOR_DIRECT_DISTANCES = 25  # `cdist` takes a matmul for more points than this
_ALWAYS_BY_MATMUL, _NEVER_BY_MATMUL = 1, 2


class Steps(Calls):
    """`now` is when the stream runs. `drawn` must have each dropout's numbers before the inputs are read."""

    def __init__(self, body: Body, writer: Writer, now: int) -> None:
        super().__init__(writer)
        self.body, self._now = body, now
        self.drawn: dict[Op, Tensor] = {}
        self._refs: dict[Piece, Ref] = {}
        self._first_reads: dict[Version, int] = {}
        for version in (x.version for x in body.made):
            for operand in version.operands:
                assert version.op is not None
                time = max(version.op.time, operand.time)
                self._first_reads[operand] = min(self._first_reads.get(operand, time), time)

    def whole(self, emit: Emitter, version: Version) -> Tensor:
        tensor = emit.tensor(version.value, min(self._first_reads[version], self._now))
        return tensor.detach() if version.is_view and version.op and not version.op.mode.grad else tensor

    def of(self, piece: Piece) -> Ref:
        if piece not in self._refs:
            self._refs[piece] = self._made(piece) if piece in self.body.made else self._read(piece)
        return self._refs[piece]

    def operands(self, piece: Piece) -> list[Any]:
        return [x and (self._read(x) if x in self.body.inputs else self.of(x)) for x in self.body.made[piece]]

    def shape(self, piece: Piece) -> list[Count]:
        return self.writer.block_shape(piece.version.value.shape, piece.window)

    def positions(self, piece: Piece, dim: int) -> Ref:
        return self.writer.positions(piece.version.value.shape, piece.window, dim)

    def _read(self, piece: Piece) -> Ref:
        version = piece.version
        return self.writer.read(
            version, lambda emit: self.whole(emit, version), version.value.shape, piece.window
        )

    def _made(self, piece: Piece) -> Ref:
        (version, window), writer = piece, self.writer
        op, signature, operands = version.op, self.body.graph.signature(version), self.operands(piece)
        assert op is not None and signature is not None
        writer.facts.adopt(self.body.graph.facts[version])
        if (dim := self.body.narrowed.get(piece)) is not None:
            index = self.positions(piece, dim)
            return writer.step("aten::index_select.default", self=operands[0], dim=dim, index=index)
        if signature.form is Form.REPEAT:
            operands = [self._repeated(piece, signature, operands[0])]
        if ref := self.rearranged(piece, signature, operands):
            return ref
        if signature.shift and any(cut.dim == signature.shift[0] for cut in window):
            return operands[0] if op.mode.grad else self.cast(operands[0], version.value.dtype, grad=False)
        if op.name in BY_POSITION:
            return self._by_position(piece, op, operands)
        if op.name == "dropout":
            return self._dropout(piece, op, operands[0])
        for slot, label in signature.counters:
            size = self.shape(piece)[label]
            counter = writer.step("arange", size=size, device=writer.device)
            shape = [size if x == label else Count(1) for x in signature.operands[slot] or ()]
            operands[slot] = writer.step("reshape", x=counter, shape=shape)
        if op.name in ("amax", "amin") and op.first.dtype.itemsize == 2 and self.body.graph.trains(version):
            given = {"dims": self.dims(op), "largest": op.name == "amax", "shape": self.shape(piece)}
            return writer.step("extreme", x=operands[0], **given)
        if version.absorbed:
            operands[0] = self.absorbed(op, operands[0])
        if op.name == "cdist" and not op["compute_mode"]:  # a short block must not choose another formula
            is_long = any(
                writer.facts.not_negative(x.shape[-2] - _MOST_FOR_DIRECT_DISTANCES - 1) for x in op.reads
            )
            return self.call(piece, operands, compute_mode=_ALWAYS_BY_MATMUL if is_long else _NEVER_BY_MATMUL)
        return self.call(piece, operands)

    def _by_position(self, piece: Piece, op: Op, operands: list[Ref]) -> Ref:
        rank, x = piece.version.value.ndim, operands[0] if operands else self.full(piece, 0)
        given = {"x": x, "rows": self.positions(piece, rank - 2), "columns": self.positions(piece, rank - 1)}
        if op.name in ("tril", "triu"):
            given |= {"diagonal": op["diagonal"], "upper": op.name == "triu"}  # type: ignore[dict-item]
            return self.writer.step("triangle", None, op.mode.grad, **given)
        return self.writer.step(
            "fill_diagonal", None, op.mode.grad, **given, value=op.args.get("fill_value", 1)
        )

    def _repeated(self, piece: Piece, signature: Signature, source: Ref) -> Ref:
        windows = spread_windows(signature, piece.window)
        assert windows is not None
        before, after = map(self.writer.block_shape, signature.spread, windows)
        return self.writer.step("expand", x=self.writer.step("reshape", x=source, shape=before), shape=after)

    def _dropout(self, piece: Piece, op: Op, source: Ref) -> Ref:
        writer, shape, p = self.writer, piece.version.value.shape, self.writer.number(op["p"])
        if self.body.graph.has_eagers_numbers:
            survivors = writer.read(op, lambda _: self.drawn[op], shape, piece.window)
        else:
            seeds = writer.read(op, lambda _: self.drawn[op], [2], WHOLE)
            positions = [self.positions(piece, dim) for dim in range(len(shape))]
            survivors = writer.step("survivors", None, False, seeds=seeds, positions=positions, p=p)
        return writer.step("dropout", None, op.mode.grad, x=source, survivors=survivors, p=p)

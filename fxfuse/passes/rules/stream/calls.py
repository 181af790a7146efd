"""Writes one op of the graph as steps of a program, given the steps that make its operands."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuse.internals.aten import gives_several, name_of_operator, out_of_place
from fxfuse.internals.symbols import size_of
from fxfuse.ir.program import Count, Ref, mapped
from fxfuse.ir.values import Op, Value
from fxfuse.passes.edit.writer import Writer
from fxfuse.passes.flow.recording import read_arguments
from fxfuse.passes.rules.stream.bodies import Piece
from fxfuse.passes.rules.stream.signatures import Form, Signature


class Calls(ABC):
    def __init__(self, writer: Writer) -> None:
        self.writer = writer

    @abstractmethod
    def shape(self, piece: Piece) -> list[Count]:
        """Within one block."""

    def dims(self, op: Op) -> list[int]:
        """Those of its first operand that it reduces."""
        rank, given = op.first.ndim, op.args.get("dim")
        given = given if isinstance(given, (list, tuple)) else [] if given is None else [given]
        return sorted({self.writer.facts.pin(size_of(dim)) % rank for dim in given}) or list(range(rank))

    def call(self, piece: Piece, operands: Sequence[Any], **changed: Any) -> Ref:
        """The piece's own op, on these operands."""
        op, value, given = piece.version.op, piece.version.value, iter(operands)
        assert op is not None
        args = (
            op.args
            | mapped(lambda x: next(given) if isinstance(x, Value) else x, read_arguments(op))
            | changed
        )
        writes = bool(op.written)
        autocast = None if writes else op.mode.autocast_dtype(value.fake.device)
        grad = op.mode.grad and op.name != "detach" and any(x.is_inexact for x in (*op.results, *op.written))
        ref = self.writer.step(name_of_operator(out_of_place(op.target)), autocast, grad, **args)
        if gives_several(op.target):
            ref = replace(ref, slot=value.slot)
        return self.cast(ref, value.dtype) if writes or (grad and not value.is_inexact) else ref

    def cast(self, ref: Ref, dtype: torch.dtype, grad: bool = True) -> Ref:
        grad = grad and (dtype.is_floating_point or dtype.is_complex)
        return self.writer.step("cast", None, grad, x=ref, dtype=dtype, device=self.writer.device)

    def full(self, piece: Piece, value: Any) -> Ref:
        dtype, device = piece.version.value.dtype, self.writer.device
        return self.writer.step("full", shape=self.shape(piece), value=value, dtype=dtype, device=device)

    def rearranged(self, piece: Piece, signature: Signature, operands: Sequence[Any]) -> Ref | None:
        """A reshape, a write through a view, a cast, a broadcast or a fill. None for any other op."""
        version, writer, op = piece.version, self.writer, piece.version.op
        assert op is not None
        if signature.form in (Form.RESHAPE, Form.REPEAT):
            return writer.step("reshape", None, op.mode.grad, x=operands[-1], shape=self.shape(piece))
        if version.part:
            return self._written(version.part, *operands)
        if signature.form is Form.MOVE:
            moved = self._moved(piece, op, [x for x in operands[bool(op.written) :] if x])
            if not (op.written and operands[0]):
                return moved
            return writer.step(
                "write", whole=operands[0], part=moved, view="aten::alias.default", args={}, slot=None
            )
        return None

    def absorbed(self, pick: Op, scores: Ref) -> Ref:
        """The `log_softmax` that counts as part of a `gather`."""
        args = {"self": scores, "dim": pick["dim"], "dtype": None}
        return self.writer.step("aten::log_softmax.int", None, pick.mode.grad, **args)

    def _written(self, part: Value, before: Ref, new: Ref) -> Ref:
        view = part.op
        assert view is not None
        args = {name: x for name, x in view.args.items() if name != "self"}
        slot = part.slot if gives_several(view.target) else None
        return self.writer.step(
            "write", whole=before, part=new, view=name_of_operator(view.target), args=args, slot=slot
        )

    def _moved(self, piece: Piece, op: Op, sources: list[Ref]) -> Ref:
        if not sources:
            given = (op[name] for name in ("fill_value", "value", "src") if name in op.args)
            return self.full(piece, next(given, int("ones" in op.name)))
        cast = self.cast(sources[0], piece.version.value.dtype, op.mode.grad)
        return self.writer.step("expand", x=cast, shape=self.shape(piece))

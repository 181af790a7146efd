"""Writes each result of a stream: what the blocks combine, and what finishes it after the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.symbols import size_of
from fxfuse.ir.cuts import Window
from fxfuse.ir.program import Count, Place, Ref
from fxfuse.ir.sizes import Size, product
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.stream.combiners import finite_or_zero
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.layout import memory_order
from fxfuse.passes.lift.batched import ELEMENTWISE_LOSSES
from fxfuse.passes.lift.reductions import NOT_REDUCED, SUMMED
from fxfuse.passes.rules.stream.bodies import Piece
from fxfuse.passes.rules.stream.reductions import PRODUCTS, SCATTER_ADDS, is_reduced, norm_order
from fxfuse.passes.rules.stream.results import combiner_of
from fxfuse.passes.rules.stream.steps import Steps

Parts = Sequence[Sequence[Tensor]]  # of each result of the program
Finish = Callable[[Emitter, Parts], Tensor]  # its elements, in any shape and dtype


class Ending:
    """Of one result."""

    def __init__(self, steps: Steps, piece: Piece) -> None:
        assert piece.version.op is not None
        self.steps, self.writer, self.piece = steps, steps.writer, piece
        self.op: Op = piece.version.op
        self.value, self.wide = piece.version.value, _wide(piece.version.value.dtype)
        self.combiner = combiner_of(steps.body.graph, *piece)
        self.pieces: list[Any] = steps.body.made[piece]
        self.writer.facts.adopt(steps.body.graph.facts[piece.version])

    def written(self) -> Finish:
        if self.combiner == "sum" and not is_reduced(*self.piece):
            return self._as_it_is(self.steps.of(self.piece), self.value.dtype)
        self.operands = self.steps.operands(self.piece)
        if not self.op.mode.grad:
            pairs = zip(self.operands, self.pieces)
            self.operands = [x and self.steps.cast(x, y.version.value.dtype, grad=False) for x, y in pairs]
        return self._reduced()

    def _reduced(self) -> Finish:
        name = self.op.name
        if name in PRODUCTS:
            return self._as_it_is(self.steps.call(self.piece, self.operands), self.wide)
        if name in SCATTER_ADDS:
            return self._scattered()
        if name == "gather":
            return self._picked()
        if self.combiner == "sum":
            return self._summed()
        return self._log_sum() if self.combiner == "logsumexp" else self._chosen()

    @property
    def dims(self) -> list[int]:
        return self.steps.dims(self.op)

    def place_without(self, dims: Sequence[int], size: Size = 1) -> Place:
        """The first operand's, with this size for each of the dims."""
        shape = [size if dim in dims else x for dim, x in enumerate(self.op.first.shape)]
        window: Window = frozenset(cut for cut in self.pieces[0].window if cut.dim not in dims)
        return self.writer.place(shape, window)

    def total(self, x: Ref, dims: Sequence[int], dtype: torch.dtype) -> int:
        """The result that sums something in the first operand's shape."""
        summed = self.writer.step("sum", x=x, dims=list(dims), dtype=dtype)
        return self.writer.result("sum", summed, self.place_without(dims), dtype)

    def exp_sum(self, dims: Sequence[int]) -> int:
        return self.writer.result(
            "logsumexp", self.operands[0], self.place_without(dims), self.wide, self.wide, dims=dims
        )

    def _as_it_is(self, ref: Ref, dtype: torch.dtype) -> Finish:
        place = self.writer.place(self.value.shape, self.piece.window)
        order = memory_order(self.value.fake, self.steps.body.graph.sweep.symbols)
        number = self.writer.result("sum", ref, place, dtype, order=order)
        return lambda emit, parts: parts[number][0]

    def _scattered(self) -> Finish:
        zeros, (_, index, source) = self.steps.full(self.piece, 0), self.operands
        if self.op.name == "index_add":
            source = (
                self.writer.step("mul", factors=[source, self.op["alpha"]])
                if self.op["alpha"] != 1
                else source
            )
            ref = self.steps.call(self.piece, [zeros, index, source], alpha=1)
        elif self.op.name == "index_put":
            ref = self.steps.call(self.piece, [zeros, index, source])
        else:
            ref = self.writer.step(
                "aten::scatter_add.default", self=zeros, dim=self.op["dim"], index=index, src=source
            )
        added, before = self._as_it_is(ref, self.wide), self.piece.version.operands[0]
        if before.op and before.op.name in ("zeros", "zeros_like", "new_zeros"):
            return added

        def finish(emit: Emitter, parts: Parts) -> Tensor:
            base = self.steps.whole(emit, before)
            return added(emit, parts) + (base if self.op.mode.grad else base.detach())

        return finish

    def _summed(self) -> Finish:
        op, x, dtype, dims = self.op, self.operands[0], self.wide, self.dims
        is_mean, order = op.name == "mean", norm_order(op)
        if op.name in ELEMENTWISE_LOSSES:
            x, is_mean = (
                self.steps.call(self.piece, self.operands, reduction=NOT_REDUCED),
                op["reduction"] != SUMMED,
            )
        elif op.name in ("any", "all", "count_nonzero"):
            x = self.writer.step(
                f"aten::{'eq' if op.name == 'all' else 'ne'}.Scalar", None, False, self=x, other=0
            )
            dtype = torch.int64
        elif order == 2:
            x = self.writer.step("mul", factors=[self.steps.cast(x, dtype)] * 2)
        elif order == 1:
            x = self.writer.step("aten::abs.default", self=x)
        number, count = self.total(x, dims, dtype), product(op.first.shape[dim] for dim in dims)

        def finish(emit: Emitter, parts: Parts) -> Tensor:
            total = parts[number][0]
            if order == 2:  # its gradient at zero is zero
                return total.masked_fill(total == 0, 1).sqrt().masked_fill(total == 0, 0)
            if op.name in ("any", "all"):
                return total == 0 if op.name == "all" else total != 0
            return total / emit.size(count) if is_mean else total

        return finish

    def picks(self, index: Ref, dim: int) -> Ref:
        positions = self.steps.positions(self.pieces[0], dim)
        return self.writer.step("pick", x=self.operands[0], index=index, positions=positions, dim=dim)

    def _picked(self) -> Finish:
        (dim,), version = self.dims, self.piece.version
        picked = self._as_it_is(self.picks(self.operands[1], dim), self.wide)
        exp_sum = self.exp_sum([dim]) if version.absorbed else None

        def finish(emit: Emitter, parts: Parts) -> Tensor:
            index = self.steps.whole(emit, version.operands[1])
            assert_within(index, emit.size(self.op.first.shape[dim]), "an index of gather")
            if exp_sum is None:
                return picked(emit, parts)
            return picked(emit, parts) - finite_or_zero(parts[exp_sum][1]) - parts[exp_sum][0].log()

        return finish

    def _log_sum(self) -> Finish:
        number = self.exp_sum(self.dims)
        return lambda emit, parts: parts[number][0].log() + finite_or_zero(parts[number][1])

    def _chosen(self) -> Finish:
        op, source, writer, dims = self.op, self.pieces[0], self.writer, self.dims
        largest, dtypes = bool(op.args.get("largest", "max" in op.name)), [op.first.dtype, torch.int64]
        place, args = self.place_without(dims), dict[str, Any](largest=largest)
        if self.combiner == "amax":
            has_gradient = self.value.is_inexact and self.steps.body.graph.may_train(self.piece.version)
            args |= {"dims": dims, "positions": self._flat_positions(dims) if has_gradient else None}
            dtypes = [
                self.wide if self.value.is_inexact else self.value.dtype,
                *[torch.int64] * 2 * has_gradient,
            ]
        else:
            args |= {"dim": dims[0], "positions": self.steps.positions(source, dims[0])}
        if self.combiner == "topk":
            args["k"] = writer.facts.pin(size_of(op["k"]))
            place = self.place_without(dims, args["k"])
        number = writer.result(self.combiner, self.operands[0], place, *dtypes, **args)
        slot = 1 if op.name.startswith("arg") else self.value.slot
        return lambda emit, parts: parts[number][slot]

    def _flat_positions(self, dims: Sequence[int]) -> Ref:
        source, terms, shape = self.pieces[0], [], self.op.first.shape
        for dim in dims:
            sizes = [
                size if other == dim else Count(1) for other, size in enumerate(self.steps.shape(source))
            ]
            along = self.writer.step("reshape", x=self.steps.positions(source, dim), shape=sizes)
            stride = self.writer.count(product(shape[other] for other in dims if other > dim))
            terms.append(self.writer.step("mul", factors=[along, stride]))
        return self.writer.step("add", terms=terms)


def assert_within(index: Tensor, size: Any, what: str) -> None:
    """No block can tell an index that is out of bounds from one that lies in another block."""
    torch.ops.aten._assert_async.msg(((index >= 0) & (index < size)).all(), f"{what} is out of bounds")


def _wide(dtype: torch.dtype) -> torch.dtype:
    return wide_dtype(dtype) if dtype.is_floating_point else dtype

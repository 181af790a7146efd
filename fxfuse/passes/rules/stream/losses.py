"""Cross-entropy and `nll_loss` across blocks of rows, and cross-entropy across blocks of classes."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fxfuse.ir.program import Count, Ref
from fxfuse.ir.sizes import product
from fxfuse.kernels.stream.combiners import finite_or_zero
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.lift.reductions import NOT_REDUCED, SUMMED
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.rules.stream.endings import Ending, Finish, Parts, assert_within


class ClassLoss(Ending):
    def _reduced(self) -> Finish:
        op = self.op
        self._dim, self._is_soft = min(1, op.first.ndim - 1), op["target"].is_inexact
        self._smoothing = self.writer.number(op.args.get("label_smoothing", 0.0))
        losses = self._across_classes() if self.combiner == "logsumexp" else self._across_rows()

        def finish(emit: Emitter, parts: Parts) -> Tensor:
            if not self._is_soft:
                labels = self.steps.whole(emit, self.piece.version.operands[1])
                counted, classes = (
                    labels.masked_fill(labels == op["ignore_index"], 0),
                    op.first.shape[self._dim],
                )
                assert_within(counted, emit.size(classes), "a target of the loss")
            if op["reduction"] == NOT_REDUCED:
                return losses(emit, parts)
            total = losses(emit, parts).sum()
            if op["reduction"] == SUMMED:
                return total
            if self._is_soft:
                return total / emit.size(product(replaced(op.first.shape, self._dim)))
            # With every label ignored, eager's loss is NaN and its gradients are zero.
            count = self._weights(emit).sum()
            return (total / count.masked_fill(count == 0, 1)).masked_fill(count == 0, math.nan)

        return finish

    def _weights(self, emit: Emitter) -> Tensor:
        """Of each row, by its label."""
        labels, *weights = (self.steps.whole(emit, x) for x in self.piece.version.operands[1:])
        counts = labels != self.op["ignore_index"]
        if not weights:
            return counts.to(self.wide)
        chosen = weights[0].index_select(0, labels.long().masked_fill(~counts, 0).flatten()).view_as(labels)
        return chosen.to(self.wide).masked_fill(~counts, 0)

    def _across_rows(self) -> Finish:
        op, shape = self.op, replaced(self.steps.shape(self.pieces[0]), self._dim, Count(1))
        is_plain = op.name == "cross_entropy_loss" and not (self._is_soft or self._smoothing or op["weight"])
        # On a GPU a second `exp` costs less than the block of fp32 that the first would leave.
        if is_plain and op.first.ndim > 1 and op.first.fake.is_cpu:
            given = {"labels": self.operands[1], "dim": self._dim, "ignored": op["ignore_index"]}
            losses = self.writer.step("label_losses", x=self.operands[0], **given)
        else:
            losses = self.steps.call(self.piece, self.operands, reduction=NOT_REDUCED)
        number = self.total(self.writer.step("reshape", x=losses, shape=shape), range(len(shape)), self.wide)
        return lambda emit, parts: parts[number][0]

    def _across_classes(self) -> Finish:
        """A row's loss is its label's share of `logsumexp - score`, plus every class's share of the same."""
        writer, dim, smoothing = self.writer, self._dim, self._smoothing
        exp_sum, spread = self.exp_sum([dim]), self._spread()
        if not self._is_soft:
            shape = replaced(self.steps.shape(self.pieces[0]), dim, Count(1))
            index = writer.step("reshape", x=self.steps.cast(self.operands[1], torch.int64), shape=shape)
            label_score = writer.result("sum", self.picks(index, dim), self.place_without([dim]), self.wide)

        def losses(emit: Emitter, parts: Parts) -> Tensor:
            top, log_sum = (
                finite_or_zero(parts[exp_sum][1]).squeeze(dim),
                parts[exp_sum][0].log().squeeze(dim),
            )
            if spread:
                shares, scored = (parts[number][0].squeeze(dim) for number in spread)
                of_all = (shares * top - scored + shares * log_sum).to(self.wide)
                if self._is_soft:
                    return of_all
            labels = self.steps.whole(emit, self.piece.version.operands[1]).view_as(top)
            is_ignored = labels == self.op["ignore_index"]
            own = self._weights(emit).view_as(top) * (top - parts[label_score][0].squeeze(dim) + log_sum)
            return (own * (1 - smoothing) + of_all if spread else own).masked_fill(is_ignored, 0)

        return losses

    def _spread(self) -> tuple[int, int] | None:
        """The sums of the classes' shares, and of those times the scores. They cancel, so they are wide."""
        if not (self._is_soft or self._smoothing):
            return None
        writer, dim, shape = self.writer, self._dim, self.steps.shape(self.pieces[0])
        dtype = torch.float64 if self.op.first.dtype.itemsize > 2 else torch.float32
        even = writer.step("full", shape=[], value=self._smoothing, dtype=dtype, device=writer.device)
        shares: Ref = writer.step("aten::div.Scalar", self=even, other=writer.count(self.op.first.shape[dim]))
        if self._is_soft:
            given = writer.step(
                "mul", factors=[self.steps.cast(self.operands[1], dtype), 1 - self._smoothing]
            )
            shares = writer.step("add", terms=[given, shares])
        for weights in self.operands[2:]:
            along = writer.step(
                "reshape",
                x=self.steps.cast(weights, dtype),
                shape=[shape[dim], *[1] * (len(shape) - dim - 1)],
            )
            shares = writer.step("mul", factors=[shares, along])
        shares = writer.step("expand", x=shares, shape=shape)
        scored = writer.step("mul", factors=[shares, self.steps.cast(self.operands[0], dtype)])
        return self.total(shares, [dim], dtype), self.total(scored, [dim], dtype)

"""Windows whose softmax must stay explicit: it runs on the band alone, between the band ops."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.ir.findings import Decline
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element
from fxfuse.kernels.attention.design import softmax_cost
from fxfuse.kernels.band.design import design_for
from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.edit.editor import Build
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.rules.attention.cost import as_written, count_scores
from fxfuse.passes.rules.attention.endings import Attention
from fxfuse.passes.rules.attention.operands import AttentionOperands, Axes, require_views
from fxfuse.passes.rules.attention.scores import Bias, reader_of_weights
from fxfuse.passes.rules.attention.window import WindowMask
from fxfuse.passes.site import Proposal, Site
from fxfuse.planner.cost import Cost, holding, loop_cost
from fxfuse.planner.design import Design

_PASSES = {True: 4, False: 12}  # over the band, by whether Inductor fuses them
_INDEXING_PASSES = 8  # a gather or a scatter takes as long


def with_band_ops(
    site: Site,
    attention: Attention,
    operands: AttentionOperands,
    window: WindowMask,
    biases: list[Bias],
    obstacle: str,
) -> Proposal | None:
    """Dense weights that dropout or other code needs are made at the softmax's own site, from the band."""
    is_dense = attention.drops or attention.values is None or reader_of_weights(site, attention) is not None
    problem = _problem(site, attention, window, biases)
    if problem:
        site.sweep.considered.add(attention.op)
        raise Decline(f"{obstacle}, and {problem}", attention.op)
    weights = attention.weights if is_dense else None
    if weights and (window.blind or not set(weights.axes).isdisjoint(operands.value_depth)):
        return None  # a query with no visible key has weight on every key, and copies have their own dropout
    require_views(site, attention, [*(bias.element for bias in biases), *([weights] if weights else [])])
    first, last = (site.facts.pin(end) for end in (window.band.first, window.band.last))
    banded = _Banded(
        site, operands, window, biases, range(first, last + 1, window.band.step), attention.clears_nan
    )
    before, designs = as_written(site, attention, operands), banded.designs()
    scoring, applying = (design.cost for design in designs)
    build: Build
    if weights:
        before, after = cost_as_written(site, attention.after[-1:]), applying + banded.conversion_cost()
        build, what = functools.partial(banded.applied, weights), "weighted values"
    elif is_dense:
        build, after, what = banded.dense_weights, scoring + banded.conversion_cost(), "weights"
    else:
        site.sweep.considered.add(attention.op)
        build, after, what = banded.attended, scoring + applying, "attention"
    site.require_gain(before, after)
    notes = (f"{obstacle}, so the softmax stays explicit",)
    summary = f"{what} for {window.describe(site)}"
    return Proposal(attention.root, build, summary, designs[0].name, before, after, attention.op, notes)


def _problem(site: Site, attention: Attention, window: WindowMask, biases: list[Bias]) -> str | None:
    if attention.is_sdpa:
        return "only SDPA itself gives its random numbers" if attention.drops else "that is left to SDPA"
    if window.band.first is None or window.band.last is None:
        return "the window is open at one end"
    if biases and any(level.offset != -math.inf for level in window.hidden):
        return "the bias may outweigh a finite mask"
    if window.blind not in (None, "zero", "mean") and site.may_train(site.value):
        return "a query with no visible key would send gradients to every key"
    return None


@dataclass(frozen=True)
class _Banded:
    site: Site
    operands: AttentionOperands
    window: WindowMask
    biases: list[Bias]
    offsets: range
    clears_nan: bool

    def designs(self) -> tuple[Design, Design]:
        """Of the weights and of their product with the values."""
        site, operands = self.site, self.operands
        scores = count_scores(site, operands, len(self.offsets))
        size = scores * max(operands.dtype.itemsize, 4)
        passes = loop_cost(site.machine, size * _PASSES[site.machine.fuses], size) + holding(2 * size)
        found = []
        for apply, depth in enumerate((operands.depth, operands.value_depth)):
            design = design_for(
                site.count(operands.batch + operands.heads + operands.group),
                site.count(operands.queries),
                site.count(operands.keys),
                site.count(depth),
                self.offsets,
                operands.dtype,
                site.machine,
                site.planned_kernels,
                apply=bool(apply),
            )
            cost = design.cost + (Cost() if apply else passes + softmax_cost(site.machine, scores))
            found.append(Design(design.name, cost.with_gradients(2 * site.needs_grad(site.value))))
        return found[0], found[1]

    def conversion_cost(self) -> Cost:
        """Of going from the band to all keys, or back."""
        site, itemsize = self.site, self.operands.result_dtype.itemsize
        widths = len(self.offsets), site.count(self.operands.keys)
        band, dense = (count_scores(site, self.operands, width) * itemsize for width in widths)
        trains = site.needs_grad(site.value)
        written = dense if trains or self.operands.values is None else band
        return loop_cost(site.machine, band * _INDEXING_PASSES * (1 + trains), written)

    def attended(self, emit: Emitter) -> Labeled:
        weights, _, is_blind = self._weights(emit)
        weights = weights.nan_to_num(0.0) if self.clears_nan else weights
        v = self.operands.v(emit, for_each_query_head=True)
        result = band_apply(weights.to(v.dtype), v, offsets=self.offsets, kernels=self.site.options.kernels)
        if is_blind is not None:
            mean = v.sum(-2, keepdim=True, dtype=wide_dtype(v.dtype)) * self._blind_weight(v.shape[-2])
            result = torch.where(is_blind, mean.to(v.dtype), result)
        return self.operands.result(emit, result)

    def dense_weights(self, emit: Emitter) -> Labeled:
        weights, columns, is_blind = self._weights(emit)
        weights, keys = weights.to(self.operands.result_dtype), self._count(emit, self.operands.keys)
        outside = weights[..., :1].detach() * 0  # a row of NaN is NaN off the band too
        # Columns off the ends repeat the nearest one, with a weight of zero.
        dense = outside.expand(*weights.shape[:-1], keys).scatter_add(-1, columns.expand_as(weights), weights)
        if is_blind is not None:
            dense = torch.where(is_blind, torch.ones_like(weights[..., :1]) * self._blind_weight(keys), dense)
        return self.operands.result(emit, dense)

    def applied(self, weights: Element, emit: Emitter) -> Labeled:
        operands = self.operands
        dense, v = (
            emit.grouped(weights, [*operands.rows, operands.keys]),
            operands.v(emit, for_each_query_head=True),
        )
        band = _diagonals(dense, self._columns(emit, v.device)[0]).to(operands.result_dtype).to(v.dtype)
        return operands.result(
            emit, band_apply(band, v, offsets=self.offsets, kernels=self.site.options.kernels)
        )

    def _weights(self, emit: Emitter) -> tuple[Tensor, Tensor, Tensor | None]:
        """The band of the weights, the key behind each, and which queries see no key."""
        operands, scale, cap = self.operands, self.operands.scores.scale.scale, self.operands.scores.cap
        q, k = operands.q(emit), operands.k(emit, for_each_query_head=True)
        if q.dtype == torch.float16 and abs(scale) < 1:  # the unscaled scores may overflow
            q, scale = q * scale, 1
        logits = band_scores(q, k, offsets=self.offsets, kernels=self.site.options.kernels).to(
            wide_dtype(q.dtype)
        )
        logits = logits if scale == 1 else logits * scale
        logits = cap.scaled(emit, logits.tanh()) if cap else logits
        columns, visible = self._columns(emit, q.device)
        if self.biases:
            picked = functools.partial(_diagonals, columns=columns)
            logits = logits + operands.bias(emit, self.biases, operands.keys, logits.dtype, picked)
        if (padding := self.window.padding(emit, operands, q.device)) is not None:
            visible = visible & padding[..., columns]
        is_blind = ~visible.any(-1, keepdim=True) if self.window.blind else None
        logits = logits.masked_fill(~visible, -math.inf)
        return (
            (logits if is_blind is None else logits.masked_fill(is_blind, 0)).softmax(-1),
            columns,
            is_blind,
        )

    def _columns(self, emit: Emitter, device: torch.device) -> tuple[Tensor, Tensor]:
        """The nearest key to each place of the band, and whether it is that very key."""
        offsets = torch.arange(self.offsets.start, self.offsets.stop, self.offsets.step, device=device)
        keys = torch.arange(self._count(emit, self.operands.queries), device=device).unsqueeze(1) + offsets
        columns = keys.clamp(0, self._count(emit, self.operands.keys) - 1)
        return columns, columns == keys

    def _count(self, emit: Emitter, axes: Axes) -> int:
        return emit.size(product(axis.size for axis in axes))

    def _blind_weight(self, keys: int) -> float:
        return {"zero": 0, "nan": math.nan, "additive_nan": math.nan}.get(self.window.blind or "", 1 / keys)


def _diagonals(dense: Tensor, columns: Tensor) -> Tensor:
    return dense.gather(-1, columns.expand(*dense.shape[:-1], -1))

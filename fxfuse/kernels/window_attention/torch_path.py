"""The PyTorch path: each block of queries attends to the span of keys that it can reach.

Away from the ends all blocks have the same mask, so one call takes many, as overlapping views of the keys.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.attention.dense import (
    LOG2_E,
    Heads,
    attend,
    attend_backward,
    head_groups,
    logits_of,
    normalise_if_safe,
    step_elements,
    unshifted_sums,
)
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.matmul import Factor
from fxfuse.kernels.window_attention import banded
from fxfuse.kernels.window_attention.window import Window
from fxfuse.planner.blocks import even_step


class Spans(NamedTuple):
    """Spans of `length` positions, `hop` apart: many from one batch entry, or one from each of many."""

    heads: Heads
    positions: slice
    length: int
    hop: int

    def _split(self, x: Tensor) -> Tensor:
        return x.unfold(2, self.length, self.hop).permute(0, 2, 1, 4, 3).flatten(0, 1)

    def view(self, x: Tensor) -> Tensor:
        """`[spans, heads, length, D]`."""
        return self._split(x[(*self.heads, self.positions)])

    def read(self, x: Tensor) -> Tensor:
        return self._split(x[(*self.heads, self.positions)].to(wide_dtype(x.dtype)))

    def add_to(self, total: Tensor, parts: Tensor) -> None:
        view = self.view(total)
        piece = self.hop if view.shape[0] > total[self.heads].shape[0] else self.length  # no two overlap
        for target, part in zip(view.split(piece, 2), parts.split(piece, 2)):
            target += part


class BlockRun(NamedTuple):
    """Successive blocks of the same shape, of which the first has these queries and keys."""

    queries: range
    keys: range
    blocks: int


def _block_rows(window: Window, room: int) -> int:
    """A taller block multiplies faster, but more of it lies outside the window."""
    rows = 32 if window.width < 384 else 64 if window.width < 2048 else 256
    return max(min(rows, room // window.width), 32)


def _runs(window: Window, rows: int) -> Iterator[BlockRun]:
    step = window.dilation
    hop = rows * step
    for start in range(min(step, window.queries)):
        while queries := range(start, window.queries, step)[:rows]:
            low, high = start + window.first, queries[-1] + window.last + 1
            room_after = min(window.queries - queries[-1] - 1, window.keys - high)
            count = 1 + max(room_after, 0) // hop if low >= 0 else 1
            if keys := range(max(low, low % step), min(high, window.keys), step):
                yield BlockRun(queries, keys, count)
            start += count * hop


def _steps(q: Tensor, k: Tensor, window: Window) -> Iterator[tuple[Spans, Spans, Tensor]]:
    """Spans of queries, the spans of keys that they reach, and the mask between them."""
    group = q.shape[1] // k.shape[1]
    rows = _block_rows(window, step_elements(q) // group)
    band = q.new_ones(rows, rows + window.width - 1, dtype=torch.bool).triu_().tril_(window.width - 1)
    band = q.new_zeros(band.shape, dtype=wide_dtype(q.dtype)).masked_fill_(~band, -torch.inf)
    for run in _runs(window, rows):
        cut = (run.keys.start - run.queries.start - window.first) // window.dilation
        mask = band[: len(run.queries), cut : cut + len(run.keys)]
        room = step_elements(q) // (len(run.keys) * max(group * rows, q.shape[3]))
        # One head's blocks are a batch for matmul with no copy. But heads share the work of a padded mask.
        one_head = window.padding is None and 4 * run.blocks >= room
        for queries, keys in _split_run(run, rows, room, 1 if one_head else k.shape[1], q, k):
            if window.padding is None:
                yield queries, keys, mask
            else:
                visible = keys._replace(heads=queries.heads).view(window.padding).mT
                visible = visible[:, :1] if visible.stride(1) == 0 else visible
                yield queries, keys, torch.where(visible, mask, -torch.inf)


def _split_run(
    run: BlockRun, rows: int, room: int, heads_at_once: int, q: Tensor, k: Tensor
) -> Iterator[tuple[Spans, Spans]]:
    """Takes `room` blocks at a time: along the batch or along the sequence, whichever has more."""
    together = 1 if q.shape[0] >= run.blocks else even_step(run.blocks, room // heads_at_once)
    hop = rows * run.queries.step

    def spans(heads: Heads, first: range, block: int) -> Spans:
        last_block = min(block + together, run.blocks) - 1
        positions = slice(first.start + block * hop, first[-1] + last_block * hop + 1, first.step)
        return Spans(heads, positions, len(first), rows)

    groups = head_groups(q, k, room if together == 1 else heads_at_once)
    for (query_heads, key_heads), block in itertools.product(groups, range(0, run.blocks, together)):
        yield spans(query_heads, run.queries, block), spans(key_heads, run.keys, block)


def forward(operands: Sequence[Tensor], window: Window, scale: float, out: Tensor, log_sum: Tensor) -> None:
    q, k, v = operands
    if banded.serves(q, k, v, window) and banded.forward(q, k, v, window, scale, out, log_sum):
        return
    if window.may_be_blind:
        out.zero_()
        log_sum.fill_(torch.inf)
    unshifted = q.is_cpu and not window.may_be_blind  # until a step's logits prove too large or too small
    for queries, keys, mask in _steps(q, k, window):
        step_q, step_k, step_v = queries.read(q), keys.read(k), keys.read(v)
        if unshifted and step_k.shape[0] > step_k.shape[1] == 1:
            sums = unshifted_sums(logits_of(step_q, step_k, mask, scale * LOG2_E), Factor(step_v))
            unshifted = normalise_if_safe(*sums, queries.view(out), queries.view(log_sum))
            if unshifted:
                continue
        step_out, step_log_sum = attend(step_q, step_k, step_v, mask, scale, is_mask=True)
        if window.may_be_blind:
            step_log_sum.masked_fill_(mask.amax(-1, keepdim=True).isneginf(), torch.inf)
        queries.view(out).copy_(step_out)
        queries.view(log_sum).copy_(step_log_sum)


def backward(
    grad: Tensor,
    operands: Sequence[Tensor],
    out: Tensor,
    log_sum: Tensor,
    window: Window,
    scale: float,
    gradients: Sequence[Tensor],
) -> None:
    q, k, v = operands
    if banded.serves(q, k, v, window) and banded.backward(
        grad, q, k, v, out, log_sum, window, scale, gradients
    ):
        return
    grad_q, grad_k, grad_v = gradients
    sum_k, sum_v = (x.to(wide_dtype(x.dtype)).zero_() for x in (grad_k, grad_v))
    if window.may_be_blind:
        grad_q.zero_()
    for queries, keys, mask in _steps(q, k, window):
        inputs = queries.read(q), keys.read(k), keys.read(v), queries.read(out), queries.read(log_sum)
        step_q, step_k, step_v = attend_backward(queries.read(grad), *inputs, mask, scale)
        queries.view(grad_q).copy_(step_q)
        keys.add_to(sum_k, step_k)
        keys.add_to(sum_v, step_v)
        del step_q, step_k, step_v  # or the next step's would be made beside them
    grad_k.copy_(sum_k)
    grad_v.copy_(sum_v)

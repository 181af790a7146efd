"""Hands an attention to torch's own kernels, as code that Inductor compiles with the rest of the graph."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.internals.autograd import without_autocast
from fxfuse.internals.flex import flex_attention
from fxfuse.internals.symbols import size_of
from fxfuse.ir.program import Program, Ref, Step
from fxfuse.kernels.launch import gpu_of
from fxfuse.kernels.stream.attention.choice import plain_logits
from fxfuse.kernels.stream.attention.design import SDPA, flex_stages
from fxfuse.kernels.stream.attention.pairs import Pairs
from fxfuse.kernels.stream.attention.steps import shared_dims
from fxfuse.kernels.stream.attention.tiles import needed_tiles, tile_lists
from fxfuse.kernels.stream.combiners import finite_or_zero


def fused_attention(inputs: list[Tensor], sizes: list[int], program: str, trained: list[int]) -> list[Tensor]:
    """Takes the place of `fxfuse::stream` for a program that names SDPA or FlexAttention as its kernel."""
    with without_autocast():
        pairs = Pairs(Program.from_text(program), inputs, sizes)
        heads, (result,) = _Heads(pairs), pairs.program.results
        out = _by_sdpa(pairs, heads) if pairs.attention.kernel == SDPA else _by_flex(pairs, heads)

        def after_softmax(ref: Ref) -> Tensor:
            step = pairs.step_of(ref)
            if step is None or pairs.is_small(ref):
                return pairs[ref]
            if step.function == "softmax":
                return out
            return pairs.called(step, pairs.given(step.args, after_softmax))

        return [after_softmax(pairs.program.steps[-1].args["weights"]).to(result.dtypes[0]).contiguous()]


class _Heads:
    """The operands as `[batch, heads, length, depth]`. Keys and values may have fewer heads."""

    def __init__(self, pairs: Pairs) -> None:
        (scores,), last = pairs.products(), pairs.program.steps[-1]
        q, k, v = (pairs[x] for x in (scores.args["q"], scores.args["k"], last.args["v"]))
        self.shape, shared = list(pairs.sizes[: pairs.attention.queries]), min(shared_dims(k), shared_dims(v))
        self.first = max(len(self.shape) - shared - 1, 0)  # of the dims that are heads
        if shared:  # FlexAttention needs a fixed size of group
            self.shape[self.first :] = map(int, self.shape[self.first :])
        keyed = [*self.shape[: len(self.shape) - shared], *[1] * shared]
        dtype = torch.promote_types(q.dtype, v.dtype)
        self.operands = [
            self.flat(x.to(dtype), shape) for x, shape in ((q, self.shape), (k, keyed), (v, keyed))
        ]

    def flat(self, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """With no shape, the batch and the heads each stay 1 if the tensor lacks all of their dims."""
        if shape is None:
            shape = []
            for dims in (slice(self.first), slice(self.first, len(self.shape))):
                shape += x.shape[dims] if size_of(math.prod(x.shape[dims])) == 1 else self.shape[dims]
        counts = math.prod(shape[: self.first]), math.prod(shape[self.first :])
        return x.expand(*shape, -1, -1).reshape(*counts, *x.shape[-2:])

    def with_all_dims(self, x: Tensor) -> Tensor:
        x = x[(None,) * (len(self.shape) + 2 - x.ndim)]
        # The kernel cannot add a gradient to one place alone.
        if x.requires_grad and size_of(x.shape[-1]) == 1:
            return x.expand(*x.shape[:-2], self.operands[0].shape[2], 1)
        return x

    def unflat(self, x: Tensor) -> Tensor:
        return x.reshape(*self.shape, *x.shape[2:])

    def positions(self, entry: Tensor, head: Tensor, shape: Sequence[Any]) -> list[Tensor]:
        """Along each dim of a batch of that shape."""
        found = []
        for flat, sizes in ((entry, shape[: self.first]), (head, shape[self.first : len(self.shape)])):
            for dim, size in enumerate(sizes):
                position = flat // math.prod(sizes[dim + 1 :])
                found.append(position % size if dim else position)
        return found


def _by_sdpa(pairs: Pairs, heads: _Heads) -> Tensor:
    plain, (q, k, v) = plain_logits(pairs, pairs.attention.logits), heads.operands
    assert plain is not None
    visible = None
    if plain.hides:
        visible = pairs[plain.hides].bool() != plain.hides_where
        visible = visible.expand(
            torch.broadcast_shapes(visible.shape, [*[1] * len(heads.shape), 1, pairs.keys])
        )
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))  # few kernels take groups
    mask = None if visible is None else heads.flat(visible)
    out = heads.unflat(F.scaled_dot_product_attention(q, k, v, mask, scale=plain.scale))
    if visible is None or pairs.attention.is_safe:
        return out
    return out.where(visible.any(-1, keepdim=True), math.nan)


def _by_flex(pairs: Pairs, heads: _Heads) -> Tensor:
    attention, logits = pairs.attention, pairs.attention.logits
    leaves = [ref for ref, step in pairs.behind(logits) if step is None and not pairs.is_product(ref)]
    tensors = [
        _stored(pairs[step.args["x"]]) if (step := pairs.skew_of(ref)) else pairs[ref] for ref in leaves
    ]
    detached = Pairs(pairs.program, [x.detach() for x in pairs.inputs], pairs.sizes)
    tables, shift, tiles = pairs.tables(), _row_tops(detached), heads.flat(needed_tiles(detached))

    symbolic = [n for n, size in enumerate(pairs.sizes) if isinstance(size, torch.SymInt)]

    def score_mod(
        score: Tensor, entry: Tensor, head: Tensor, i: Tensor, j: Tensor, *buffers: Tensor
    ) -> Tensor:
        """It is traced apart, so it must take symbolic sizes as buffers too."""
        own, given = copy.copy(pairs), dict(zip([*leaves, *symbolic], buffers))
        own.sizes = [given.get(n, size) for n, size in enumerate(pairs.sizes)]
        batch, last_query = heads.positions(entry, head, own.sizes), own.sizes[attention.queries] - 1

        def leaf(ref: Ref) -> Any:
            if ref not in given:
                return score
            if ref in tables:
                return functools.partial(_picked, given[ref], [*batch, i, j])
            return _picked(given[ref], [*batch, i, j - i + last_query if pairs.skew_of(ref) else j])

        def apply(step: Step, args: Any) -> Tensor:
            return args["table"](args["indices"]) if step.function == "look_up" else pairs.called(step, args)

        return own.folded(logits, leaf, apply).float() - _picked(buffers[-1], [*batch, i, j])

    buffers = [
        *(x if ref in tables else heads.with_all_dims(x) for ref, x in zip(leaves, tensors)),
        *(torch.full((), pairs.sizes[n], dtype=torch.int64, device=pairs.device) for n in symbolic),
        heads.with_all_dims(shift),
    ]
    needs_log_sum = attention.sink is not None or not attention.is_safe
    q, k, v = heads.operands
    lists = tile_lists(tiles)
    pair_bytes = sum(
        x.element_size()
        for ref, x in zip(leaves, tensors)
        if ref in tables or pairs.skew_of(ref) or (x.ndim > 1 and 1 not in map(size_of, x.shape[-2:]))
    )
    depth = max(int(q.shape[3]), int(v.shape[3]))
    options = flex_stages(pair_bytes, depth, q.element_size(), gpu_of(q.device).shared_bytes)
    out, log_sum = flex_attention(
        q, k, v, score_mod, buffers, tiles, lists, attention.tile, needs_log_sum, options
    )
    out = heads.unflat(out)
    if not needs_log_sum:
        return out
    log_sum = heads.unflat(log_sum[..., None])
    if attention.sink is not None:
        sinks = (pairs[attention.sink] - shift).clamp(min=torch.finfo(shift.dtype).min)
        return out * (log_sum - sinks.logsumexp(-1, keepdim=True)).sigmoid()
    return out.masked_fill(log_sum == -math.inf, math.nan)


def _stored(x: Tensor) -> Tensor:
    """Inductor would otherwise compute it within the kernel, for every pair."""
    x = x.contiguous()
    return x.as_strided(x.shape, x.stride())


def _picked(x: Tensor, positions: Sequence[Tensor], rest: Sequence[Tensor] = ()) -> Tensor:
    own = (at * 0 if size_of(size) == 1 else at for at, size in zip(positions, x.shape))
    return x[(*own, *rest)]


def _row_tops(pairs: Pairs) -> Tensor:
    """The largest logit of each row if all scores were zero.

    Where a finite fill hides a whole row, the kernel would otherwise lose the row's sum in rounding.
    """

    def leaf(ref: Ref) -> Tensor:
        return torch.zeros((), device=pairs.device) if pairs.is_product(ref) else pairs[ref]

    logits = pairs.folded(pairs.attention.logits, leaf, pairs.called).float()
    return finite_or_zero(logits.amax(-1, keepdim=True) if logits.ndim else logits).nan_to_num(0)

"""The `attention` suite: biases and masks as models write them, beside FlexAttention by hand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, randn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.case import Case, Entrant, Setting, Subject, named_sizes, stock_ways
from benchmarks.peers import plain
from fxfuse.measure.step import Contender

Mod = Callable[..., Tensor]
DEPTH = 64


def _operands(*shape: int) -> tuple[Tensor, ...]:
    return tuple(randn(*shape, DEPTH) for _ in "qkv")


def _positions(q: Tensor) -> tuple[Tensor, Tensor]:
    position = torch.arange(q.shape[-2], device=q.device)
    return position[:, None], position


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT / DEPTH**0.5


def _weighted(logits: Tensor, v: Tensor) -> Tensor:
    return logits.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def _blocks(visible: Mod, q: Tensor) -> Any:
    return create_block_mask(visible, None, None, q.shape[-2], q.shape[-2], q.device)


@torch.compiler.disable
def _stored(x: Tensor) -> Tensor:
    """On a CPU, FlexAttention does not compile with a captured tensor that Inductor has not stored."""
    return x


def _causal(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return j <= i


def pair_bias(rows: int, heads: int, length: int) -> Subject:
    """As in a protein's row and triangle attention."""

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
        return _weighted(_scores(q, k) + 1e9 * (keep[:, None, None].to(q.dtype) - 1) + bias, v)

    inputs = *_operands(rows, heads, length), randn(heads, length, length), torch.rand(rows, length) < 0.9
    return Subject(attend, inputs)


def flex_pair_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + torch.where(keep[b, j], bias[h, i, j], -1e9))


def sdpa_pair_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, bias.where(keep[:, None, None], -1e9))


def _bucket(distance: Tensor) -> Tensor:
    return 16 * (distance > 0) + (3 * distance.abs().float().log1p()).long().clamp(max=15)


def t5(heads: int, length: int) -> Subject:
    def attend(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
        i, j = _positions(q)
        return _weighted(_scores(q, k) + F.embedding(_bucket(j - i), table).permute(2, 0, 1), v)

    return Subject(attend, (*_operands(1, heads, length), randn(32, heads)))


def flex_t5(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    last = q.shape[-2] - 1
    by_distance = _stored(table[_bucket(torch.arange(-last, last + 1, device=q.device))].T.contiguous())
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + by_distance[h, j - i + last])


def sdpa_t5(q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Tensor:
    last = q.shape[-2] - 1
    by_distance = table[_bucket(torch.arange(-last, last + 1, device=q.device))].T
    return F.scaled_dot_product_attention(q, k, v, by_distance.unfold(1, last + 1, 1).flip(1)[None])


def capped_alibi(heads: int, length: int) -> Subject:
    def attend(q: Tensor, k: Tensor, v: Tensor, powers: Tensor) -> Tensor:
        i, j = _positions(q)
        logits = 30 * (_scores(q, k) / 30).tanh() + 0.5 ** powers[:, None, None] * (j - i)
        return _weighted(logits.masked_fill(j > i, -1e9), v)

    return Subject(attend, (*_operands(1, heads, length), torch.arange(heads) % 8 + 1))


def flex_capped_alibi(q: Tensor, k: Tensor, v: Tensor, powers: Tensor) -> Tensor:
    slopes = _stored(0.5**powers)

    def changed(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return 30 * (score / 30).tanh() + slopes[head] * (j - i)

    return flex_attention(q, k, v, changed, _blocks(_causal, q))


def conformer(heads: int, length: int) -> Subject:
    def attend(q: Tensor, k: Tensor, v: Tensor, by_distance: Tensor) -> Tensor:
        padded = F.pad(_scores(q, by_distance), (1, 0)).view(1, heads, 2 * length, length)
        return _weighted(_scores(q, k) + padded[:, :, 1:].view(1, heads, length, -1)[..., :length], v)

    return Subject(attend, (*_operands(1, heads, length), randn(heads, 2 * length - 1, DEPTH)))


def flex_conformer(q: Tensor, k: Tensor, v: Tensor, by_distance: Tensor) -> Tensor:
    relative, last = _stored(_scores(q, by_distance)), q.shape[-2] - 1
    return flex_attention(q, k, v, lambda s, b, h, i, j: s + relative[b, h, i, j - i + last])


def sdpa_conformer(q: Tensor, k: Tensor, v: Tensor, by_distance: Tensor) -> Tensor:
    length = q.shape[-2]
    shifted = _scores(q, by_distance).flatten(2)[..., length - 1 :].unfold(2, length, 2 * length - 2)
    return F.scaled_dot_product_attention(q, k, v, shifted)


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (j > i - 128)


def sinks(heads: int, length: int) -> Subject:
    def attend(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
        logits = _scores(q, k).masked_fill(~_in_window(*_positions(q)), -math.inf)
        return torch.cat([logits, sink.expand(1, -1, length, 1)], -1).softmax(-1)[..., :-1] @ v

    return Subject(attend, (*_operands(1, heads, length), randn(heads, 1, 1)))


def flex_sinks(q: Tensor, k: Tensor, v: Tensor, sink: Tensor) -> Tensor:
    """A sink is a key of zeros with a bias, since on a CPU FlexAttention gives no log-sum-exp."""
    length = q.shape[-2]
    k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))

    def visible(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return _in_window(i, j) | (j == length)

    blocks = create_block_mask(visible, None, None, length, length + 1, q.device)
    return flex_attention(q, k, v, lambda s, b, h, i, j: torch.where(j == length, sink[h, 0, 0], s), blocks)


def packed(heads: int, length: int) -> Subject:
    def attend(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
        i, j = _positions(q)
        return F.scaled_dot_product_attention(q, k, v, (documents[:, None] == documents) & (j <= i))

    return Subject(attend, (*_operands(1, heads, length), torch.randint(8, (length,)).sort().values))


def flex_packed(q: Tensor, k: Tensor, v: Tensor, documents: Tensor) -> Tensor:
    blocks = _blocks(lambda b, h, i, j: (documents[i] == documents[j]) & (j <= i), q)
    return flex_attention(q, k, v, block_mask=blocks)


def given_mask(heads: int, length: int) -> Subject:
    """A window, and a few tokens that see all and that all see."""
    i, j = _positions(torch.empty(length, 1))
    visible = ((i - j).abs() <= length // 32) | (i < 4) | (j < 4)
    return Subject(lambda *x: F.scaled_dot_product_attention(*x), (*_operands(1, heads, length), visible))


def flex_given_mask(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    return flex_attention(q, k, v, block_mask=_blocks(lambda b, h, i, j: visible[i, j], q))


class Row(NamedTuple):
    builder: Callable[..., Subject]
    flex: Contender
    tiny: tuple[int, ...] = (2, 150)
    cpu: tuple[int, ...] = (4, 4096)
    gpu: tuple[int, ...] = (16, 8192)
    sdpa: Contender | None = None  # where the workload is not written with it, and it can say the same


ROWS = {
    "pair_bias": Row(pair_bias, flex_pair_bias, (3, 2, 40), (64, 4, 384), (384, 4, 768), sdpa_pair_bias),
    "t5_bias": Row(t5, flex_t5, sdpa=sdpa_t5),
    "capped_alibi": Row(capped_alibi, flex_capped_alibi),
    "conformer": Row(conformer, flex_conformer, cpu=(4, 2048), gpu=(16, 4096), sdpa=sdpa_conformer),
    "sinks": Row(sinks, flex_sinks),
    "packed": Row(packed, flex_packed),
    "given_mask": Row(given_mask, flex_given_mask),
}


def cases(setting: Setting) -> Iterator[Case]:
    dtype = torch.bfloat16 if setting.on_gpu else torch.float32
    for name, row in ROWS.items():
        sizes = named_sizes(row.builder, getattr(row, setting.size))
        flex = {"FlexAttention": Entrant(lambda _, row=row: torch.compile(row.flex), compiles=True)}
        by_sdpa = {"SDPA": plain(row.sdpa)} if row.sdpa else {}
        for training in (False, True):  # FlexAttention has no backward on a CPU
            entrants = (
                stock_ways(setting, training) | by_sdpa | (flex if setting.on_gpu or not training else {})
            )
            yield Case("attention", name, training, row.builder, sizes, dtype, entrants)

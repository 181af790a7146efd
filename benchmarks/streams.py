"""The `streams` suite: computations that make a huge tensor and reduce it away, which no rule knows."""

from __future__ import annotations

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, randn

from benchmarks import specialists
from benchmarks.case import Case, Setting, Subject, named_sizes, stock_ways
from benchmarks.kernels import FP32, Row
from fxfuse.measure.step import Contender


def _weight(rows: int, columns: int) -> Tensor:
    return randn(rows, columns) / columns**0.5


def _head(function: Contender, tokens: int, width: int, words: int) -> Subject:
    inputs = randn(2, tokens // 2, width), _weight(words, width), torch.randint(words, (2, tokens // 2))
    return Subject(function, inputs, 2 * tokens * width * words)


def token_loss(tokens: int, width: int, words: int) -> Subject:
    def loss(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        logits = F.linear(states, weight).float()
        return F.cross_entropy(logits[:, :-1].reshape(-1, words), ids[:, 1:].reshape(-1))

    return _head(loss, tokens, width, words)


def token_log_probs(tokens: int, width: int, words: int) -> Subject:
    def log_probs(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        capped = 30 * (F.linear(states, weight) / 30).tanh()
        return F.log_softmax(capped.float(), -1).gather(2, ids.unsqueeze(2))

    return _head(log_probs, tokens, width, words)


def contrastive(pairs: int, width: int) -> Subject:
    def loss(left: Tensor, right: Tensor) -> Tensor:
        scores = (10 * F.normalize(left) @ F.normalize(right).T).float()
        own = torch.arange(pairs, device=left.device)
        return F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)

    return Subject(loss, (randn(pairs, width), randn(pairs, width)), 2 * pairs**2 * width)


def joiner(batch: int, frames: int, labels: int, width: int, words: int) -> Subject:
    def blank_and_label(audio: Tensor, text: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
        lattice = F.linear((audio.unsqueeze(2) + text.unsqueeze(1)).tanh(), weight).log_softmax(3)
        return lattice[..., 0].contiguous(), lattice.gather(3, ids.expand(-1, frames, -1, -1))

    ids = torch.randint(words, (batch, 1, labels, 1))
    inputs = randn(batch, frames, width), randn(batch, labels, width), _weight(words, width), ids
    return Subject(blank_and_label, inputs, 2 * batch * frames * labels * width * words)


def neighbours(queries: int, points: int, width: int) -> Subject:
    def nearest(x: Tensor, y: Tensor) -> Tensor:
        return torch.topk(torch.cdist(x, y), 8, largest=False)[0]

    return Subject(nearest, (randn(queries, width), randn(points, width)), 2 * queries * points * width)


def kernel_sum(points: int) -> Subject:
    def gaussian(x: Tensor, y: Tensor, masses: Tensor) -> Tensor:
        return (-0.5 * (x.unsqueeze(1) - y).pow(2).sum(2)).exp() @ masses

    return Subject(gaussian, (randn(points, 3), randn(points, 3), randn(points, 8)), 2 * points**2 * 11)


def late_interaction(texts: int, query: int, document: int, width: int) -> Subject:
    def max_sim(queries: Tensor, documents: Tensor) -> Tensor:
        return torch.einsum("qsw,dtw->qdst", queries, documents).amax(3).sum(2)

    inputs = randn(texts, query, width), randn(texts, document, width)
    return Subject(max_sim, inputs, 2 * texts**2 * query * document * width)


def transition(length: int, width: int) -> Subject:
    def swiglu(pairs: Tensor, up: Tensor, gate: Tensor, down: Tensor) -> Tensor:
        normed = F.layer_norm(pairs, (width,))
        return pairs + F.linear(F.linear(normed, up) * F.silu(F.linear(normed, gate)), down)

    weights = _weight(4 * width, width), _weight(4 * width, width), _weight(width, 4 * width)
    return Subject(swiglu, (randn(length, length, width), *weights), 24 * length**2 * width**2)


def _biased_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return (q @ k.mT / q.shape[-1] ** 0.5 + bias).softmax(-1) @ v


def triangle_attention(length: int, width: int, heads: int) -> Subject:
    def by_rows(
        pairs: Tensor,
        keep: Tensor,
        inward: Tensor,
        to_bias: Tensor,
        outward: Tensor,
        attend: Contender = _biased_attention,
    ) -> Tensor:
        normed = F.layer_norm(pairs, (width,))
        *qkv, gate = F.linear(normed, inward).unflatten(2, (4, heads, -1)).permute(2, 0, 3, 1, 4)
        bias = F.linear(normed, to_bias).permute(2, 0, 1) + 1e9 * (keep[:, None, None].to(pairs.dtype) - 1)
        return F.linear((attend(*qkv, bias) * gate.sigmoid()).transpose(1, 2).flatten(2), outward)

    weights = _weight(4 * width, width), _weight(heads, width), _weight(width, width)
    inputs = randn(length, length, width), torch.rand(length, length) < 0.9, *weights
    return Subject(by_rows, inputs, length**2 * width * (10 * width + 4 * length))


def additive_attention(batch: int, length: int, width: int) -> Subject:
    def attend(queries: Tensor, keys: Tensor, score: Tensor) -> Tensor:
        return ((queries.unsqueeze(2) + keys.unsqueeze(1)).tanh() @ score).softmax(2) @ keys

    return Subject(
        attend,
        (randn(batch, length, width), randn(batch, length, width), randn(width) / width**0.5),
        4 * batch * length**2 * width,
    )


def neighbourhood(batch: int, channels: int, side: int) -> Subject:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        near_k, near_v = (F.unfold(x, 7, padding=3).view(batch, channels, 49, -1) for x in (k, v))
        weights = (q.view(batch, channels, 1, -1) * near_k / channels**0.5).sum(1, keepdim=True).softmax(2)
        return (weights * near_v).sum(2)

    inputs = tuple(randn(batch, channels, side, side) for _ in "qkv")
    return Subject(attend, inputs, 4 * 49 * batch * channels * side**2)


def edge_messages(nodes: int, edges: int, width: int) -> Subject:
    def passed(states: Tensor, first: Tensor, second: Tensor, ends: Tensor) -> Tensor:
        hidden = F.silu(F.linear(torch.cat((states[ends[0]], states[ends[1]]), 1), first))
        return states.index_add(0, ends[1], F.linear(hidden, second))

    weights = _weight(2 * width, 2 * width), _weight(width, 2 * width)
    return Subject(
        passed, (randn(nodes, width), *weights, torch.randint(nodes, (2, edges))), 12 * edges * width**2
    )


_HEAD = (38, 8, 211), (2048, 256, 32000), (16384, 2048, 128256)
ROWS = {
    "token_loss": Row("stream", token_loss, specialists.token_loss, *_HEAD),
    "token_log_probs": Row("stream", token_log_probs, specialists.token_log_probs, *_HEAD),
    "contrastive": Row("stream", contrastive, None, (83, 6), (8192, 128), (65536, 768)),
    "joiner": Row(
        "stream", joiner, None, (2, 23, 11, 6, 41), (4, 256, 64, 128, 1024), (16, 512, 128, 512, 4096)
    ),
    "neighbours": Row(
        "stream",
        neighbours,
        specialists.neighbours,
        (61, 97, 5),
        (4096, 16384, 64),
        (16384, 131072, 128),
        gpu_dtype=FP32,
    ),
    "kernel_sum": Row("stream", kernel_sum, specialists.kernel_sum, (61,), (8192,), (16384,), gpu_dtype=FP32),
    "late_interaction": Row(
        "stream", late_interaction, None, (7, 5, 13, 6), (96, 32, 220, 64), (256, 32, 1024, 128)
    ),
    "transition": Row("stream", transition, specialists.transition, (23, 8), (384, 64), (1536, 128)),
    "triangle_attention": Row(
        "stream", triangle_attention, specialists.triangle_attention, (23, 8, 2), (256, 64, 4), (768, 128, 4)
    ),
    "additive_attention": Row("stream", additive_attention, None, (2, 23, 8), (4, 384, 128), (32, 1024, 256)),
    "neighbourhood": Row("stream", neighbourhood, None, (2, 4, 11), (4, 32, 96), (64, 32, 128)),
    "edge_messages": Row(
        "stream", edge_messages, None, (19, 311, 6), (10000, 500000, 64), (100000, 8000000, 128)
    ),
}


def cases(setting: Setting) -> Iterator[Case]:
    for name, row in ROWS.items():
        sizes = named_sizes(row.builder, getattr(row, setting.size))
        for training in row.passes():
            entrants = stock_ways(setting, training) | (
                row.peers(setting.on_gpu, training) if row.peers else {}
            )
            yield Case("streams", name, training, row.builder, sizes, row.dtype(setting), entrants)

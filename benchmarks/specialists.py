"""The tools that people install for one of the `streams`. Each takes that stream's inputs."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.case import Entrant, Subject
from benchmarks.peers import Peers, plain
from fxfuse.measure.step import Contender

CHUNK_ROWS = 16


def _shifted(states: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return states[:, :-1].flatten(0, 1), ids[:, 1:].flatten()


def token_loss(on_gpu: bool, training: bool) -> Peers:
    def in_torch(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        rows, targets = _shifted(states, ids)
        return F.linear_cross_entropy(rows, weight, targets, options=nn.LinearCrossEntropyOptions()).float()

    def auto_chunker(subject: Subject) -> Contender:
        """It cannot chunk through the slice of the logits."""

        def loss(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
            rows, targets = _shifted(states, ids)
            return F.cross_entropy(F.linear(rows, weight).float(), targets)

        return torch.compile(loss, options={"auto_chunker.enable": True})

    def liger(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        rows, targets = _shifted(states, ids)
        return liger_fused_linear_cross_entropy(rows, weight, targets).float()

    def cut(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        from cut_cross_entropy import linear_cross_entropy

        return linear_cross_entropy(states, weight, ids, shift=1).float()

    peers = {"F.linear_cross_entropy": plain(in_torch)} if hasattr(F, "linear_cross_entropy") else {}
    peers |= {"auto_chunker": Entrant(auto_chunker, compiles=True)} if training else {}
    return peers | (
        {"Liger-Kernel": plain(liger, True), "Cut Cross-Entropy": plain(cut, True)} if on_gpu else {}
    )


def token_log_probs(on_gpu: bool, training: bool) -> Peers:
    def cut(states: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
        from cut_cross_entropy import linear_cross_entropy

        return -linear_cross_entropy(states, weight, ids, softcap=30, reduction="none").float().unsqueeze(2)

    return {"Cut Cross-Entropy": plain(cut, True)} if on_gpu else {}


def _squared_distances(x: Tensor, y: Tensor) -> object:
    from pykeops.torch import LazyTensor

    return LazyTensor(x[:, None]).sqdist(LazyTensor(y[None]))


def neighbours(on_gpu: bool, training: bool) -> Peers:
    def keops(x: Tensor, y: Tensor) -> Tensor:
        """KeOps has no gradient for the least k, so their distances are computed again."""
        nearest = _squared_distances(x.detach(), y.detach()).argKmin(8, dim=1)
        return (x[:, None] - y[nearest]).norm(dim=2)

    return {"pykeops": plain(keops, True)}


def kernel_sum(on_gpu: bool, training: bool) -> Peers:
    return {"pykeops": plain(lambda x, y, masses: (-0.5 * _squared_distances(x, y)).exp() @ masses, True)}


def transition(on_gpu: bool, training: bool) -> Peers:
    def in_chunks(subject: Subject) -> Contender:
        run = partial(checkpoint, subject.model, use_reentrant=False) if training else subject.model
        rows = CHUNK_ROWS * (8 if on_gpu else 1)
        return lambda pairs, *weights: torch.cat([run(chunk, *weights) for chunk in pairs.split(rows)])

    return {"row chunks": Entrant(in_chunks)}


def triangle_attention(on_gpu: bool, training: bool) -> Peers:
    def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, bias)

    return {"SDPA": Entrant(lambda subject: partial(subject.model, attend=sdpa))}

"""Blocks of OpenFold3 and Boltz-2, and the ways in which their own users save memory.

pip install ml_collections scipy einops gemmi biotite
pip install --no-deps openfold3==0.5.0 boltz==2.2.1
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.case import Entrant, Subject
from benchmarks.peers import Peers
from fxfuse.measure.step import Contender

CHUNK_SIZES = (4, 16, 64)
_STACKS = ("pair_stack", "pairformer_layer")  # their children are the sub-layers


class Block(nn.Module):
    """Passes a mask for each activation, in the order `masked`. `chunks` gives the keywords for a size."""

    def __init__(self, net: nn.Module, masked: list[Tensor], chunks: Callable[[int], dict[str, Any]]) -> None:
        super().__init__()
        self.net, self.chunks = net, chunks
        self.masks = [torch.empty(x.shape[:-1]).bernoulli_(0.9) for x in masked]
        for weight in (x for x in net.parameters() if not x.any()):  # zeros would hide a wrong rewrite
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)

    def forward(self, *activations: Tensor, chunk_size: int | None = None) -> Any:
        return self.net(*activations, *self.masks, **(self.chunks(chunk_size) if chunk_size else {}))


def evoformer(residues: int, sequences: int) -> Subject:
    from openfold3.core.model.latent.evoformer import EvoformerBlock

    net = EvoformerBlock(256, 128, 32, 32, 128, 32, 8, 4, "relu", 4, 0.0, 0.0, False, False, False, 1e9, 1e-8)
    inputs = [torch.randn(1, sequences, residues, 256), torch.randn(1, residues, residues, 128)]
    return Subject(Block(net, inputs, lambda size: {"chunk_size": size}), tuple(inputs))


def boltz_msa(residues: int, sequences: int) -> Subject:
    from boltz.model.modules.trunkv2 import MSALayer

    def chunks(size: int) -> dict[str, Any]:
        parts = "transition_z", "transition_msa", "outer_product", "tri_attn"
        sizes = dict(zip(parts, (4 * size, 2 * size, max(size // 4, 1), size)))
        return {"chunk_heads_pwa": True, **{f"chunk_size_{part}": sizes[part] for part in parts}}

    inputs = [torch.randn(1, residues, residues, 128), torch.randn(1, sequences, residues, 64)]
    return Subject(Block(MSALayer(64, 128, 0.0, 0.0), inputs, chunks), tuple(inputs))


def _checkpointed(subject: Subject) -> Contender:
    """A copy with the same parameters."""
    model: Any = subject.model
    twin = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    for name, child in twin.net.named_children():
        for layer in child.children() if name in _STACKS else [child]:
            if any(layer.children()):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return twin


def peers(training: bool) -> Peers:
    if training:
        return {"checkpoints": Entrant(_checkpointed)}
    return {
        f"own chunks of {size}": Entrant(lambda subject, size=size: partial(subject.model, chunk_size=size))
        for size in CHUNK_SIZES
    }

"""What an expert would write in place of each workload. Each takes the workload's inputs."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.case import Entrant, Subject
from benchmarks.workloads import position_terms
from fxfuse.internals.attention import cuda_flash
from fxfuse.measure.step import Contender

Peers = dict[str, Entrant]
BLOCK = 64


def plain(function: Contender, compiles: bool = False) -> Entrant:
    return Entrant(lambda _: function, compiles)


def outer(on_gpu: bool, **_: int) -> Peers:
    def one_einsum(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return torch.einsum("bimc,bjme,zce->bijz", a, b, weight.unflatten(1, (a.shape[3], -1))) + bias

    def in_row_chunks(subject: Subject) -> Contender:
        rows = 128 if on_gpu else 8
        return lambda a, *rest: torch.cat([subject.model(chunk, *rest) for chunk in a.split(rows, 1)], 1)

    def with_opt_einsum_fx(subject: Subject) -> Contender:
        import opt_einsum_fx

        return opt_einsum_fx.optimize_einsums_full(subject.model, subject.args)

    return {
        "one einsum": plain(one_einsum),
        "row chunks": Entrant(in_row_chunks),
        "opt_einsum_fx": Entrant(with_opt_einsum_fx),
    }


def band(on_gpu: bool, radius: int, **_: int) -> Peers:
    def skewed_blocks(x: Tensor, y: Tensor) -> Tensor:
        length, span = x.shape[-2], BLOCK + 2 * radius
        spare = -length % BLOCK
        blocks = (F.pad(x, (0, 0, 0, spare)) if spare else x).unflatten(-2, (-1, BLOCK))
        tiles = blocks @ F.pad(y, (0, 0, radius, radius + spare)).unfold(-2, span, BLOCK)
        skewed = tiles.flatten(-2).unfold(-1, 2 * radius + 1, span + 1)
        return skewed.flatten(-3, -2)[..., :length, :]

    return {"skewed blocks": plain(skewed_blocks)}


def window_attention(on_gpu: bool, length: int, depth: int, radius: int, **_: int) -> Peers:
    def blocks_of_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        visible = q.new_ones(BLOCK, BLOCK + 2 * radius, dtype=torch.bool).triu().tril(2 * radius)
        parts = []
        for start, block in zip(range(0, length, BLOCK), q.split(BLOCK, 2)):
            low, high = max(start - radius, 0), min(start + BLOCK + radius, length)
            mask = visible[: block.shape[2], low - start + radius : high - start + radius]
            parts.append(F.scaled_dot_product_attention(block, k[:, :, low:high], v[:, :, low:high], mask))
        return torch.cat(parts, 2)

    def flex(subject: Subject) -> Contender:
        def near(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (query - key).abs() <= radius

        mask = create_block_mask(near, None, None, length, length, subject.args[0].device)
        return partial(torch.compile(flex_attention), block_mask=mask)

    def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return cuda_flash(q, k, v, radius, radius, depth**-0.5)[0]

    if on_gpu:
        return {"FlexAttention": Entrant(flex, compiles=True), "FlashAttention": plain(flash)}
    return {"blocks of SDPA": plain(blocks_of_sdpa)}


def rel_pos_attention(on_gpu: bool, side: int, depth: int, **_: int) -> Peers:
    def terms(q: Tensor, *tables: Tensor) -> list[Tensor]:
        return [term.flatten(1, 2) for term in position_terms(q, *tables)]

    def dense_bias(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        rows, columns = terms(q, *tables)
        bias = (rows.unsqueeze(3) + columns.unsqueeze(2)).flatten(2)
        return F.scaled_dot_product_attention(q[None], k[None], v[None], bias[None])[0]

    def one_hot_codes(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        eye = torch.eye(side, dtype=q.dtype, device=q.device)
        codes = torch.cat((eye.repeat_interleave(side, 0), eye.repeat(side, 1)), 1)
        wide_q = torch.cat((q * depth**-0.5, *terms(q, *tables)), 2)
        wide_k = torch.cat((k, codes.expand(len(k), -1, -1)), 2)
        wide_v = F.pad(v, (0, 2 * side))  # flash kernels want one head size
        return F.scaled_dot_product_attention(wide_q[None], wide_k[None], wide_v[None], scale=1)[
            0, ..., :depth
        ]

    def flex(q: Tensor, k: Tensor, v: Tensor, *tables: Tensor) -> Tensor:
        rows, columns = terms(q, *tables)

        def biased(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + rows[head, query, key // side] + columns[head, query, key % side]

        return flex_attention(q[None], k[None], v[None], biased)[0]

    peers = {"SDPA, dense bias": plain(dense_bias), "SDPA, one-hot codes": plain(one_hot_codes)}
    return (
        peers | {"FlexAttention": Entrant(lambda _: torch.compile(flex), compiles=True)} if on_gpu else peers
    )


def segments(on_gpu: bool, **_: int) -> Peers:
    def one_by_one(packed: Tensor, weights: Tensor, lengths: Tensor) -> Tensor:
        sizes = lengths.tolist()
        if torch.is_grad_enabled():
            return torch.cat([piece * weight for piece, weight in zip(packed.split(sizes), weights)])
        out = torch.empty_like(packed)
        for piece, weight, target in zip(packed.split(sizes), weights, out.split(sizes)):
            torch.mul(piece, weight, out=target)
        return out

    return {"loop over segments": plain(one_by_one)}


def matmul_chain(on_gpu: bool, length: int, **_: int) -> Peers:
    return {"right to left": plain(lambda q, k, v: q @ (k.mT @ v / length))}


def tensor_train(on_gpu: bool, mode: int, **_: int) -> Peers:
    def one_einsum(x: Tensor, *cores: Tensor) -> Tensor:
        return torch.einsum("npqt,upr,rvqs,swt->nuvw", x.view(-1, mode, mode, mode), *cores).flatten(1)

    return {"one einsum": plain(one_einsum)}


def broadcast_sum(on_gpu: bool, **_: int) -> Peers:
    return {"one einsum": plain(partial(torch.einsum, "bihd,bjhd->bijh"))}

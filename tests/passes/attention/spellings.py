"""Attentions as people write them. Each takes q, k and v, and then its own tensors."""

import math

import torch
import torch.nn.functional as F

from tests.passes.attention.helpers import B, H, N, gaps, padding

CASES = {}
LEAST = torch.finfo(torch.float32).min


def case(*makers):
    """A maker is a shape, or a function of the length and the depth."""

    def register(function):
        def extras(length, depth):
            return [
                x(length, depth) if callable(x) else torch.randn([length if n == N else n for n in x])
                for x in makers
            ]

        CASES[function.__name__] = function, extras
        return function

    return register


def real(length, _):
    return padding(length)


def documents(length, _):
    return (torch.arange(length) + torch.tensor([[0], [5]])) // (length // 3)


def causal(length, _):
    return torch.ones(length, length, dtype=torch.bool).tril()


def vectors(count):
    return lambda length, depth: torch.randn(count(length), depth)


def shifted(scores):
    *batch, queries, width = scores.shape
    return F.pad(scores, (1, 0)).view(*batch, width + 1, queries)[..., 1:, :].view_as(scores)


@case()
def plain(q, k, v):
    return (q @ k.mT / 2).softmax(-1) @ v


@case(real)
def padded(q, k, v, keep):
    return (q @ k.mT / 2).masked_fill(~keep[:, None, None], -math.inf).softmax(-1) @ v


@case((H, N, N), real)
def pair_bias(q, k, v, bias, keep):
    scores = q / 2 @ k.mT
    scores += 1e9 * (keep.float()[:, None, None] - 1)
    scores += bias
    return scores.softmax(-1) @ v


@case((N, N, H))
def other_order(q, k, v, bias):
    scores = torch.einsum("bhid,bhjd->bjih", q, k) + bias
    return torch.einsum("bjih,bhjd->bihd", scores.softmax(1), v)


@case((N, N))
def flat_batch(q, k, v, bias):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(bias, q, k.mT, alpha=0.5).softmax(-1), v)


@case()
def multiplied_and_summed(q, k, v):
    return (q[..., None, :] * k[..., None, :, :]).sum(-1).masked_fill(gaps(q) > 0, -1e9).softmax(-1) @ v


@case((8, H), real)
def buckets(q, k, v, table, keep):
    gap = gaps(q)
    bucket = (gap > 0) * 4 + (gap.abs().float() + 1).log().long().clamp(max=3)
    bias = torch.where(keep[:, None, None], F.embedding(bucket, table).permute(2, 0, 1), LEAST)
    return F.scaled_dot_product_attention(q, k, v, bias)


@case((9, H), lambda n, _: torch.randint(9, (n, n)))
def table_by_given_index(q, k, v, table, index):
    bias = table[index.view(-1)].view(*index.shape, -1).permute(2, 0, 1).contiguous()
    return (q @ k.mT + bias[None]).softmax(-1) @ v


@case((H, 1, 1))
def alibi(q, k, v, slopes):
    return (q @ k.mT - slopes.abs() * gaps(q).abs()).masked_fill(gaps(q) > 0, -math.inf).softmax(-1) @ v


@case(vectors(lambda n: 2 * n - 1))
def conformer(q, k, v, positions):
    return (q @ k.mT + shifted((q + 1) @ positions.T)[..., : k.shape[-2]]).mul(0.5).softmax(-1) @ v


@case(vectors(lambda n: n))
def transformer_xl(q, k, v, positions):
    return (q @ k.mT + shifted(q @ positions.T)).mul(0.5).softmax(-1) @ v


@case(vectors(lambda _: 7))
def relative_keys(q, k, v, table):
    relative = torch.einsum("bhid,ijd->bhij", q, table[gaps(q).clamp(-3, 3) + 3])
    return (q @ k.mT + relative).softmax(-1) @ v


@case(vectors(lambda _: 7))
def gathered_from_each_query(q, k, v, table):
    at = (gaps(q).clamp(-3, 3) + 3).expand(*q.shape[:2], -1, -1)
    return (q @ k.mT + (q @ table.T).gather(-1, at)).softmax(-1) @ v


@case((H, 1, 1))
def cap_and_tensor_scale(q, k, v, scale):
    scores = (q @ k.mT * scale / 5).tanh() * 5
    return (scores + torch.full_like(scores[0, 0], -1e4).triu(1)).softmax(-1) @ v


@case((H,), real)
def sinks(q, k, v, sink, keep):
    visible = (gaps(q) <= 0) & (gaps(q) > -6) & keep[:, None, None]
    scores = q @ k.mT + torch.where(visible, 0, LEAST)
    logits = torch.cat([scores, sink.view(1, -1, 1, 1).expand(len(q), -1, q.shape[-2], -1)], -1)
    return (logits - logits.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


@case()
def zero_sink_first(q, k, v):
    scores = (q @ k.mT).masked_fill(gaps(q) >= 0, -math.inf)
    return torch.cat([scores.new_zeros(*scores.shape[:-1], 1), scores], -1).softmax(-1)[..., 1:] @ v


@case()
def by_exp(q, k, v):
    scores = (q @ k.mT).masked_fill(gaps(q).abs() > 4, -math.inf)
    weights = (scores - scores.amax(-1, keepdim=True).detach()).exp()
    return weights / weights.sum(-1, keepdim=True) @ v


@case()
def divided_last(q, k, v):
    weights = (q @ k.mT / 2).masked_fill(gaps(q) > 0, -math.inf).exp()
    return weights @ v / weights.sum(-1)[..., None]


@case()
def by_logsumexp(q, k, v):
    scores = (q @ k.mT).masked_fill(gaps(q) > 0, -1e9)
    return (scores - scores.logsumexp(-1, keepdim=True)).exp() @ v


@case((H, 1, 1), real)
def weights_scaled_and_zeroed(q, k, v, gates, keep):
    weights = (q @ k.mT).masked_fill(gaps(q).abs() > 3, LEAST).softmax(-1)
    return (weights * gates).masked_fill(~keep[:, None, :, None], 0) @ v


@case(real)
def blind_rows_cleared(q, k, v, keep):
    hidden = (gaps(q).abs() > 3) | ~keep[:, None, None]
    return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v


@case(real)
def blind_rows_by_addition(q, k, v, keep):
    return (q @ k.mT + ((gaps(q).abs() > 3) | ~keep[:, None, None]) * -1e9).softmax(-1) @ v


@case(real)
def sdpa_with_a_finite_fill(q, k, v, keep):
    hidden = (gaps(q).abs() > 3) | ~keep[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, hidden * LEAST)


@case(documents, real)
def packed(q, k, v, numbers, keep):
    visible = (numbers[:, :, None] == numbers[:, None]) & (gaps(q) <= 0) & keep[:, None]
    return F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], visible[:, None], enable_gqa=True)


@case(causal)
def given_mask(q, k, v, visible):
    k, v = (x[:, :1].repeat_interleave(H, 1) for x in (k, v))
    return torch.where(visible, q @ k.mT, LEAST).softmax(-1) @ v


@case(lambda n, _: (torch.arange(n) % 41 == 0).expand(B, -1))
def global_tokens(q, k, v, is_global):
    visible = (gaps(q).abs() <= 2) | is_global[:, None, :, None] | is_global[:, None, None]
    return F.scaled_dot_product_attention(q, k, v, visible)


@case(vectors(lambda _: 3), vectors(lambda _: 3))
def joined_to_a_prefix(q, k, v, prefix_keys, prefix_values):
    own = (q @ k.mT).masked_fill(gaps(q) > 0, -math.inf)
    values = torch.cat([prefix_values.expand(*v.shape[:2], -1, -1), v], -2)
    return torch.cat([q @ prefix_keys.T, own], -1).softmax(-1) @ values

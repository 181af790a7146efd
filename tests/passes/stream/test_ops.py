"""Every kind of op inside a region. `s` is the large tensor, [N, M]."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse import ops
from tests.passes.stream.helpers import D, M, N, points, streamed


def rows(n=N):
    return torch.arange(n)


def written_in_part(s):
    s[:, 0] = -1.0
    s[:, 5:9] *= 2
    s.T[3].neg_()
    return s.tanh().sum(-1)


def written_through_a_reshape(s):
    view = s.view(N, 1, M)
    view += 1
    view.mul_(0.5)
    return s.softmax(-1).amax(-1) + view.sum((1, 2))


def written_under_a_mask(s):
    s[s.detach() > 1] = 0.5
    return s.exp().sum(-1)


def with_no_grad_inside(s):
    with torch.no_grad():
        top = s.amax(-1, keepdim=True)
        right = (s.argmax(-1) == rows()).float().mean()
    return (s - top).exp().sum(-1).log(), right


def by_hand_norm(s):
    centred = s - s.mean(-1, keepdim=True)
    return (centred * (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).amax(-1)


def result_written_later(s):
    out = s.tanh().sum(0)
    view = out[2:]
    out += 1
    return view, out.view(1, M)


SPELLINGS = {
    "pointwise": lambda s: (
        torch.lerp(F.gelu(s), s.clamp(-1, 2).erf(), 0.3).where(s > 0, s.atan2(s + 9)).sum(-1)
    ),
    "casts": lambda s: s.double().exp().type_as(s).to(torch.float64).mean(-1).float(),
    "softmax": lambda s: s.softmax(-1).square().sum(-1),
    "softmax_down": lambda s: s.log_softmax(0).amax(0),
    "norms": lambda s: (F.layer_norm(s, (M,)) * F.rms_norm(s, (M,)) + F.normalize(s, dim=-1)).amax(-1),
    "statistics": lambda s: (*torch.var_mean(s, -1), s.std(-1), s.norm(p=1, dim=-1), s.median(-1).values),
    "sort": lambda s: s.sort(-1, descending=True).values[:, :3].clone(),
    "argsort": lambda s: s.argsort(-1)[:, :2].contiguous(),
    "topk": lambda s: tuple(s.topk(4)),
    "topk_then_more": lambda s: s.topk(4, largest=False).values.mean(-1),
    "scans": lambda s: (s.cumsum(-1).amax(-1), s.logcumsumexp(-1)[:, 7] + 0, s.diff().abs().sum(-1)),
    "gather": lambda s: s.log_softmax(-1).gather(-1, rows()[:, None]),
    "take_along_dim": lambda s: s.take_along_dim(rows()[:, None], 1) - s.logsumexp(-1, keepdim=True),
    "index_by_arange": lambda s: s.log_softmax(-1)[rows(), rows() * 5 % M].mean(),
    "index_select": lambda s: s.softmax(-1).index_select(1, rows(3)),
    "one_hot": lambda s: (s.log_softmax(-1) * F.one_hot(rows(), M)).sum(-1),
    "scatter": lambda s: (torch.zeros_like(s).scatter_(1, rows()[:, None], 1.0) * s.softmax(-1)).sum(-1),
    "eye": lambda s: s.masked_fill(torch.eye(N, M, dtype=torch.bool), -torch.inf).logsumexp(-1),
    "arange": lambda s: (s - (rows()[:, None] - rows(M)).abs() / 9).softmax(-1).amax(-1),
    "triangles": lambda s: (s.tril(2).exp() + torch.ones(N, M).triu(-1)).sum(),
    "fill_diagonal": lambda s: s.fill_diagonal_(-9).logsumexp(0),
    "diagonal": lambda s: (s[:, :N].diagonal() - s[:, :N].logsumexp(-1)).mean(),
    "shifted_rows": lambda s: (s[1:] - s[:-1]).square().sum(-1),
    "pad_and_roll": lambda s: (F.pad(s, (1, 0))[:, :-1] * s.roll(2, 1) + s.flip(1)).sum(-1),
    "split_and_join": lambda s: torch.cat([x.tanh() for x in s.split(20, 1)[::-1]], 1).cumsum(1).mean(1),
    "stack": lambda s: torch.stack([s, s.sin()], -1).prod(-1).sum(-1),
    "merged_axes": lambda s: s.flatten().exp().view(N, M).T.amax(0),
    "glu": lambda s: F.glu(s[:, 1:]).sum(-1),
    "losses": lambda s: (
        F.smooth_l1_loss(s, s.sin()) + F.binary_cross_entropy_with_logits(s, s.detach().sigmoid())
    ),
    "kl_div": lambda s: F.kl_div(s.log_softmax(-1), (s / 2).softmax(-1), reduction="batchmean"),
    "tests_of_all": lambda s: ((s > 2).any(), (s > -2).all(0), (s > 0).count_nonzero(), (s > 0).sum(-1)),
    "whole_norms": lambda s: (s.tanh().norm(), s.norm(p=1), torch.linalg.norm(s)),
    "diagonal_of_a_softmax": lambda s: (
        s[:, :N].log_softmax(1).diag().mean() + s[:, :N].log_softmax(0).trace()
    ),
    "loss_and_accuracy": lambda s: (F.cross_entropy(s, rows()), s.argmax(0), s.topk(2, 0).indices),
    "equal_results": lambda s: (s.argmax(0), s.max(0).indices, s.softmax(1).amax(1)),
    "overwritten": lambda s: (s.cos().zero_().sum(0), s.sin().copy_(0.5).sum(0), s.tril(2**62).sum(0)),
    "ties_in_bf16": lambda s: s.round().bfloat16().amax(-1),
    "global_max_first": lambda s: (s - s.max()).exp().sum(-1),
    "both_softmaxes": lambda s: (s.softmax(0).amax(0), s.softmax(1).amax(1)),
    "complex": lambda s: torch.complex(s.cos(), s.sin()).sum(-1).abs(),
    **{x.__name__: x for x in (written_in_part, written_through_a_reshape, written_under_a_mask)},
    **{x.__name__: x for x in (with_no_grad_inside, by_hand_norm, result_written_later)},
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_ops_on_a_product(name):
    streamed(lambda x, y: SPELLINGS[name](x @ y.T), *points())


MAKERS = {
    "einsum_of_one_tensor": lambda x, y: torch.einsum("id,jd->ij", y, y),
    "addmm": lambda x, y: torch.addmm(y[:, 0], x, y.T, alpha=2),
    "bilinear": lambda x, y: F.bilinear(x, x, y[:, :, None] * y[:, None]),
    "outer": lambda x, y: torch.outer(x[:, 0], y[:, 1]),
    "cdist": lambda x, y: torch.cdist(x, y),
    "cdist_by_differences": lambda x, y: torch.cdist(x, y, p=1),
    "cosine": lambda x, y: F.cosine_similarity(x[:, None], y[None], dim=-1),
    "broadcast": lambda x, y: (x[:, None] - y).norm(dim=-1),
    "repeat": lambda x, y: torch.cat([x[:, None].repeat(1, M, 1), y.expand(N, -1, -1)], -1).prod(-1),
    "flattened_repeat": lambda x, y: (x.repeat_interleave(M, 0) * y.repeat(N, 1)).sin().sum(-1).view(N, M),
    "embedding": lambda x, y: (F.embedding((rows()[:, None] + rows(M)) % M, y) * x[:, None]).sum(-1),
    "padded_embedding": lambda x, y: F.embedding((rows()[:, None] + rows(M)) % N, x, padding_idx=2).sum(-1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_makers(name):
    streamed(lambda x, y: MAKERS[name](x, y).tanh().mean(-1), *points())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("batch", [1, 2, 41])
def test_rows_that_are_shifted_and_then_merged_with_the_batch(batch, dynamic):
    def loss(x, y, labels):
        logits = F.linear(x, y)[:, :-1].contiguous()
        return F.cross_entropy(logits.view(-1, M), labels[:, 1:].reshape(-1))

    streamed(
        loss, *points(batch), torch.randint(M, (batch, N)), leaves=max(batch * N, M) * D, dynamic=dynamic
    )


@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_with_a_bias_that_the_region_makes(is_causal):
    def attend(q, slopes):
        if is_causal:
            wide = q.repeat(1, 1, 1, 8).tanh()
            return F.scaled_dot_product_attention(wide, wide, wide, is_causal=True).sum(-1)
        bias = slopes[..., None] * (rows()[:, None] - rows()).abs()
        return F.scaled_dot_product_attention(q, q.flip(-1), q.sin(), bias)

    streamed(attend, torch.randn(5, 2, N, D), torch.randn(5, 2, 1), leaves=10 * N * D)


def test_convolutions_over_the_batch():
    net = torch.nn.Sequential(
        torch.nn.Conv2d(2, 16, 3, padding=1),
        torch.nn.BatchNorm2d(16).eval(),
        torch.nn.ReLU(inplace=True),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.GroupNorm(4, 16),
        torch.nn.MaxPool2d(2),
        torch.nn.ConvTranspose2d(16, 2, 3),
    )
    streamed(net, torch.randn(7, 2, 6, 6), leaves=7 * 2 * 8 * 8)


OWN_OPS = {
    "outer_linear": lambda x: ops.outer_linear(x, x, x[0, :8].flatten(1)[:, :4].repeat(3, 1).detach()),
    "band": lambda x: ops.band_apply(ops.band_scores(x, x, 4, 4).tanh(), x.repeat(1, 1, 1, 9), 4, 4),
    "window_attention": lambda x: ops.window_attention(x, x, x.repeat(1, 1, 1, 9), 1, 1),
    "rel_pos_bias": lambda x: ops.rel_pos_bias(x.repeat(1, 1, 1, 2), x, x),
}


@pytest.mark.parametrize("name", OWN_OPS)
def test_fxfuses_own_ops(name):
    streamed(lambda x: OWN_OPS[name](x).tanh().sum((1, 2, 3)), x := torch.randn(7, 9, 6, 2), leaves=x.numel())


def test_a_block_of_one_image_whose_gradient_has_its_channels_last():
    class Patches(torch.nn.Sequential):
        def forward(self, images):
            tokens = super().forward(images).flatten(2).transpose(1, 2)
            return tokens.cumsum(1)[:, -1].clone()

    net = Patches(torch.nn.Conv2d(2, 8, 3, padding=1), torch.nn.BatchNorm2d(8)).eval()
    streamed(net, torch.randn(3, 2, 4, 5), leaves=8 * 2 * 9, lower="eager")

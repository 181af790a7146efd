"""One small model for each kind of rewrite. Each maps [batch, length, WIDTH] to [batch, ..., WIDTH]."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 16


class Block(nn.Module):
    """Both of its square layers may share one weight."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.keys = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return self.last(self.mix(self.first(x), self.keys(x).tanh(), x).tanh())


class LinearAttention(Block):
    def mix(self, q, k, v):
        return (q @ k.mT / q.shape[1]) @ v


class OuterProduct(Block):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, WIDTH)

    def mix(self, a, b, _):
        outer = torch.einsum("bimc,bjme->bijce", a.unflatten(-1, (4, 4)), b.unflatten(-1, (4, 4)))
        return self.project(outer.flatten(-2))


class Band(Block):
    def mix(self, q, k, v):
        keys, values = (F.pad(x, (0, 0, 2, 2)).unfold(1, 5, 1) for x in (k, v))
        scores = torch.einsum("bid,bidw->biw", q, keys).tanh()
        return (values @ scores[..., None]).squeeze(-1)


class WindowAttention(Block):
    def mix(self, q, k, v):
        position = torch.arange(q.shape[1], device=q.device)
        too_far = (position[:, None] - position).abs() > 2
        return (q @ k.mT / 4).masked_fill(too_far, float("-inf")).softmax(-1) @ v


class BiasedAttention(Block):
    def __init__(self):
        super().__init__()
        self.by_distance = nn.Parameter(torch.randn(7))

    def mix(self, q, k, v):
        position = torch.arange(q.shape[1], device=q.device)
        gap = position[:, None] - position
        scores = q @ k.mT / 4 + self.by_distance[gap.clamp(0, 6)]
        return scores.masked_fill(gap < 0, -1e9).softmax(-1) @ v


class RelPosAttention(Block):
    """Each token is a row of a grid, and each half of its channels a cell."""

    def __init__(self):
        super().__init__()
        self.by_row = nn.Parameter(torch.randn(64, 64, WIDTH // 2) / WIDTH)
        self.by_column = nn.Parameter(torch.randn(2, 2, WIDTH // 2) / WIDTH)

    def mix(self, q, k, v):
        batch, height, _ = q.shape
        grid = q.view(batch, height, 2, -1)
        rows = torch.einsum("bhwc,hkc->bhwk", grid, self.by_row[:height, :height])
        columns = torch.einsum("bhwc,wkc->bhwk", grid, self.by_column)
        q, k, v = (x.reshape(batch, 2 * height, -1) for x in (q, k, v))
        scores = (q @ k.mT / 4).view(batch, height, 2, height, 2) + rows[..., None] + columns[..., None, :]
        return (scores.view(batch, 2 * height, -1).softmax(-1) @ v).reshape(batch, height, WIDTH)


class SegmentScale(Block):
    def __init__(self):
        super().__init__()
        self.weights = nn.Parameter(torch.randn(3))

    def mix(self, q, k, _):
        lengths = torch.arange(3, device=q.device) * 2
        lengths[-1] = q.shape[1] - 2
        return q * self.weights.repeat_interleave(lengths)[:, None] + k


class PairMean(Block):
    def mix(self, q, k, v):
        return (q[:, :, None] + k[:, None]).tanh().mean(2) + v


MODELS = {
    "contraction": LinearAttention,
    "outer_linear": OuterProduct,
    "band": Band,
    "window_attention": WindowAttention,
    "attention": BiasedAttention,
    "rel_pos": RelPosAttention,
    "segment": SegmentScale,
    "stream": PairMean,
}


class AllKinds(nn.Sequential):
    """For checks that are too slow to make once for each kind."""

    def __init__(self):
        super().__init__(*(MODELS[kind]() for kind in sorted(MODELS, key="outer_linear".__eq__)))


def tokens(length=12, batch=3):
    return torch.randn(batch, length, WIDTH)

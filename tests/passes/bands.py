"""What the band tests build their spellings from."""

import torch
import torch.nn.functional as F
from torch import arange, randn

OFFSETS = range(-2, 2)


def dots(x, y):
    return (x * y).sum(-1)


def sliced_dots(x, y, offset):
    n, before, after = x.shape[-2], max(-offset, 0), max(offset, 0)
    return dots(x[..., before : n - after, :], y[..., after : n - before, :]), (before, after)


def neighbours(x, left=3, right=2):
    return arange(x.shape[-2])[:, None] + arange(-left, right + 1)


def clamped(x):
    return neighbours(x).clamp(0, x.shape[-2] - 1)


def off_ends(x):
    return (neighbours(x) < 0) | (neighbours(x) >= x.shape[-2])


def windows(y, left=3, right=2, **pad):
    return F.pad(y, (0, 0, left, right), **pad).unfold(-2, left + right + 1, 1)


def pair(length=13, dtype=torch.float32):
    return randn(2, length, 3, dtype=dtype), randn(2, length, 3, dtype=dtype)


def calls(rewritten):
    return [str(node.target) for node in rewritten.graphs[-1].graph.nodes if node.op.startswith("call")]

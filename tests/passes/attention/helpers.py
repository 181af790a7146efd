import contextlib
import math
from unittest import mock

import torch

from fxfuse.kernels.stream import loop
from fxfuse.kernels.stream.places import length_of
from fxfuse.options import KINDS
from tests.passes.harness import rewritten_like_eager

ALONE = {"disable": [kind for kind in KINDS if kind != "attention"], "attention": True}
B, H, N, D = 2, 2, 43, 4


def operands(queries=N, keys=N, depth=D, dtype=torch.float32):
    return [torch.randn(B, H, length, depth, dtype=dtype) for length in (queries, keys, keys)]


def gaps(q, k=None):
    """From each query to each key."""
    return (
        torch.arange((q if k is None else k).shape[-2], device=q.device)
        - torch.arange(q.shape[-2], device=q.device)[:, None]
    )


def padding(length=N):
    """The second sequence is padded at both ends, so some queries of a window see no key."""
    real = torch.ones(B, length, dtype=torch.bool)
    real[1, :9] = real[1, -12:] = False
    return real


def attended(function, *inputs, leaves=N * N - 1, **options):
    """Checks it against eager, and that no tensor of more than `leaves` elements is made.

    The backward may keep a copy of an input, which the caller is free to refill.
    """
    rewritten = rewritten_like_eager(function, *inputs, **ALONE | options)
    assert "attention" in rewritten.kinds, rewritten.reasons("attention")
    assert options.get("dynamic") or rewritten.largest_tensor(but_inputs=True) <= leaves
    return rewritten


@contextlib.contextmanager
def counting_scores():
    """Gives a list of the share of all scores that each loop computes."""
    shares, blocks_in_reach = [], loop.blocks_in_reach

    def counted(program, inputs, sizes):
        blocks, count = blocks_in_reach(program, inputs, sizes), program.attention.keys + 1
        shares.append(sum(math.prod(map(length_of, x[:count])) for x in blocks) / math.prod(sizes[:count]))
        return blocks

    with mock.patch.object(loop, "blocks_in_reach", counted):
        yield shares

"""The definition of `segment_mul`. It builds one weight for each position."""

from __future__ import annotations

from torch import Tensor


def segment_mul_reference(
    packed: Tensor, weights: Tensor, lengths: Tensor, dim: int = 0, divide: bool = False
) -> Tensor:
    """`weights` has the rank of `packed`, with the segments along `dim`."""
    repeated = weights.repeat_interleave(lengths, dim, output_size=packed.shape[dim])
    return packed / repeated if divide else packed * repeated

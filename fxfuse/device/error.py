"""How far one set of results is from another."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

ELEMENTS_COMPARED_AT_ONCE = 2**24


def largest_error(results: Sequence[Tensor], reference: Sequence[Tensor]) -> float:
    """The largest difference in any tensor, over the largest finite value that the reference has in it."""
    if [x.shape for x in results] != [x.shape for x in reference]:
        return math.inf
    extremes = [_difference_and_size(got, want) for got, want in zip(results, reference) if want.numel()]
    # A gradient that is zero in exact arithmetic, like a key bias's, holds only rounding noise.
    least = 1e-2 * max((size for _, size in extremes), default=0.0) or 1.0
    return max((difference / max(size, least) for difference, size in extremes), default=0.0)


def _difference_and_size(got: Tensor, want: Tensor) -> tuple[float, float]:
    wide = torch.promote_types(want.dtype, torch.float64)
    difference = size = 0.0
    for x, y in zip(*(each.flatten().split(ELEMENTS_COMPARED_AT_ONCE) for each in (got, want))):
        x, y = x.to(wide), y.to(wide)
        apart = (x - y).abs().masked_fill_((x == y) | (x.isnan() & y.isnan()), 0)
        difference = max(difference, apart.nan_to_num_(math.inf, math.inf).max().item())
        size = max(size, y.abs().nan_to_num_(0, 0).max().item())
    return difference, size

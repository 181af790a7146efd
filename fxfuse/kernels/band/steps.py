"""Cuts the work of the PyTorch path into steps that stay in cache."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fxfuse.kernels.band.design import step_bytes
from fxfuse.kernels.dtypes import wide_dtype

Box = tuple[slice, ...]


def step_elements(like: Tensor) -> int:
    return step_bytes(not like.is_cpu) // wide_dtype(like.dtype).itemsize


def boxes(shape: Sequence[int], capacity: int) -> Iterator[Box]:
    """Covers `shape` with boxes of about equal size, each of at most `capacity` cells but at least one."""
    cuts = []
    for size in reversed(shape):
        side = math.ceil(size / math.ceil(size / max(capacity, 1)))
        cuts.append([slice(start, min(start + side, size)) for start in range(0, size, side)])
        capacity //= size
    return itertools.product(*reversed(cuts))

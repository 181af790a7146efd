"""The part of a tensor that one block of a stream needs."""

from __future__ import annotations

from typing import NamedTuple

from fxfuse.ir.sizes import Size


class Cut(NamedTuple):
    """A dim is `[outer, size, inner]` flattened, and the axis runs along the middle from `offset` on.

    In rows of `[batch, time]`, time has `inner = 1`, and the batch has the length of time as its `inner`.
    """

    axis: int
    dim: int  # of a reduction, this may be a label that its result lacks
    inner: Size
    size: Size
    offset: Size = 0


Window = frozenset[Cut]
WHOLE: Window = frozenset()

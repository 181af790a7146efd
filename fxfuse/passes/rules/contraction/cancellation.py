"""How wide the terms must be when a linear map is spread over a sum.

Eager subtracts two positions near 10,000 exactly, and only then rounds. `linear(p) - linear(q)` rounds first,
and the subtraction leaves little but those errors.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fxfuse.ir.values import Op
from fxfuse.kernels.contraction.op import accumulator_for
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.lift.origins import is_move

_TWICE_AS_WIDE = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}


def twice_as_wide(dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    wide = _TWICE_AS_WIDE.get(dtype)
    return None if wide and wide.itemsize > 4 and device.type == "mps" else wide  # Apple's GPUs have no fp64


def dtype_to_spread_in(
    pieces: Sequence[Product], ops: Sequence[Op], has_dense_piece: bool
) -> torch.dtype | None:
    """The last of the ops adds the pieces up. None if no dtype is wide enough."""
    last = ops[-1]
    stages = [op for op in (last, *(op for piece in pieces for op in piece.ops)) if not is_move(op)]
    dtype = reduce(torch.promote_types, (op.result.dtype for op in stages))
    if not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    wide = twice_as_wide(dtype, last.result.fake.device)
    # Eager has rounded each piece that is a sum of products, and one exact piece has only those to cancel.
    # The same dtype then loses a few bits at most. That is worth it only to spare widening the W of
    # `W + B @ A`, and not for a difference, which is usually written because it is small.
    is_rounded = sum(not piece.summed for piece in pieces) <= 1
    subtracts = any(piece.symbolic or piece.scale.real < 0 for piece in pieces)
    if not is_rounded or (wide and (subtracts or not has_dense_piece)):
        return wide
    totals = (op.result.dtype for op in stages if op.name in TOTALS)
    rounded = reduce(torch.promote_types, totals, last.result.dtype)
    return accumulator_for(rounded) if last.name in TOTALS else rounded  # `addmm` adds before it rounds

"""What the Triton kernels share: how they address tensors, and how they read rows off the ends."""

# Triton would read `int` on a kernel's argument as "32 bits".
# ruff: noqa: ANN001, ANN201
# mypy: disable-error-code="no-untyped-def"

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Strided(NamedTuple):
    """A tensor as `[entry, head, row, column]`, with its strides. The fields are kernel arguments."""

    first: Tensor
    entry: int
    head: int
    row: int
    column: int


def operand(tensor: Tensor, backwards: bool = False) -> Strided:
    """`backwards` turns the rows upside down. A result's batch axes always merge without a copy."""
    if tensor.ndim > 4:
        tensor = tensor.flatten(0, -4)
    entry, head, row, column = (0, 0, *tensor.stride())[-4:]
    if backwards:
        return Strided(tensor[..., -1, :], entry, head, -row, column)
    return Strided(tensor, entry, head, row, column)


def heads_of(tensor: Tensor) -> int:
    return tensor.shape[-3] if tensor.ndim > 2 else 1


@triton.jit
def load_rows(columns, row_stride, rows, length, in_depth, fill, EDGE: tl.constexpr):
    """`[row, column]`, given pointers to the columns of row 0. Columns beyond the depth are zero."""
    wanted = in_depth[None, :]
    inside = ((rows >= 0) & (rows < length))[:, None]
    if EDGE == "clamp":
        rows = tl.minimum(tl.maximum(rows, 0), length - 1)
    elif EDGE == "wrap":
        rows = rows % length
        rows = tl.where(rows < 0, rows + length, rows)
    else:
        wanted = wanted & inside
    block = tl.load(columns[None, :] + rows[:, None] * row_stride, mask=wanted, other=0.0)
    if EDGE == "pad":
        block = tl.where(in_depth[None, :] & ~inside, fill, block.to(tl.float32)).to(block.dtype)
    return block

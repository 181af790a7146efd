"""Checks the arguments of the band ops, and puts them in the form that the custom ops take."""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor

from fxfuse.kernels.checks import parse_choice, parse_integer

EDGES = ("fill", "clamp", "wrap")


def offset_runs(left: int | None, right: int | None, offsets: Iterable[int] | None) -> list[int]:
    """The offsets as arithmetic progressions, three numbers for each: first, step and count."""
    if offsets is None and left is not None and right is not None:
        left, right = parse_integer("left", left, 0), parse_integer("right", right, 0)
        return [-left, 1, left + right + 1]
    if offsets is None or left is not None or right is not None:
        raise ValueError(
            f"give either both left and right, or offsets, not left={left}, right={right}, offsets={offsets}"
        )
    if isinstance(offsets, range):
        return [offsets.start, offsets.step, len(offsets)]
    if isinstance(offsets, (Tensor, set, frozenset)) or not isinstance(offsets, Iterable):
        raise TypeError(f"offsets must be a sequence of integers, not {type(offsets).__name__}")
    runs: list[int] = []
    for entry in offsets:
        offset = parse_integer("each offset", entry)
        if runs and runs[-1] == 1 and offset != runs[-3]:
            runs[-2], runs[-1] = offset - runs[-3], 2
        elif runs and offset == runs[-3] + runs[-2] * runs[-1]:
            runs[-1] += 1
        else:
            runs += [offset, 1, 1]
    return runs


def head_dilations(dilation: int | Iterable[int], operand: Tensor) -> list[int]:
    """One dilation for all heads, or one for each."""
    if isinstance(dilation, Tensor):
        raise TypeError("dilation must be an integer or a sequence of integers, not a tensor")
    if isinstance(dilation, str) or not isinstance(dilation, Iterable):
        return [parse_integer("dilation", dilation, 1)]
    dilations = [parse_integer("dilation", each, 1) for each in dilation]
    if operand.ndim < 3 or operand.shape[-3] != len(dilations):
        raise ValueError(
            f"dilation {dilations} must have one entry for each head, "
            f"which is the last of the batch axes {list(operand.shape[:-2])}"
        )
    return dilations


def edge_and_fill(edge: str, fill: float, keyed: Tensor, length: int) -> tuple[str, float]:
    choice = parse_choice("edge", edge, EDGES)
    if not isinstance(fill, (Real, torch.SymFloat)):
        raise TypeError(f"fill must be a number, not {fill!r}")
    if torch.finfo(keyed.dtype).max < abs(fill) < math.inf:
        raise ValueError(f"fill={fill} overflows {keyed.dtype}")
    if choice != "fill" and fill != 0:
        raise ValueError(f"fill={fill} has no meaning with edge={edge!r}")
    if choice != "fill" and keyed.shape[-2] == 0 and length != 0:
        raise ValueError(f"edge={edge!r} needs at least one row to read, not {list(keyed.shape)}")
    return choice, float(fill)

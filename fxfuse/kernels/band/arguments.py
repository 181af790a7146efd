"""Checks the arguments of the band ops, and puts them in the form that the custom ops take."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
EDGES = ("fill", "clamp", "wrap")


def _integer(name: str, value: Any, least: int | None = None) -> int:
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, (bool, Tensor)) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def offset_runs(left: int | None, right: int | None, offsets: Iterable[int] | None) -> list[int]:
    """The offsets as arithmetic progressions, three numbers for each: first, step and count."""
    if offsets is None and left is not None and right is not None:
        left, right = _integer("left", left, 0), _integer("right", right, 0)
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
        offset = _integer("each offset", entry)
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
        return [_integer("dilation", dilation, 1)]
    dilations = [_integer("dilation", each, 1) for each in dilation]
    if operand.ndim < 3 or operand.shape[-3] != len(dilations):
        raise ValueError(
            f"dilation {dilations} must have one entry for each head, "
            f"which is the last of the batch axes {list(operand.shape[:-2])}"
        )
    return dilations


def edge_and_fill(edge: str, fill: float, keyed: Tensor, length: int) -> tuple[str, float]:
    choice = edge.strip().lower() if isinstance(edge, str) else edge
    if choice not in EDGES:
        raise ValueError(f"edge must be one of {', '.join(EDGES)}, not {edge!r}")
    if not isinstance(fill, (Real, torch.SymFloat)):
        raise TypeError(f"fill must be a number, not {fill!r}")
    if torch.finfo(keyed.dtype).max < abs(fill) < math.inf:
        raise ValueError(f"fill={fill} overflows {keyed.dtype}")
    if choice != "fill" and fill != 0:
        raise ValueError(f"fill={fill} has no meaning with edge={edge!r}")
    if choice != "fill" and keyed.shape[-2] == 0 and length != 0:
        raise ValueError(f"edge={edge!r} needs at least one row to read, not {list(keyed.shape)}")
    return choice, float(fill)


def broadcast_operands(names: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both with the same batch axes. `names` has a letter for each."""
    for name, operand in zip(names, (a, b)):
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(operand).__name__}")
        if operand.dtype not in DTYPES:
            raise TypeError(f"{name} must be fp16, bf16, fp32 or fp64, not {operand.dtype}")
        if operand.ndim < 2:
            raise ValueError(f"{name} must have at least two axes, not {list(operand.shape)}")
    if a.dtype != b.dtype:
        raise TypeError(f"{names[0]} is {a.dtype} but {names[1]} is {b.dtype}")
    if a.device != b.device:
        raise ValueError(f"{names[0]} is on {a.device} but {names[1]} is on {b.device}")
    if a.ndim == b.ndim and a.shape[:-2] == b.shape[:-2]:
        return a, b
    try:
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except RuntimeError:
        raise ValueError(
            f"the batch axes of {names[0]} {list(a.shape)} and {names[1]} {list(b.shape)} do not broadcast"
        ) from None
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)

"""The checks of arguments that several ops make. Dynamo must be able to trace them."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import DTYPES


def parse_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """The choice that `value` spells, whatever its case, spaces, hyphens and underscores."""
    if isinstance(value, str):
        if value in choices:
            return value
        for choice in choices:
            if _letters(choice) == _letters(value):
                return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")


def _letters(text: str) -> str:
    return "".join(text.split()).replace("_", "").replace("-", "").lower()


def parse_integer(name: str, value: Any, least: int | None = None) -> int:
    """Takes NumPy's integers and scalar tensors too, and leaves a symbolic size symbolic."""
    if isinstance(value, Tensor) and value.ndim == 0:
        value = value.item()
    if isinstance(value, (bool, Tensor)) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number: Any = value if isinstance(value, (int, torch.SymInt)) else operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def check_floats(op: str, **tensors: Tensor) -> None:
    """All are of one floating-point dtype and on one device."""
    first_name, first = next(iter(tensors.items()))
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {type(x).__name__}")
        if x.dtype not in DTYPES:
            raise TypeError(f"{op}: {name} must be fp16, bf16, fp32 or fp64, not {x.dtype}")
        if x.dtype != first.dtype:
            raise TypeError(f"{op}: {first_name} is {first.dtype} but {name} is {x.dtype}")
        if x.device != first.device:
            raise ValueError(f"{op}: {first_name} is on {first.device} but {name} is on {x.device}")


def check_matrices(op: str, **tensors: Tensor) -> None:
    """As `check_floats`, and all are matrices or batches of them."""
    check_floats(op, **tensors)
    for name, x in tensors.items():
        if x.ndim < 2:
            raise ValueError(f"{op}: {name} must have at least two axes, not {list(x.shape)}")


def with_same_batch(op: str, own_axes: int, **pair: Tensor) -> tuple[Tensor, Tensor]:
    """Broadcasts all but the last `own_axes` axes of two tensors."""
    (a_name, a), (b_name, b) = pair.items()
    if a.ndim == b.ndim and a.shape[:-own_axes] == b.shape[:-own_axes]:
        return a, b
    try:
        batch = torch.broadcast_shapes(a.shape[:-own_axes], b.shape[:-own_axes])
    except RuntimeError:
        raise ValueError(
            f"{op}: the batch axes of {a_name} {list(a.shape)} and {b_name} {list(b.shape)} do not broadcast"
        ) from None
    return a.expand(*batch, *[-1] * own_axes), b.expand(*batch, *[-1] * own_axes)


def expanded(op: str, name: str, x: Tensor, shape: Sequence[int]) -> Tensor:
    sizes = zip(reversed(x.shape), reversed(shape))
    if x.ndim > len(shape) or not all(size == wanted or size == 1 for size, wanted in sizes):
        raise ValueError(f"{op}: {name} {list(x.shape)} does not broadcast to {list(shape)}")
    return x.expand(shape)


def check_writable(op: str, name: str, x: Tensor) -> None:
    if x.numel() and any(size > 1 and not stride for size, stride in zip(x.shape, x.stride())):
        raise RuntimeError(
            f"{op}: {name} is expanded, so several of its elements share one memory location; clone it first"
        )

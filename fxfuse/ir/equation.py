"""Reads an einsum equation the way `torch.einsum` does."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

Label = str | int  # a letter, or a dim of the ellipsis counted from its right end (-1, -2, ...)
_SUBSCRIPTS = re.compile(r"([A-Za-z ]*)(?:(\.\.\.)([A-Za-z ]*))?")


class Equation(NamedTuple):
    operands: tuple[tuple[Label, ...], ...]
    output: tuple[Label, ...]


def parse_equation(equation: str, ranks: Sequence[int]) -> Equation:
    left, arrow, right = equation.partition("->")
    parts = left.split(",")
    if len(parts) != len(ranks):
        raise ValueError(f"the equation has {len(parts)} operands but {len(ranks)} were given")
    operands = tuple(_operand_labels(part, rank) for part, rank in zip(parts, ranks))
    counts = Counter(label for labels in operands for label in labels)
    ellipsis = sorted(label for label in counts if isinstance(label, int))
    if not arrow:
        once = sorted(label for label, count in counts.items() if isinstance(label, str) and count == 1)
        return Equation(operands, (*ellipsis, *once))
    before, dots, after = _split(right)
    output: tuple[Label, ...] = (*before, *(ellipsis if dots else ()), *after)
    for label in output:
        if label not in counts:
            raise ValueError(f"the output label {label} is in no operand")
        if output.count(label) > 1:
            raise ValueError(f"the output repeats the label {label}")
    return Equation(operands, output)


def label_sizes(operands: Sequence[Sequence[Label]], shapes: Sequence[Sequence[Any]]) -> dict[Label, Any]:
    sizes: dict[Label, Any] = {}
    for labels, shape in zip(operands, shapes):
        own: dict[Label, Any] = {}
        for label, size in zip(labels, shape):
            if own.setdefault(label, size) != size:
                raise ValueError(f"the label {label} is both {own[label]} and {size} in one operand")
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size != 1 and size != sizes[label]:
                name = "the ellipsis" if isinstance(label, int) else f"the label {label}"
                raise ValueError(f"{name} has sizes {sizes[label]} and {size}, which do not broadcast")
    return sizes


def einsum_shape(equation: str, *shapes: Sequence[int]) -> torch.Size:
    """The shape of `torch.einsum(equation, ...)` on operands of these shapes.

    Raises:
        ValueError: where `torch.einsum` would refuse them.
    """
    if not isinstance(equation, str):
        raise TypeError(f"the equation must be a string, not {type(equation).__name__}")
    sizes = [_as_size(shape) for shape in shapes]
    try:
        if any(size < 0 for shape in sizes for size in shape):
            raise ValueError("a size is negative")
        operands, output = parse_equation(equation, [len(shape) for shape in sizes])
        size_of = label_sizes(operands, sizes)
    except ValueError as error:
        quoted = ", ".join(str(tuple(shape)) for shape in sizes) or "none"
        raise ValueError(f"einsum {equation!r} on shapes {quoted}: {error}") from None
    return torch.Size(size_of[label] for label in output)


def _as_size(shape: Any) -> torch.Size:
    if isinstance(shape, torch.Tensor):
        raise TypeError("einsum_shape takes shapes, not tensors: pass each operand's .shape")
    try:
        return torch.Size(shape)
    except TypeError:
        raise TypeError(f"a shape must be a sequence of whole numbers, not {shape!r}") from None


def _split(subscripts: str) -> tuple[str, bool, str]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if not match:
        raise ValueError(f"{subscripts!r} may hold only letters, spaces and one '...'")
    return match[1].replace(" ", ""), bool(match[2]), (match[3] or "").replace(" ", "")


def _operand_labels(subscripts: str, rank: int) -> tuple[Label, ...]:
    before, dots, after = _split(subscripts)
    hidden = rank - len(before) - len(after)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"{subscripts!r} does not fit an operand of {rank} dims")
    return (*before, *range(-hidden, 0), *after)

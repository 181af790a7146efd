"""A contraction as labels and sizes alone."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch

Labels = tuple[int, ...]


@dataclass(frozen=True)
class Network:
    """The sum, over every label not in `output`, of the product of the operands.

    A label is a place in `sizes`. Each operand and the output list theirs once, in the order of memory.
    """

    operands: tuple[Labels, ...]
    output: Labels
    sizes: tuple[int, ...]
    dtype: torch.dtype  # in which it is computed
    trained: frozenset[int] = frozenset()  # the operands that need a gradient
    converted: frozenset[int] = frozenset()  # the operands that arrive in another dtype
    is_scaled: bool = False  # by a number, which is no operand
    fuses_onward: bool = False  # Inductor merges a last pointwise step into the result's reader

    def count(self, labels: Iterable[int]) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def bytes(self, labels: Iterable[int]) -> int:
        return self.count(labels) * self.dtype.itemsize

    def gradient(self, place: int) -> Network:
        """That of one operand. The result's gradient comes last among the operands."""
        others = [*self.operands[:place], *self.operands[place + 1 :], self.output]
        present = {label for labels in others for label in labels}
        output = tuple(label for label in self.operands[place] if label in present)
        return Network(tuple(others), output, self.sizes, self.dtype)

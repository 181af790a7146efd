"""A tensor with one axis to a dim."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.ir.index import Axis
from fxfuse.kernels.contraction.steps import arranged


class Labeled(NamedTuple):
    tensor: Tensor
    axes: tuple[Axis, ...]

    def to(self, dtype: torch.dtype) -> Labeled:
        return self if self.tensor.dtype == dtype else self._replace(tensor=self.tensor.to(dtype))

    def aligned(self, axes: Sequence[Axis]) -> Tensor:
        """The tensor in this order of axes, with a dim of size 1 for each that it lacks."""
        return arranged(self.tensor, self.axes, axes)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    assert len(order) == tensor.ndim
    return tensor if list(order) == sorted(order) else tensor.permute(list(order))

"""The calls by which a configuration of the relative-position kernels proves itself."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxfuse.kernels.rel_pos.design import SMALL_GRID
from fxfuse.kernels.trials import Draw, Run, Trial


@dataclass(frozen=True)
class BiasTrial(Trial):
    height: int = 64  # only the next power of two counts
    width: int = 64
    backward: bool = False

    @property
    def kernel(self) -> str:
        return "rel_pos_bias" + " backward" * self.backward

    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        height = self.height - (self.height > 2)
        scores, rows, columns = (draw(2, 3 * scale**2, x) for x in (height * self.width, height, self.width))
        if self.backward:
            return lambda kernels: torch.ops.fxfuse.rel_pos_bias_backward(scores, height, self.width, kernels)
        return lambda kernels: [torch.ops.fxfuse.rel_pos_bias(scores, rows, columns, kernels)]


@dataclass(frozen=True)
class AttentionTrial(Trial):
    depth: int = 64
    value_depth: int = 64
    group: int = 1
    width: int = 64
    is_small: bool = False
    backward: bool = False

    @property
    def kernel(self) -> str:
        return "rel_pos_attention" + " backward" * self.backward

    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        height = SMALL_GRID // self.width + (0 if self.is_small else 2 * scale - 1)
        heads, queries, ops = min(scale, 16), 130 * scale, torch.ops.fxfuse
        sizes = self.depth, self.value_depth, height, self.width
        q, grad, rows, columns = (draw(1, heads * self.group, queries, size) for size in sizes)
        k, v = (draw(1, heads, height * self.width, size) for size in sizes[:2])
        operands = [q, k, v, rows, columns]
        if not self.backward:  # the paths split the log-sum-exp in different places
            return lambda kernels: _joined(*ops.rel_pos_attention(*operands, None, kernels))
        saved = ops.rel_pos_attention(*operands, None, "torch")
        return lambda kernels: ops.rel_pos_attention_backward(grad, operands, *saved, None, kernels)


def _joined(out: torch.Tensor, log_sum: torch.Tensor) -> list[torch.Tensor]:
    return [out, log_sum.sum(-1)]

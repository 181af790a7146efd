"""The call by which a configuration of the window kernels proves itself."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxfuse.kernels.trials import Draw, Run, Trial
from fxfuse.kernels.window_attention.design import NARROW_WINDOW


@dataclass(frozen=True)
class WindowTrial(Trial):
    depth: int = 64
    value_depth: int = 64
    group: int = 1
    is_narrow: bool = False
    is_dilated: bool = False
    is_padded: bool = False
    backward: bool = False

    @property
    def kernel(self) -> str:
        return "window_attention" + " backward" * self.backward

    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        reach, dilation = 40 if self.is_narrow else NARROW_WINDOW // 2 + 5, 1 + self.is_dilated
        length, heads = 150 * dilation * scale, min(scale, 16)
        q, grad = (draw(1, heads * self.group, length, size) for size in (self.depth, self.value_depth))
        k, v = (draw(1, heads, length, size) for size in (self.depth, self.value_depth))
        padding = (draw(length) > -1).expand(q.shape[:3]) if self.is_padded else None
        settings, ops = (padding, reach, reach, dilation, 0, None, "zero"), torch.ops.fxfuse
        if not self.backward:
            return lambda kernels: ops.window_attention(q, k, v, *settings, kernels)
        saved = ops.window_attention(q, k, v, *settings, "torch")
        return lambda kernels: ops.window_attention_backward(grad, q, k, v, *saved, *settings, kernels)

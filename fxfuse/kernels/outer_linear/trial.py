"""The call by which a design of `outer_linear` proves its kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.outer_linear import torch_path
from fxfuse.kernels.outer_linear.design import ALIGNMENT, LARGEST_TILE, Order, Schedule, Sizes
from fxfuse.kernels.outer_linear.torch_path import Needs, Operands
from fxfuse.kernels.trials import Draw, Run, Trial


@dataclass(frozen=True)
class OuterTrial(Trial):
    order: Order = Order.OUTER_FIRST
    j: int = 32
    m: int = 128
    c: int = 32
    e: int = 32
    z: int = 128
    is_mirrored: bool = False
    divides: bool = True
    has_bias: bool = True
    backward: bool = False

    @staticmethod
    def of(schedule: Schedule, divides: bool, has_bias: bool) -> OuterTrial:
        _, _, j, m, c, e, z = schedule.sizes
        sizes = _shortened(j), _shortened(m), c, e, z
        return OuterTrial(
            schedule.dtype, schedule.order, *sizes, schedule.mirrored, divides, has_bias, schedule.backward
        )

    @property
    def kernel(self) -> str:
        return f"outer_linear{' backward' * self.backward} ({self.order.value})"

    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        i, j = (3, self.j) if scale == 1 else (12 * scale,) * 2
        sizes = Sizes(1, i, j, self.m, self.c, self.e, self.z)
        weight = draw(1, self.z, self.c, self.e) / (self.m * self.c * self.e) ** 0.5
        divisor = draw(1, i, j).abs() + 1 if self.divides else None
        operands = Operands(draw(1, i, self.m, self.c), draw(1, j, self.m, self.e), weight, divisor)
        bias, grad = draw(self.z) if self.has_bias else None, draw(1, i, j, self.z)
        if self.is_mirrored:
            operands, grad = operands.mirrored(), grad.transpose(1, 2).contiguous()
        ours = Schedule(
            self.order, sizes, sizes, self.dtype, True, True, False, self.backward, self.is_mirrored
        )
        order = Order.OUTER_FIRST if self.order is Order.ONE_KERNEL else self.order
        schedules = {"triton": ours, "torch": replace(ours, order=order, triton=False, widened=grad.is_cpu)}

        def forward(kernels: str) -> list[Tensor]:
            out = torch.empty_like(grad)
            torch_path.forward(operands, bias, out, schedules[kernels])
            return [out]

        def backward(kernels: str) -> list[Tensor]:
            a, b = torch.zeros_like(operands.a), torch.zeros_like(operands.b)
            total = torch.zeros_like(operands.weight, dtype=wide_dtype(self.dtype))
            sums = Operands(
                a, b, total, None if operands.divisor is None else torch.zeros_like(operands.divisor)
            )
            torch_path.backward(
                grad, operands, sums, Needs(True, True, True, self.divides), schedules[kernels]
            )
            return [x for x in sums if x is not None]

        return backward if self.backward else forward


def _shortened(size: int) -> int:
    """A length that needs the same tiles, and is aligned only if this one is."""
    return size if size <= LARGEST_TILE.m else LARGEST_TILE.m + ALIGNMENT + bool(size % ALIGNMENT)

"""The two kinds of matrix product that the blocks are made of, in PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.kernels import batched_matmul
from fxfuse.kernels.matmul import add_product_, onednn_matmul, product, suits_onednn

# With fewer rows than this in each matrix, a copy into one tall matrix costs less than many small GEMMs.
FEW_ROWS = 32


class TorchProducts:
    """With `onednn`, large products go to oneDNN, whose results and packed operands take more memory."""

    def __init__(self, onednn: bool) -> None:
        self._onednn = onednn

    def matmul(self, x: Tensor, y: Tensor, out: Tensor | None = None) -> Tensor:
        if self._onednn and batched_matmul.suits(*(wide := _with_one_batch(x, y))):
            return product(*wide, out)
        if self._onednn and suits_onednn(y, x.shape[-2]):
            if x.mT.is_contiguous() and y.shape[:-2].numel() < x.shape[:-2].numel():
                # oneDNN reads only its right side transposed, so the smaller operand is the one to copy.
                return onednn_matmul(y.mT, x.mT, None if out is None else out.mT).mT
            return onednn_matmul(x, y, out)
        if x.is_cpu and x.dtype == torch.bfloat16:
            # oneDNN gets a copy of a broadcast matrix for each product, so transpose it once beforehand.
            x, y = (each.contiguous() if each.shape[1] == 1 else each for each in (x, y))
        return torch.matmul(x, y, out=out)

    def project(
        self, x: Tensor, y: Tensor, out: Tensor, divisor: Tensor | None = None, bias: Tensor | None = None
    ) -> None:
        """`out[n, i, p, q] = (sum over k of x[n, i, p, k] * y[n, i, q, k]) / divisor[n, i, p] + bias[q]`.

        The first two axes of `x` and `y` broadcast.
        """
        if divisor is not None and x.dtype == torch.float16:  # the undivided sum might overflow
            x, divisor = torch.div(x, divisor[..., None], out=torch.empty_like(x)), None
        result = out
        if x.shape[2] < FEW_ROWS and y.shape[1] == 1:
            result = (x.flatten(1, 2) @ y[:, 0].mT).view(out.shape)
        elif out.dtype != x.dtype:
            result = self.matmul(x, y.mT)
        elif out.stride(-1) == 1:
            self.matmul(x, y.mT, out)
        else:
            self.matmul(y, x.mT, out.mT)
        if divisor is not None:
            result /= divisor[..., None]
        if bias is not None:
            result += bias
        if result is not out:
            out.copy_(result)

    def accumulate(self, x: Tensor, y: Tensor, total: Tensor) -> None:
        """`total[n, q, k] += sum over i and p of x[n, i, p, q] * y[n, i, p, k]`."""
        if total.dtype != x.dtype:
            total += torch.bmm(x.flatten(1, 2).mT, y.flatten(1, 2))
        elif self._onednn and len(total) == 1 and batched_matmul.suits(x[0, 0].mT, y[0, 0]):
            for left, right in zip(x[0], y[0]):
                add_product_(total[0], left.mT, right)
        elif x.is_cpu and len(total) == 1 and x.shape[2] >= FEW_ROWS:
            total[0].addbmm_(x[0].mT, y[0])  # on a GPU this would be a launch for each matrix
        else:
            total.baddbmm_(x.flatten(1, 2).mT, y.flatten(1, 2))


def _with_one_batch(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return x.expand(*batch, -1, -1), y.expand(*batch, -1, -1)

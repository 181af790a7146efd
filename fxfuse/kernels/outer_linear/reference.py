"""The definition of `outer_linear`. It builds the whole outer product."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.kernels.dtypes import wide_dtype


def outer_linear_reference(
    a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None, divisor: Tensor | None = None
) -> Tensor:
    wide = wide_dtype(a.dtype)
    outer = torch.einsum("...imc,...jme->...ijce", a.to(wide), b.to(wide))
    out = outer.flatten(-2) @ weight.to(wide).T
    if divisor is not None:
        out = out / divisor[..., None]
    if bias is not None:
        out = out + bias
    return out.to(a.dtype)

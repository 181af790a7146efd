"""A copy for the backward to save. Inductor would drop a clone, and save memory that is written later."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.kernels.registry import custom_op


@custom_op("snapshot")
def snapshot(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor).copy_(tensor)


snapshot.register_fake(lambda tensor: torch.empty_like(tensor))
snapshot.register_autograd(
    lambda ctx, grad: grad, setup_context=lambda ctx, **_: ctx.set_materialize_grads(False)
)

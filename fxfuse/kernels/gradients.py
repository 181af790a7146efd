"""Gradients that can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxfuse.internals.autograd import without_autocast


def differentiable_gradients(
    definition: Callable[..., Tensor], operands: Sequence[Tensor | None], grad: Tensor
) -> list[Tensor | None]:
    """For `create_graph=True`: the definition's own gradients, which do hold its large temporary."""
    # Views keep the operands apart where one is, or was computed from, another.
    views = [x if x is None else x.view_as(x) for x in operands]
    wanted = [x for x in views if x is not None and x.requires_grad]
    with without_autocast():
        out = definition(*views)
        found = iter(torch.autograd.grad(out, wanted, grad.to(out.dtype), create_graph=True))
    return [next(found) if x is not None and x.requires_grad else None for x in views]

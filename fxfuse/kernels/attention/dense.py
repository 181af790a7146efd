"""Attention of a few queries to a span of keys, in PyTorch: the step that the PyTorch paths repeat.

Tensors are `[B, H, length, D]` in fp32 or fp64; k and v may have fewer heads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fxfuse.internals.attention import cpu_flash, cpu_flash_backward
from fxfuse.kernels import batched_matmul
from fxfuse.kernels.matmul import Factor, add_product_, product
from fxfuse.planner.blocks import boxes, step_bytes

Heads = tuple[slice, slice]  # some heads of some batch entries
LOG2_E = math.log2(math.e)
LEAST_MASS = 2.0**-30  # under a smaller sum, weights times values come near to underflow
LARGEST_EXACT_LOGIT = 2.0**12  # the flash backward rounds a logit otherwise than its forward did


def step_elements(like: Tensor) -> int:
    """How many scores a step may hold, in fp32."""
    return step_bytes(not like.is_cpu) // 4


def head_groups(q: Tensor, k: Tensor, most: int) -> Iterator[tuple[Heads, Heads]]:
    """Indices into q and into k that take up to `most` key heads at a time, and at least one."""
    group = q.shape[1] // k.shape[1]
    for entries, heads in boxes(k.shape[:2], most):
        yield (entries, slice(heads.start * group, heads.stop * group)), (entries, heads)


def by_key_head(x: Tensor, k: Tensor) -> Tensor:
    """Stacks the rows of the query heads that read one key head."""
    return x.reshape(*k.shape[:2], -1, x.shape[3])


def flash_serves(q: Tensor, v: Tensor) -> bool:
    return q.is_cpu and q.shape[3] == v.shape[3]


def logits_of(q: Tensor, k: Tensor, bias: Tensor, scale: float) -> Tensor:
    return Factor(k.mT).add_product_(q.new_empty(*q.shape[:3], k.shape[2]).copy_(bias), q, scale)


def attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float, is_mask: bool = False
) -> tuple[Tensor, Tensor]:
    """The result and the log-sum-exp. A row whose bias is all -inf gives zeros, and any log-sum-exp.

    With `is_mask`, -inf hides even a score that is NaN, as `masked_fill` does.
    """
    if flash_serves(q, v):
        out, log_sum = cpu_flash(q, k, v, bias, scale)
        if not (is_mask and math.isnan(out[..., 0].sum())):
            return out, log_sum
    logits = logits_of(q, k, bias, scale)
    if is_mask:
        logits.masked_fill_(bias.isneginf(), -torch.inf)
    top, weights = logits.amax(3, keepdim=True), logits.softmax(3)
    out = product(by_key_head(weights, v), v).view(*q.shape[:3], -1).masked_fill_(top.isneginf(), 0)
    return out, top - weights.amax(3, keepdim=True).log()  # logsumexp is slow on -inf


def unshifted_sums(base_2_logits: Tensor, v: Factor) -> tuple[Tensor, Tensor]:
    """Of the weighted values and of the weights, without the two passes that subtract each row's maximum.

    It overwrites the logits.
    """
    weights = base_2_logits.exp2_()  # exp is up to 100 times slower where it underflows
    mass = weights.sum(3, keepdim=True)
    return v.product(weights), mass


def normalise_if_safe(total: Tensor, mass: Tensor, out: Tensor, log_sum: Tensor) -> bool:
    """Says whether the unshifted sums stayed in range. Only for the CPU, where the answer costs no wait."""
    if not (mass.min().item() >= LEAST_MASS and math.isfinite(mass.max().item() + total.sum().item())):
        return False
    torch.div(total, mass, out=out)
    log_sum.copy_(mass.log_())
    return True


def attend_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sum: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, under a mask. `log_sum` is +inf where it hides a whole row."""
    if flash_serves(q, v) and log_sum.nan_to_num(posinf=0).abs_().max() < LARGEST_EXACT_LOGIT:
        if batched_matmul.suits(q, k.mT):
            shifted = torch.add(
                log_sum * -LOG2_E, bias, alpha=LOG2_E, out=q.new_empty(*q.shape[:3], k.shape[2])
            )
            weights = add_product_(shifted, q, k.mT, scale * LOG2_E).exp2_()
            gradients = gradients_from_weights(grad, q, k, Factor(k), Factor(v.mT), out, weights, scale)[:3]
        else:
            gradients = cpu_flash_backward(grad, q, k, v, out, log_sum, bias, scale)
        if not math.isnan(gradients[0][..., 0].sum()):
            return gradients
    logits = logits_of(q, k, bias, scale).masked_fill_(bias.isneginf(), -torch.inf)
    weights = logits.softmax(3).masked_fill_(log_sum.isposinf(), 0)
    return gradients_from_weights(grad, q, k, Factor(k), Factor(v.mT), out, weights, scale)[:3]


def gradients_from_weights(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    keys: Factor,
    values: Factor,
    out: Tensor,
    weights: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the logits. The last takes the place of the weights.

    `keys` is made from k, and `values` from the transpose of v.
    """
    stacked = by_key_head(weights, k)
    grad_v = product(stacked.mT, by_key_head(grad, k))
    weights *= values.product(grad).sub_(torch.linalg.vecdot(grad, out)[..., None])
    return keys.product(weights).mul_(scale), product(stacked.mT, by_key_head(q * scale, k)), grad_v, weights

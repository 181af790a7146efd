"""`outer_linear`: the public function, its registration and its gradients."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.checks import expanded, with_same_batch
from fxfuse.kernels.dispatch import kernel_choice, use_triton
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.gradients import differentiable_gradients
from fxfuse.kernels.launch import gpu_of
from fxfuse.kernels.memory import with_huge_pages
from fxfuse.kernels.outer_linear import arguments, torch_path
from fxfuse.kernels.outer_linear.design import Schedule, Sizes, choose_schedule
from fxfuse.kernels.outer_linear.reference import outer_linear_reference
from fxfuse.kernels.outer_linear.torch_path import Needs, Operands
from fxfuse.kernels.outer_linear.trial import OuterTrial
from fxfuse.kernels.registry import custom_op
from fxfuse.planner.machine import family_of, fixed_machine, prefers_onednn


def outer_linear(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    divisor: Tensor | None = None,
    *,
    kernels: str = "auto",
    memory_budget: int | None = None,
) -> Tensor:
    """A linear layer over summed outer products, which neither pass holds.

        out[..., i, j, z] = (sum over m, c, e of a[..., i, m, c] * b[..., j, m, e] * weight[z, c * E + e])
                            / divisor[..., i, j] + bias[z]

    Args:
        a: `[..., I, M, C]`.
        b: `[..., J, M, E]`, in the dtype of `a`. The batch axes of the two broadcast.
        weight: `[Z, C * E]`, in the dtype of `a`.
        bias: `[Z]`, in the dtype of `a`. It is added after the division.
        divisor: broadcastable to `[..., I, J]`, in any floating-point dtype.
        kernels: `"auto"`, `"triton"` or `"torch"`.
        memory_budget: the most bytes that either pass may hold beyond operands, result and gradients.

    Returns:
        A contiguous `[..., I, J, Z]` in the dtype of `a`, differentiable in all five tensors.
    """
    arguments.check_types(a, b, weight, bias, divisor)
    arguments.check_shapes(a, b, weight, bias)
    arguments.check_budget(memory_budget)
    a, b = with_same_batch("outer_linear", 3, a=a, b=b)
    if divisor is not None:
        divisor = expanded("outer_linear", "divisor", divisor.to(a.device), (*a.shape[:-2], b.shape[-3]))
    return _forward(a, b, weight, bias, divisor, kernel_choice(kernels), memory_budget)


def _with_one_batch_axis(*tensors: Tensor | None, batch: torch.Size) -> list[list[Any]]:
    """Sets of views that cover the tensors: a single set, unless some strides keep batch axes apart."""
    try:
        return [[x if x is None else x.view(math.prod(batch), *x.shape[len(batch) :]) for x in tensors]]
    except RuntimeError:
        axes: list[Any] = [range(size) for size in batch]
        axes[batch.index(max(batch))] = [slice(None)]
        return [[x if x is None else x[index] for x in tensors] for index in itertools.product(*axes)]


def _empty_result(a: Tensor, b: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return a.new_empty(*a.shape[:-2], b.shape[-3], weight.shape[0])


def _empty_gradients(
    grad: Tensor, a: Tensor, b: Tensor, weight: Tensor, divisor: Tensor | None, needs: list[bool], *_: Any
) -> list[Tensor]:
    return [
        x.new_empty(x.shape) for x, needed in zip((a, b, weight, divisor), needs) if needed and x is not None
    ]


def _operands(weight: Tensor, a: Tensor, b: Tensor, divisor: Tensor | None) -> Operands:
    return Operands(a, b, weight.view(1, -1, a.shape[-1], b.shape[-1]), divisor)


def _schedule(
    operands: Operands, has_bias: bool, kernels: str, memory_budget: int | None, **which_pass: Any
) -> Schedule:
    a, b, weight, divisor = operands
    (batch, i, m, c), (_, j, _, e), z = a.shape, b.shape, weight.shape[1]

    def schedule_for(kernels: str) -> Schedule:
        family = family_of(a.device)
        if kernels == "triton" and a.is_cpu:  # in the interpreter, or compiled ahead of time for some card
            family = "sm_90" if gpu_of(a.device).is_hopper else "sm_80"
        sizes, onednn = Sizes(batch, i, j, m, c, e, z), a.is_cpu and prefers_onednn()
        machine = fixed_machine(family)
        return choose_schedule(sizes, a.dtype, machine, kernels, memory_budget, onednn=onednn, **which_pass)

    def trial() -> OuterTrial | None:
        schedule = schedule_for(kernels)
        return OuterTrial.of(schedule, divisor is not None, has_bias) if schedule.triton else None

    return schedule_for(kernels if use_triton(kernels, a, trial) else "torch")


@custom_op("outer_linear")
def _forward(
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    divisor: Tensor | None,
    kernels: str,
    memory_budget: int | None,
) -> Tensor:
    out = with_huge_pages(_empty_result(a, b, weight))
    if a.numel() and b.numel() and weight.numel():
        for part, *views in _with_one_batch_axis(out, a, b, divisor, batch=a.shape[:-3]):
            operands = _operands(weight, *views)
            torch_path.forward(
                operands, bias, part, _schedule(operands, bias is not None, kernels, memory_budget)
            )
        return out
    out.zero_()  # a sum of no terms
    if divisor is not None:
        out /= divisor[..., None]
    return out if bias is None else out.add_(bias)


@custom_op("outer_linear_backward")
def _backward(
    grad: Tensor,
    a: Tensor,
    b: Tensor,
    weight: Tensor,
    divisor: Tensor | None,
    needs: list[bool],
    kernels: str,
    memory_budget: int | None,
) -> list[Tensor]:
    """The gradients of those of `a`, `b`, `weight` and `divisor` that `needs` marks."""
    needed = Needs(*needs)
    grad_a, grad_b = _zeros(a, needed.a, a.dtype), _zeros(b, needed.b, b.dtype)
    grad_weight = _zeros(weight, needed.weight, wide_dtype(weight.dtype))
    grad_divisor = None if divisor is None else _zeros(divisor, needed.divisor, divisor.dtype)
    if a.numel() and b.numel() and weight.numel():
        batched = (grad, a, b, divisor, grad_a, grad_b, grad_divisor)
        for part, *views in _with_one_batch_axis(*batched, batch=a.shape[:-3]):
            operands, gradients = _operands(weight, *views[:3]), _operands(grad_weight, *views[3:])
            copies = (divisor is not None or not part.is_contiguous()) + needed.divisor
            schedule = _schedule(operands, False, kernels, memory_budget, backward=True, grad_copies=copies)
            torch_path.backward(part, operands, gradients, needed, schedule)
    found = zip((grad_a, grad_b, grad_weight, grad_divisor), (a, b, weight, divisor), needs)
    return [g.to(x.dtype) for g, x, wanted in found if wanted and g is not None and x is not None]


def _zeros(like: Tensor, needed: bool, dtype: torch.dtype) -> Tensor:
    """A gradient to add to. One that is not needed has only its shape, and takes no memory."""
    return torch.zeros(like.shape, dtype=dtype, device=like.device if needed else "meta")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, weight, _, divisor, ctx.kernels, ctx.memory_budget = inputs
    ctx.save_for_backward(a, b, weight, divisor)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:5])
    needs_bias = needs.pop(3)
    a, b, weight, divisor = ctx.saved_tensors
    if not any(needs):
        grad_a = grad_b = grad_weight = grad_divisor = None
    elif torch.is_grad_enabled():
        grad_a, grad_b, grad_weight, _, grad_divisor = differentiable_gradients(
            outer_linear_reference, (a, b, weight, None, divisor), grad
        )
    else:
        found = iter(_backward(grad, a, b, weight, divisor, needs, ctx.kernels, ctx.memory_budget))
        grad_a, grad_b, grad_weight, grad_divisor = (next(found) if needed else None for needed in needs)
    grad_bias = grad.sum(tuple(range(grad.ndim - 1)), dtype=grad.dtype) if needs_bias else None
    return grad_a, grad_b, grad_weight, grad_bias, grad_divisor, None, None


_forward.register_fake(_empty_result)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_gradients, setup_context=_save)

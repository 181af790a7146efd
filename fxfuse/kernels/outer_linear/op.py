"""`outer_linear`: argument checks, registration and the public function."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.autograd import without_autocast
from fxfuse.kernels.dispatch import kernel_choice, use_triton
from fxfuse.kernels.launch import gpu_of
from fxfuse.kernels.outer_linear import blocked
from fxfuse.kernels.outer_linear.blocked import Needs, Operands
from fxfuse.kernels.outer_linear.design import Design, choose_design, wide_dtype
from fxfuse.kernels.outer_linear.reference import outer_linear_reference
from fxfuse.kernels.registry import custom_op

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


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
    _check_types(a, b, weight, bias, divisor)
    _check_shapes(a, b, weight, bias)
    _check_budget(memory_budget)
    batch = _batch_shape(a, b)
    if a.shape[:-3] != b.shape[:-3]:
        a, b = a.expand(*batch, -1, -1, -1), b.expand(*batch, -1, -1, -1)
    if divisor is not None:
        divisor = _expand_divisor(divisor, (*batch, a.shape[-3], b.shape[-3]), a.device)
    return _forward(a, b, weight, bias, divisor, kernel_choice(kernels), memory_budget)


def _check_types(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None, divisor: Tensor | None) -> None:
    optional = {name: x for name, x in (("bias", bias), ("divisor", divisor)) if x is not None}
    for name, x in {"a": a, "b": b, "weight": weight, **optional}.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"outer_linear: {name} must be a tensor, not {type(x).__name__}")
        if x.dtype not in DTYPES:
            raise TypeError(f"outer_linear: {name} must be fp16, bf16, fp32 or fp64, not {x.dtype}")
        if x.dtype != a.dtype and name != "divisor":
            raise TypeError(f"outer_linear: {name} is {x.dtype} but a is {a.dtype}")
        if x.device != a.device and not (name == "divisor" and x.ndim == 0 and x.is_cpu):
            raise ValueError(f"outer_linear: {name} is on {x.device} but a is on {a.device}")


def _check_shapes(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if a.ndim < 3 or b.ndim < 3 or a.shape[-2] != b.shape[-2]:
        raise ValueError(
            "outer_linear: a and b must be [..., I, M, C] and [..., J, M, E] with the same M, "
            f"not {list(a.shape)} and {list(b.shape)}"
        )
    if weight.ndim != 2 or weight.shape[1] != a.shape[-1] * b.shape[-1]:
        raise ValueError(
            f"outer_linear: weight must be [Z, C * E] = [Z, {a.shape[-1]} * {b.shape[-1]}], "
            f"not {list(weight.shape)}"
        )
    if bias is not None and (bias.ndim != 1 or bias.shape[0] != weight.shape[0]):
        raise ValueError(f"outer_linear: bias must be [Z] = [{weight.shape[0]}], not {list(bias.shape)}")


def _check_budget(budget: int | None) -> None:
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, int | torch.SymInt)):
        raise TypeError(f"outer_linear: memory_budget must be a whole number of bytes, not {budget!r}")


def _batch_shape(a: Tensor, b: Tensor) -> torch.Size:
    try:
        return torch.broadcast_shapes(a.shape[:-3], b.shape[:-3])
    except RuntimeError:
        raise ValueError(
            f"outer_linear: the batch axes of a {list(a.shape)} and b {list(b.shape)} do not broadcast"
        ) from None


def _expand_divisor(divisor: Tensor, pairs: tuple[int, ...], device: torch.device) -> Tensor:
    sizes = zip(reversed(divisor.shape), reversed(pairs))
    if divisor.ndim > len(pairs) or not all(size == wanted or size == 1 for size, wanted in sizes):
        raise ValueError(
            f"outer_linear: divisor {list(divisor.shape)} does not broadcast to [..., I, J] = {list(pairs)}"
        )
    return divisor.to(device).expand(pairs)


def _one_batch_axis(x: Tensor, other_axes: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:-other_axes]), *x.shape[-other_axes:])


def _empty_result(a: Tensor, b: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return a.new_empty(*a.shape[:-2], b.shape[-3], weight.shape[0])


def _empty_gradients(
    grad: Tensor, a: Tensor, b: Tensor, weight: Tensor, divisor: Tensor | None, needs: list[bool], *_: Any
) -> list[Tensor]:
    return [
        x.new_empty(x.shape) for x, needed in zip((a, b, weight, divisor), needs) if needed and x is not None
    ]


def _operands(a: Tensor, b: Tensor, weight: Tensor, divisor: Tensor | None) -> Operands:
    cube = weight.unflatten(1, (a.shape[-1], b.shape[-1]))[None]
    divisor = None if divisor is None else _one_batch_axis(divisor, 2)
    return Operands(_one_batch_axis(a, 3), _one_batch_axis(b, 3), cube, divisor)


def _design(operands: Operands, kernels: str, memory_budget: int | None, backward: bool) -> Design:
    a, b, weight, _ = operands
    (batch, i, m, c), (_, j, _, e), z = a.shape, b.shape, weight.shape[1]
    kernels = kernels if use_triton(kernels, a) else "torch"
    return choose_design(
        *(batch, i, j, m, c, e, z, a.dtype, not a.is_cpu, kernels, memory_budget),
        backward=backward,
        capability=gpu_of(a.device).capability,
    )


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
    out = _empty_result(a, b, weight)
    if a.numel() and b.numel() and weight.numel():
        operands = _operands(a, b, weight, divisor)
        design = _design(operands, kernels, memory_budget, backward=False)
        blocked.forward(operands, bias, _one_batch_axis(out, 3), design)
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
        operands = _operands(a, b, weight, divisor)
        gradients = _operands(grad_a, grad_b, grad_weight, grad_divisor)
        design = _design(operands, kernels, memory_budget, backward=True)
        blocked.backward(_one_batch_axis(grad, 3), operands, gradients, needed, design)
    found = zip((grad_a, grad_b, grad_weight, grad_divisor), (a, b, weight, divisor), needs)
    return [g.to(x.dtype) for g, x, wanted in found if wanted and g is not None and x is not None]


def _zeros(like: Tensor, needed: bool, dtype: torch.dtype) -> Tensor:
    """A gradient to add to. One that is not needed has only its shape, and takes no memory."""
    return torch.zeros(like.shape, dtype=dtype, device=like.device if needed else "meta")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, weight, _, divisor, ctx.kernels, ctx.memory_budget = inputs
    ctx.save_for_backward(a, b, weight, divisor)


def _differentiable_backward(grad: Tensor, operands: tuple[Any, ...], needs: list[bool]) -> list[Tensor]:
    """For `create_graph=True`: the definition's own gradients, which do hold the outer product."""
    # Views keep the operands apart where one is, or was computed from, another.
    a, b, weight, divisor = views = [x if x is None else x.view_as(x) for x in operands]
    with without_autocast():
        out = outer_linear_reference(a, b, weight, None, divisor)
        wanted = [x for x, needed in zip(views, needs) if needed]
        return list(torch.autograd.grad(out, wanted, grad, create_graph=True))


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[:5])
    needs_bias = needs.pop(3)
    if not any(needs):
        found = []
    elif torch.is_grad_enabled():
        found = _differentiable_backward(grad, ctx.saved_tensors, needs)
    else:
        found = _backward(grad, *ctx.saved_tensors, needs, ctx.kernels, ctx.memory_budget)
    remaining = iter(found)
    grad_a, grad_b, grad_weight, grad_divisor = (next(remaining) if needed else None for needed in needs)
    grad_bias = grad.sum(tuple(range(grad.ndim - 1)), dtype=grad.dtype) if needs_bias else None
    return grad_a, grad_b, grad_weight, grad_bias, grad_divisor, None, None


_forward.register_fake(_empty_result)
_backward.register_fake(_empty_gradients)
_forward.register_autograd(_gradients, setup_context=_save)

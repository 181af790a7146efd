"""`rel_pos_bias` and `rel_pos_attention`: argument checks, registration and the public functions."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.attention import arguments
from fxfuse.kernels.attention.arguments import as_operand, empty_results, four_axes, scale_or_default
from fxfuse.kernels.attention.reference import differentiable_gradients
from fxfuse.kernels.dispatch import kernel_choice
from fxfuse.kernels.registry import custom_op
from fxfuse.kernels.rel_pos import blocked
from fxfuse.kernels.rel_pos.reference import rel_pos_attention_reference


def rel_pos_bias(
    scores: Tensor, rows: Tensor, columns: Tensor, *, inplace: bool = False, kernels: str = "auto"
) -> Tensor:
    """Adds a row term and a column term to the scores of a grid of keys, in one pass.

        out[..., i, a * Kw + b] = scores[..., i, a * Kw + b] + rows[..., i, a] + columns[..., i, b]

    Args:
        scores: `[..., N, Kh * Kw]`.
        rows: broadcastable to `[..., N, Kh]`, in the dtype of the scores.
        columns: broadcastable to `[..., N, Kw]`, likewise.
        inplace: write to `scores` and return it.
        kernels: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        A contiguous tensor like `scores`, or `scores` itself; differentiable in all three.
    """
    arguments.check_tensors("rel_pos_bias", scores=scores, rows=rows, columns=columns)
    rows, columns = _terms_of_each_query("rel_pos_bias", rows, columns, scores, scores.shape[-1])
    kernels = kernel_choice(kernels)
    if not inplace:
        return _add_terms(scores, rows, columns, kernels)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (scores, rows, columns)):
        return scores.copy_(_add_terms(scores, rows, columns, kernels))  # a mutating op has no gradient
    _add_terms_in_place(scores, rows, columns, kernels)
    return scores


def rel_pos_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor,
    columns: Tensor,
    *,
    scale: float | None = None,
    kernels: str = "auto",
) -> Tensor:
    """Attention to a grid of keys with a row term and a column term. Neither pass holds scores or bias.

        logit[..., i, a * Kw + b] = scale * q[..., i, :] @ k[..., a * Kw + b, :]
                                    + rows[..., i, a] + columns[..., i, b]

    Args:
        q: `[..., H, N, D]`, or `[N, D]`.
        k: `[..., Hk, Kh * Kw, D]`, where Hk divides H: query head h reads key head `h // (H // Hk)`.
        v: `[..., Hk, Kh * Kw, Dv]`. The axes before the heads broadcast among q, k and v.
        rows: broadcastable to `[..., H, N, Kh]`, in the dtype of q.
        columns: broadcastable to `[..., H, N, Kw]`, likewise.
        scale: multiplies the scores but not the terms; `D ** -0.5` by default.
        kernels: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        A contiguous `[..., H, N, Dv]`, differentiable in all five tensors.
    """
    arguments.check_tensors("rel_pos_attention", q=q, k=k, v=v, rows=rows, columns=columns)
    arguments.check_scale("rel_pos_attention", scale)
    q, k, v = arguments.with_common_batch("rel_pos_attention", q, k, v)
    rows, columns = _terms_of_each_query("rel_pos_attention", rows, columns, q, k.shape[-2])
    return _attend(q, k, v, rows, columns, scale, kernel_choice(kernels))[0]


def _terms_of_each_query(
    op: str, rows: Tensor, columns: Tensor, like: Tensor, keys: int
) -> tuple[Tensor, Tensor]:
    height, width = rows.shape[-1], columns.shape[-1]
    if height * width != keys:
        raise ValueError(
            f"{op}: rows and columns give a grid of {height} by {width}, but there are {keys} keys"
        )
    return (
        arguments.expanded(op, "rows", rows, (*like.shape[:-1], height)),
        arguments.expanded(op, "columns", columns, (*like.shape[:-1], width)),
    )


def _empty_scores(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


@custom_op("rel_pos_bias")
def _add_terms(scores: Tensor, rows: Tensor, columns: Tensor, kernels: str) -> Tensor:
    out = _empty_scores(scores)
    if scores.numel():
        blocked.add_terms(*map(four_axes, (scores, rows, columns, out)))
    return out


@custom_op("rel_pos_bias_", mutates=("scores",))
def _add_terms_in_place(scores: Tensor, rows: Tensor, columns: Tensor, kernels: str) -> None:
    if scores.numel():
        blocked.add_terms(*map(four_axes, (scores, rows, columns, scores)))


def _save_grid(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, rows, columns, ctx.kernels = inputs
    ctx.grid = rows.shape[-1], columns.shape[-1]


def _bias_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grid = grad.unflatten(-1, ctx.grid)
    return grad, grid.sum(-1), grid.sum(-2), None


_add_terms.register_fake(_empty_scores)
_add_terms.register_autograd(_bias_gradients, setup_context=_save_grid)


@custom_op("rel_pos_attention")
def _attend(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor, scale: float | None, kernels: str
) -> tuple[Tensor, Tensor]:
    """The result, and each query's log-sum-exp."""
    out, log_sum = empty_results(q, k, v)
    if not out.numel() or not k.numel():
        return out.zero_(), log_sum.zero_()
    operands = [as_operand(x) for x in (q, k, v, rows, columns)]
    blocked.forward(operands, scale_or_default(scale, q), four_axes(out), four_axes(log_sum))
    return out, log_sum


def _empty_gradients(grad: Tensor, operands: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands]


@custom_op("rel_pos_attention_backward")
def _attend_backward(
    grad: Tensor, operands: list[Tensor], out: Tensor, log_sum: Tensor, scale: float | None, kernels: str
) -> list[Tensor]:
    results = _empty_gradients(grad, operands)
    if not out.numel() or not operands[1].numel():
        return [x.zero_() for x in results]
    grad, out, log_sum, *operands = map(as_operand, (grad, out, log_sum, *operands))
    scale = scale_or_default(scale, operands[0])
    blocked.backward(grad, operands, out, log_sum, scale, [four_axes(x) for x in results])
    return results


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.scale, ctx.kernels = inputs
    out, log_sum = output
    ctx.mark_non_differentiable(log_sum)
    ctx.save_for_backward(*operands, out.clone(), log_sum)  # the caller may write to the result


def _attention_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *operands, out, log_sum = ctx.saved_tensors
    if torch.is_grad_enabled():
        definition = functools.partial(rel_pos_attention_reference, scale=ctx.scale)
        return *differentiable_gradients(definition, operands, grad), None, None
    return *_attend_backward(grad, operands, out, log_sum, ctx.scale, ctx.kernels), None, None


_attend.register_fake(empty_results)
_attend_backward.register_fake(_empty_gradients)
_attend.register_autograd(_attention_gradients, setup_context=_save_attention)

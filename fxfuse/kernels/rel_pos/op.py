"""`rel_pos_bias` and `rel_pos_attention`: argument checks, registration and the public functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.attention import arguments
from fxfuse.kernels.attention.arguments import as_operand, empty_results, four_axes, scale_or_default
from fxfuse.kernels.attention.design import head_obstacle
from fxfuse.kernels.checks import check_matrices, check_writable, expanded
from fxfuse.kernels.dispatch import kernel_choice, use_triton
from fxfuse.kernels.gradients import differentiable_gradients
from fxfuse.kernels.memory import apart_from, with_huge_pages
from fxfuse.kernels.registry import custom_op
from fxfuse.kernels.rel_pos import torch_path
from fxfuse.kernels.rel_pos.design import SMALL_GRID, WIDEST_GRID, grid_obstacle
from fxfuse.kernels.rel_pos.reference import rel_pos_attention_reference
from fxfuse.kernels.rel_pos.trial import AttentionTrial, BiasTrial
from fxfuse.kernels.snapshot import snapshot
from fxfuse.kernels.trials import Trial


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
    check_matrices("rel_pos_bias", scores=scores, rows=rows, columns=columns)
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
    check_matrices("rel_pos_attention", q=q, k=k, v=v, rows=rows, columns=columns)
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
        expanded(op, "rows", rows, (*like.shape[:-1], height)),
        expanded(op, "columns", columns, (*like.shape[:-1], width)),
    )


def _path(kernels: str, like: Tensor, trial: Callable[[], Trial], obstacle: str | None) -> ModuleType:
    if not use_triton(kernels, like, trial, obstacle):
        return torch_path
    from fxfuse.kernels.rel_pos import triton_path  # imports Triton

    return triton_path


def _bias_path(kernels: str, scores: Tensor, height: int, width: int, backward: bool = False) -> ModuleType:
    def trial() -> Trial:
        rows = min(height, 2 * WIDEST_GRID // width)  # more only repeat the tile
        return BiasTrial(scores.dtype, 1 << (rows - 1).bit_length(), width, backward)

    return _path(kernels, scores, trial, grid_obstacle(width))


def _attention_path(kernels: str, operands: list[Tensor], backward: bool = False) -> ModuleType:
    q, k, v, _, columns = operands

    def trial() -> Trial:
        sizes = q.shape[3], v.shape[3], q.shape[1] // k.shape[1], columns.shape[3]
        return AttentionTrial(q.dtype, *sizes, k.shape[2] <= SMALL_GRID, backward)

    return _path(kernels, q, trial, head_obstacle(q.shape[3], v.shape[3]))


def _empty_scores(scores: Tensor, *_: Any) -> Tensor:
    return scores.new_empty(scores.shape)


@custom_op("rel_pos_bias")
def _add_terms(scores: Tensor, rows: Tensor, columns: Tensor, kernels: str) -> Tensor:
    out = with_huge_pages(_empty_scores(scores))
    if scores.numel():
        path = _bias_path(kernels, scores, rows.shape[-1], columns.shape[-1])
        path.add_terms(*map(four_axes, (scores, rows, columns, out)))
    return out


@custom_op("rel_pos_bias_", mutates=("scores",))
def _add_terms_in_place(scores: Tensor, rows: Tensor, columns: Tensor, kernels: str) -> None:
    if not scores.numel():
        return
    check_writable("rel_pos_bias", "scores", scores)
    terms = apart_from(scores, rows), apart_from(scores, columns)
    target = four_axes(scores)
    path = _bias_path(kernels, scores, rows.shape[-1], columns.shape[-1])
    path.add_terms(target, *map(four_axes, terms), target)
    if target.data_ptr() != scores.data_ptr():  # its batch axes could only be merged in a copy
        scores.copy_(target.view(scores.shape))


def _empty_sums(grad: Tensor, height: int, width: int, kernels: str) -> list[Tensor]:
    return [grad.new_empty(*grad.shape[:-1], size) for size in (height, width)]


@custom_op("rel_pos_bias_backward")
def _sum_terms(grad: Tensor, height: int, width: int, kernels: str) -> list[Tensor]:
    sums = _empty_sums(grad, height, width, kernels)
    if not grad.numel():
        return [x.zero_() for x in sums]
    _bias_path(kernels, grad, height, width, backward=True).sum_terms(*map(four_axes, (grad, *sums)))
    return sums


def _save_grid(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, rows, columns, ctx.kernels = inputs
    ctx.grid = rows.shape[-1], columns.shape[-1]


def _bias_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if not any(ctx.needs_input_grad[1:]):
        return grad, None, None, None
    if torch.is_grad_enabled():
        grid = grad.unflatten(-1, ctx.grid)
        return grad, grid.sum(-1), grid.sum(-2), None
    return grad, *_sum_terms(grad, *ctx.grid, ctx.kernels), None


_add_terms.register_fake(_empty_scores)
_sum_terms.register_fake(_empty_sums)
_add_terms.register_autograd(_bias_gradients, setup_context=_save_grid)


def _empty_attention(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_results(q, k, v, parts=2)


@custom_op("rel_pos_attention")
def _attend(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor, scale: float | None, kernels: str
) -> tuple[Tensor, Tensor]:
    """The result, and each query's log-sum-exp in two parts."""
    out, log_sum = _empty_attention(q, k, v)
    if not out.numel() or not k.numel():
        return out.zero_(), log_sum.zero_()
    operands = [as_operand(x) for x in (q, k, v, rows, columns)]
    path = _attention_path(kernels, operands)
    path.forward(operands, scale_or_default(scale, q), four_axes(out), four_axes(log_sum))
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
    path, scale = _attention_path(kernels, operands, backward=True), scale_or_default(scale, operands[0])
    path.backward(grad, operands, out, log_sum, scale, [four_axes(x) for x in results])
    return results


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.scale, ctx.kernels = inputs
    out, log_sum = output
    ctx.mark_non_differentiable(log_sum)
    ctx.save_for_backward(*operands, snapshot(out), log_sum)  # the caller may write to the result


def _attention_gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    *operands, out, log_sum = ctx.saved_tensors
    if torch.is_grad_enabled():
        definition = functools.partial(rel_pos_attention_reference, scale=ctx.scale)
        return *differentiable_gradients(definition, operands, grad), None, None
    return *_attend_backward(grad, operands, out, log_sum, ctx.scale, ctx.kernels), None, None


_attend.register_fake(_empty_attention)
_attend_backward.register_fake(_empty_gradients)
_attend.register_autograd(_attention_gradients, setup_context=_save_attention)

"""`window_attention`: argument checks, registration and the public function."""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.attention import cuda_flash, cuda_flash_serves
from fxfuse.kernels.attention import arguments
from fxfuse.kernels.attention.arguments import as_operand, empty_results, four_axes, scale_or_default
from fxfuse.kernels.attention.design import head_obstacle
from fxfuse.kernels.checks import check_matrices, expanded, parse_choice, parse_integer
from fxfuse.kernels.dispatch import kernel_choice, use_triton
from fxfuse.kernels.gradients import differentiable_gradients
from fxfuse.kernels.registry import custom_op
from fxfuse.kernels.snapshot import snapshot
from fxfuse.kernels.window_attention import blind_rows, causal, torch_path
from fxfuse.kernels.window_attention.design import NARROW_WINDOW, prefers_causal_sdpa, prefers_torch_flash
from fxfuse.kernels.window_attention.reference import window_attention_reference
from fxfuse.kernels.window_attention.trial import WindowTrial
from fxfuse.kernels.window_attention.window import Window

HEADS_INSIDE = [0, 2, 1, 3]
NAME = "window_attention"


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    left: int,
    right: int,
    *,
    dilation: int = 1,
    shift: int = 0,
    key_padding: Tensor | None = None,
    scale: float | None = None,
    blind: str = "zero",
    kernels: str = "auto",
) -> Tensor:
    """Attention in which query i sees the keys `i + shift + dilation * w` for w in `-left..right`.

    Args:
        q: `[..., H, N, D]`, or `[N, D]`.
        k: `[..., Hk, S, D]`, where Hk divides H: query head h reads key head `h // (H // Hk)`.
        v: `[..., Hk, S, Dv]`. The axes before the heads broadcast among q, k and v.
        left: how many keys the window has before its centre.
        right: how many it has after.
        dilation: the distance between them.
        shift: the centre of query 0's window; `S - N` with a cache.
        key_padding: boolean, true for a visible key. Its number of axes says what it is: `[S]`,
            `[..., S]` with every batch axis of q, or `[..., H, S]` with the heads too. Sizes of 1 broadcast.
        scale: multiplies the scores; `D ** -0.5` by default.
        blind: what a query with no visible key gives, gradients included. `"zero"`: as SDPA with a boolean
            mask. `"nan"` and `"mean"`: as `masked_fill` with -inf and with the dtype's minimum.
            `"additive_nan"` and `"additive_mean"`: as adding those values to the scores.
        kernels: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        A contiguous `[..., H, N, Dv]`, differentiable in q, k and v.
    """
    return _forward(*checked(q, k, v, key_padding, left, right, dilation, shift, scale, blind, kernels))[0]


def checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_padding: Tensor | None,
    left: int,
    right: int,
    dilation: int,
    shift: int,
    scale: float | None,
    blind: str,
    kernels: str,
) -> tuple[Any, ...]:
    """The arguments as the op takes them."""
    check_matrices(NAME, q=q, k=k, v=v)
    arguments.check_scale(NAME, scale)
    left, right = parse_integer("left", left), parse_integer("right", right)
    dilation, shift = parse_integer("dilation", dilation, least=1), parse_integer("shift", shift)
    if left + right < 0:
        raise ValueError(f"{NAME}: left={left} and right={right} leave no key in the window")
    q, k, v = arguments.with_common_batch(NAME, q, k, v)
    if key_padding is not None:
        key_padding = _padding_of_each_head(key_padding, q, k)
    rule, kernels = parse_choice("blind", blind, blind_rows.RULES), kernel_choice(kernels)
    return q, k, v, key_padding, left, right, dilation, shift, scale, rule, kernels


def _padding_of_each_head(padding: Tensor, q: Tensor, k: Tensor) -> Tensor:
    if not isinstance(padding, Tensor) or padding.dtype != torch.bool:
        found = padding.dtype if isinstance(padding, Tensor) else type(padding).__name__
        raise TypeError(f"{NAME}: key_padding must be a boolean tensor, true for a visible key, not {found}")
    if padding.device != q.device:
        raise ValueError(f"{NAME}: key_padding is on {padding.device} but q is on {q.device}")
    if padding.ndim == 0 or padding.ndim not in (1, q.ndim - 2, q.ndim - 1):
        raise ValueError(
            f"{NAME}: key_padding must be [S], [..., S] or [..., H, S] with every batch axis of "
            f"q {list(q.shape)}, not {list(padding.shape)}"
        )
    if padding.ndim == q.ndim - 2:
        padding = padding.unsqueeze(-2)
    return expanded(NAME, "key_padding", padding, (*q.shape[:-2], k.shape[-2]))


def _padding_as_rows(padding: Tensor | None) -> Tensor | None:
    """`[B, H, S, 1]`, so that it is indexed like the keys."""
    return None if padding is None else four_axes(padding.unsqueeze(-1))


def _path(kernels: str, q: Tensor, v: Tensor, window: Window, backward: bool = False) -> ModuleType:
    depth, value_depth = q.shape[3], v.shape[3]

    def trial() -> WindowTrial:
        kind = window.width < NARROW_WINDOW, window.dilation > 1, window.padding is not None
        return WindowTrial(q.dtype, depth, value_depth, q.shape[1] // v.shape[1], *kind, backward)

    # Apple's SDPA builds all scores for long sequences.
    is_fused = q.is_cpu or q.is_cuda
    if is_fused and prefers_causal_sdpa(window, depth, value_depth, q.dtype, q.is_cuda, kernels):
        return causal
    if not use_triton(kernels, q, trial, head_obstacle(depth, value_depth)):
        return torch_path
    from fxfuse.kernels.window_attention import triton_path  # imports Triton

    return triton_path


def _empty_results(q: Tensor, k: Tensor, v: Tensor, heads_inside: bool) -> tuple[Tensor, Tensor]:
    out, log_sum = empty_results(q, k, v)
    if heads_inside:
        out = out.view(out.permute(HEADS_INSIDE).shape).permute(HEADS_INSIDE).detach()
    return out, log_sum


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """Detached, since autograd would not let the caller write to a view."""
    return x.detach() if x.stride() == like.stride() else like.copy_(x)


@custom_op(NAME)
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Tensor | None,
    left: int,
    right: int,
    dilation: int,
    shift: int,
    scale: float | None,
    blind: str,
    kernels: str,
    may_be_written: bool = True,
    heads_inside: bool = False,
) -> tuple[Tensor, Tensor]:
    """The result, and each query's log-sum-exp: +inf where it sees no key.

    With `heads_inside`, the result is stored as `[B, N, H, D]`, which the next layer then takes with no copy.
    """
    out, log_sum = results = _empty_results(q, k, v, heads_inside)
    if not out.numel() or not k.numel():
        return out.zero_(), log_sum.fill_(torch.inf)
    q, k, v = operands = [as_operand(x) for x in (q, k, v)]
    window = Window.of(q.shape[2], k.shape[2], left, right, dilation, shift, _padding_as_rows(padding))
    scale = scale_or_default(scale, q)
    suits_flash = not window.is_causal and prefers_torch_flash(
        window, q.shape[3], v.shape[3], q.dtype, kernels
    )
    if suits_flash and cuda_flash_serves(q, k, v):
        found = cuda_flash(q, k, v, *window.reach_from_the_end, scale)
        out, log_sum = (_laid_out(x.reshape(like.shape), like) for x, like in zip(found, results))
        return out, log_sum
    out, log_sum = four_axes(out), four_axes(log_sum)
    _path(kernels, q, v, window).forward(operands, window, scale, out, log_sum)
    if rows := blind_rows.find(blind, window, log_sum):
        rows.fill(out, v)
    return results


def _empty_gradients(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


@custom_op(f"{NAME}_backward")
def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    padding: Tensor | None,
    left: int,
    right: int,
    dilation: int,
    shift: int,
    scale: float | None,
    blind: str,
    kernels: str,
) -> list[Tensor]:
    results = _empty_gradients(grad, q, k, v)
    if not out.numel() or not k.numel():
        return [x.zero_() for x in results]
    grad, q, k, v, out, log_sum = map(as_operand, (grad, q, k, v, out, log_sum))
    gradients, scale = [four_axes(x) for x in results], scale_or_default(scale, q)
    window = Window.of(q.shape[2], k.shape[2], left, right, dilation, shift, _padding_as_rows(padding))
    path = _path(kernels, q, v, window, backward=True)
    if rows := blind_rows.find(blind, window, log_sum):
        path.backward(rows.cleared(grad), (q, k, v), rows.cleared(out), log_sum, window, scale, gradients)
        rows.add_gradients(grad, q, k, v, scale, gradients)
    else:
        path.backward(grad, (q, k, v), out, log_sum, window, scale, gradients)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, padding, *ctx.settings, may_be_written, _ = inputs
    out, log_sum = output
    ctx.mark_non_differentiable(log_sum)
    ctx.save_for_backward(q, k, v, snapshot(out) if may_be_written else out, log_sum, padding)


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, *_, padding = saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        names = ("left", "right", "dilation", "shift", "scale", "blind")
        settings = dict(zip(names, ctx.settings), key_padding=padding)
        definition = functools.partial(window_attention_reference, **settings)
        found = differentiable_gradients(definition, (q, k, v), grad)
    else:
        found = _backward(grad, *saved, *ctx.settings)
    return *found, *(None for _ in ctx.needs_input_grad[3:])


@_forward.register_fake
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    padding: Any,
    left: Any,
    right: Any,
    dilation: Any,
    shift: Any,
    scale: Any,
    blind: str,
    kernels: str,
    may_be_written: bool = True,
    heads_inside: bool = False,
) -> tuple[Tensor, Tensor]:
    return _empty_results(q, k, v, heads_inside)


_backward.register_fake(_empty_gradients)
_forward.register_autograd(_gradients, setup_context=_save)

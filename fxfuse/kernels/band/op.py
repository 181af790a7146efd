"""`band_scores` and `band_apply`: the public functions and their registration.

A third op, `band_spread`, is the transpose of apply. The gradients of each of the three are the other two.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from fxfuse.kernels.band import products
from fxfuse.kernels.band.arguments import edge_and_fill, head_dilations, offset_runs
from fxfuse.kernels.band.edges import Edge
from fxfuse.kernels.band.parts import Offsets, width_of
from fxfuse.kernels.checks import check_matrices, with_same_batch
from fxfuse.kernels.dispatch import kernel_choice
from fxfuse.kernels.registry import custom_op


def band_scores(
    x: Tensor,
    y: Tensor,
    left: int | None = None,
    right: int | None = None,
    *,
    dilation: int | Sequence[int] = 1,
    offsets: Sequence[int] | None = None,
    edge: str = "fill",
    fill: float = 0,
    kernels: str = "auto",
) -> Tensor:
    """Some diagonals of `x @ y.mT`.

        out[..., i, w] = sum over d of x[..., i, d] * y[..., i + dilation * offsets[w], d]

    Args:
        x: `[..., N, D]`.
        y: `[..., M, D]`, in the dtype of `x`. The batch axes of the two broadcast.
        left, right: the reach on each side, short for `offsets=range(-left, right + 1)`.
        dilation: multiplies the offsets. A sequence has one entry for each head (axis -3).
        offsets: any diagonals in any order, in place of `left` and `right`.
        edge: what a key off the ends of `y` gives: `"fill"`, `"clamp"` (the nearest row) or `"wrap"`.
        fill: the result for such a key under `edge="fill"`. It may be infinite.
        kernels: `"auto"`, `"triton"` or `"torch"`.

    Returns:
        A contiguous `[..., N, W]`, where W is the number of offsets.
    """
    runs = offset_runs(left, right, offsets)
    check_matrices("band_scores", x=x, y=y)
    x, y = with_same_batch("band_scores", 2, x=x, y=y)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"x has depth {x.shape[-1]} but y has depth {y.shape[-1]}")
    edge, fill = edge_and_fill(edge, fill, y, x.shape[-2])
    return _scores(x, y, runs, head_dilations(dilation, x), edge, fill, kernel_choice(kernels))


def band_apply(
    p: Tensor,
    v: Tensor,
    left: int | None = None,
    right: int | None = None,
    *,
    dilation: int | Sequence[int] = 1,
    offsets: Sequence[int] | None = None,
    edge: str = "fill",
    fill: float = 0,
    kernels: str = "auto",
) -> Tensor:
    """The product of a matrix, given by its diagonals, with `v`.

        out[..., i, d] = sum over w of p[..., i, w] * v[..., i + dilation * offsets[w], d]

    Args:
        p: `[..., N, W]`, where W is the number of offsets.
        v: `[..., M, D]`, in the dtype of `p`. The batch axes of the two broadcast.
        left, right, dilation, offsets, edge, kernels: as for `band_scores`.
        fill: every element of the rows off the ends of `v`, under `edge="fill"`.

    Returns:
        A contiguous `[..., N, D]`.
    """
    runs = offset_runs(left, right, offsets)
    check_matrices("band_apply", p=p, v=v)
    p, v = with_same_batch("band_apply", 2, p=p, v=v)
    if p.shape[-1] != width_of(runs):
        raise ValueError(f"p has {p.shape[-1]} columns but the band has {width_of(runs)} offsets")
    edge, fill = edge_and_fill(edge, fill, v, p.shape[-2])
    edge = "pad" if fill != 0 else edge
    return _apply(p, v, runs, head_dilations(dilation, p), edge, fill, kernel_choice(kernels))


@custom_op("band_scores")
def _scores(
    x: Tensor, y: Tensor, runs: list[int], dilations: list[int], edge: str, fill: float, kernels: str
) -> Tensor:
    return products.scores(x, y, Offsets(tuple(runs), tuple(dilations)), Edge(edge, fill), kernels)


@custom_op("band_apply")
def _apply(
    p: Tensor, v: Tensor, runs: list[int], dilations: list[int], edge: str, fill: float, kernels: str
) -> Tensor:
    return products.apply(p, v, Offsets(tuple(runs), tuple(dilations)), Edge(edge, fill), kernels)


@custom_op("band_spread")
def _spread(
    p: Tensor,
    x: Tensor,
    keys: int,
    runs: list[int],
    dilations: list[int],
    edge: str,
    fill: float,
    kernels: str,
) -> Tensor:
    return products.spread(p, x, keys, Offsets(tuple(runs), tuple(dilations)), Edge(edge, fill), kernels)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, *_, runs, dilations, edge, fill, kernels = inputs
    needs_a, needs_b = ctx.needs_input_grad[:2]
    ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
    ctx.keys = b.shape[-2]
    # A filled score is a constant, whereas a padded row is a factor.
    ctx.band = (runs, dilations, edge, fill if edge == "pad" else 0.0, kernels)


def _scores_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, y = ctx.saved_tensors
    grad_x = None if y is None else _apply(grad, y, *ctx.band)
    grad_y = None if x is None else _spread(grad, x, ctx.keys, *ctx.band)
    return grad_x, grad_y, *[None] * 5


def _apply_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    p, v = ctx.saved_tensors
    grad_p = None if v is None else _scores(grad, v, *ctx.band)
    grad_v = None if p is None else _spread(p, grad, ctx.keys, *ctx.band)
    return grad_p, grad_v, *[None] * 5


def _spread_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    p, x = ctx.saved_tensors
    runs, dilations, edge, _, kernels = ctx.band
    band = (runs, dilations, edge, 0.0, kernels)  # the result does not depend on the padding
    grad_p = None if x is None else _scores(x, grad, *band)
    grad_x = None if p is None else _apply(p, grad, *band)
    return grad_p, grad_x, *[None] * 6


def _batched(op: Any, info: Any, axes: tuple[Any, ...], a: Tensor, b: Tensor, *rest: Any) -> Any:
    a, b = (
        each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
        for each, axis in zip((a, b), axes)
    )
    return op(a, b, *rest), 0


_scores.register_fake(lambda x, y, runs, *_: x.new_empty(*x.shape[:-1], width_of(runs)))
_apply.register_fake(lambda p, v, *_: p.new_empty(*p.shape[:-1], v.shape[-1]))
_spread.register_fake(lambda p, x, keys, *_: x.new_empty(*x.shape[:-2], keys, x.shape[-1]))
_scores.register_autograd(_scores_gradients, setup_context=_save)
_apply.register_autograd(_apply_gradients, setup_context=_save)
_spread.register_autograd(_spread_gradients, setup_context=_save)
for _op in (_scores, _apply, _spread):
    _op.register_vmap(partial(_batched, _op))

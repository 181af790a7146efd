"""Reductions, and ops that take a whole row at a time: softmax, norms, scans, sorts and losses."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.index import Index
from fxfuse.ir.sizes import product, quotient
from fxfuse.ir.terms import AlongAxis, Element, Gathered, Number, Pointwise, Reduce, Term
from fxfuse.ir.values import Value
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.lift.pointwise import any_pointwise, is_pointwise
from fxfuse.passes.lift.request import Request, lifts, replaced

SOFTMAXES = ("softmax", "_softmax", "special_softmax")
# By ATen's name, what each result of the op is called as a term.
_REDUCTIONS = {
    **{name: (name,) for name in (
        "amax", "amin", "argmax", "argmin", "prod", "logsumexp", "any", "all", "nansum", "nanmean", "var",
        "std", "norm", "linalg_vector_norm", "linalg_norm", "count_nonzero",
    )},
    **{name: (name, f"arg{name}") for name in ("max", "min", "median", "nanmedian", "mode", "kthvalue")},
    "special_logsumexp": ("logsumexp",), "aminmax": ("amin", "amax"), "var_mean": ("var", "mean"),
    "std_mean": ("std", "mean"),
}  # fmt: skip
_ALONG_ONE_DIM = {
    **dict.fromkeys(SOFTMAXES, ("softmax",)),
    **dict.fromkeys(("log_softmax", "_log_softmax", "special_log_softmax"), ("log_softmax",)),
    **{name: (name,) for name in ("cumsum", "cumprod", "logcumsumexp", "argsort")},
    **{name: (name, f"arg{name}") for name in ("cummax", "cummin", "sort", "topk")},
}
CLASS_LOSSES = {"cross_entropy_loss": "cross_entropy", "nll_loss_nd": "nll_loss", "nll_loss": "nll_loss"}
NOT_REDUCED, SUMMED = 0, 2  # ATen's codes for a loss's `reduction`; 1 is the mean


def _reduced(request: Request) -> tuple[tuple[Index, ...], Element] | None:
    """A loop for each dim that the op reduces, and its argument as they run."""
    source, given = request.source, request.op.args.get("dim")
    if not source.ndim or (given == [] and request.op.name in ("any", "all")):  # these then reduce nothing
        return None
    given = [given] if isinstance(given, int) else given or range(source.ndim)
    loops = {dim: Index.over(source.shape[dim]) for dim in sorted({dim % source.ndim for dim in given})}
    keeps = request.result.ndim == source.ndim
    rest = iter(entry for dim, entry in enumerate(request.index) if not (keeps and dim in loops))
    index = (loops[dim] if dim in loops else next(rest) for dim in range(source.ndim))
    return tuple(loops.values()), request.at(source, index)


@lifts("sum", "mean")
def _sum(request: Request) -> Term | None:
    if not holds(request.dtype, request.source.dtype):
        return None  # a narrower `dtype=` rounds each element before the sum
    if (found := _reduced(request)) is None:
        return None
    total = Reduce(*found, request.dtype)
    count = Number(product(axis.size for axis in total.axes))
    return total if request.op.name == "sum" else request.pointwise("div", total, count)


@lifts(*_REDUCTIONS)
def _reduce(request: Request) -> Term | None:
    op = request.op
    if is_pointwise(op):  # `max` of two tensors
        return any_pointwise(request)
    dims = [dim % request.source.ndim for dim in op["dim"] or ()] if op.name == "linalg_norm" else []
    if dims != sorted(dims):  # a matrix norm tells its rows from its columns by this order
        return None
    found = _reduced(request)
    return found and Reduce(*found, request.dtype, name=_name(request, _REDUCTIONS), op=op)


def _name(request: Request, table: dict[str, tuple[str, ...]]) -> str:
    return table[request.op.name][request.op.results.index(request.result)]


def _given(request: Request, *names: str) -> list[Value]:
    return [request.op[name] for name in names if request.op.args.get(name) is not None]


def _along(
    request: Request,
    name: str,
    loops: Sequence[Index],
    operands: Sequence[Element],
    position: Sequence[Index],
) -> AlongAxis:
    return AlongAxis(name, tuple(loops), tuple(operands), tuple(position), request.dtype, request.op)


@lifts(*_ALONG_ONE_DIM)
def _along_one_dim(request: Request) -> Term | None:
    if not request.source.ndim:
        return None
    dim = request.dim()
    loop, name = Index.over(request.source.shape[dim]), _name(request, _ALONG_ONE_DIM)
    return _along(request, name, [loop], [request.moved(dim, loop)], [request.index[dim]])


@lifts("layer_norm", "native_layer_norm", "rms_norm")
def _norm(request: Request) -> Term | None:
    source, op = request.source, request.op
    if request.result is not op.results[0]:
        return None
    outer = source.ndim - len(op["normalized_shape"])
    loops = [Index.over(size) for size in source.shape[outer:]]
    weights = [request.at(value, loops) for value in _given(request, "weight", "bias")]
    row = request.at(source, (*request.index[:outer], *loops))
    return _along(request, op.name.removeprefix("native_"), loops, [row, *weights], request.index[outer:])


@lifts("group_norm")
def _group_norm(request: Request) -> Term | None:
    source, (entry, channel, *place) = request.source, request.index
    width = quotient(source.shape[1], size_of(request.op["num_groups"]))
    if width is None:
        return None
    group, within = channel.divmod(width)
    loops = [Index.over(size) for size in (width, *source.shape[2:])]
    channels = group * width + loops[0]
    weights = [request.at(value, [channels]) for value in _given(request, "weight", "bias")]
    row = request.at(source, (entry, channels, *loops[1:]))
    return _along(request, "group_norm", loops, [row, *weights], [within, *place])


@lifts(*CLASS_LOSSES)
def _loss(request: Request) -> Term:
    """The operands are a row of scores, its class or its classes' probabilities, and any weights."""
    op, scores, targets = request.op, request.source, request.op["target"]
    dim = min(1, scores.ndim - 1)
    classes, sizes = Index.over(scores.shape[dim]), replaced(scores.shape, dim)
    rows = request.index if op["reduction"] == NOT_REDUCED else tuple(map(Index.over, sizes))
    row = request.at(scores, (*rows[:dim], classes, *rows[dim:]))
    target = request.broadcast(targets, row.index if targets.is_inexact else rows or [Index()])
    weights = [request.at(value, [classes]) for value in _given(request, "weight")]
    loss = _along(request, CLASS_LOSSES[op.name], [classes], [row, target, *weights], [])
    if op["reduction"] == NOT_REDUCED:
        return loss
    total = Reduce(rows, loss, request.dtype)
    if op["reduction"] == SUMMED:
        return total
    if targets.is_inexact:
        return request.pointwise("div", total, Number(product(sizes)))
    counts = Pointwise("ne", (target, Number(op["ignore_index"])), torch.bool)
    weight = Gathered(op["weight"], (target,), request.time) if weights else Number(1.0)
    share = request.pointwise("where", counts, weight, Number(0.0))
    return request.pointwise("div", total, Reduce(rows, share, request.dtype))

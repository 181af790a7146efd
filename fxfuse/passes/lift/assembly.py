"""Ops that pick each element from one of several places: pads, joins, triangles and gathers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.conditions import TRUE, Condition, all_of, in_range, is_zero, not_negative
from fxfuse.ir.index import Index, extreme, unflatten
from fxfuse.ir.sizes import Size, tidy
from fxfuse.ir.terms import Choice, Element, Gathered, Joined, Number, Piece, Term
from fxfuse.ir.values import Value
from fxfuse.passes.lift.request import Request, lifts, replaced
from fxfuse.passes.lift.views import diagonal_entries

JOINS = ("cat", "concat", "concatenate", "stack")
GATHERS = ("gather", "take_along_dim", "index_select", "embedding", "index")


def choice(condition: Condition, then: Term, otherwise: Term) -> Term:
    return then if condition == TRUE else Choice(condition, then, otherwise)


def _reflected(entry: Index, size: Size) -> Index:
    entry = extreme(True, entry, -entry)
    return extreme(False, entry, -entry + 2 * (size - 1))


EDGES: dict[str, Callable[[Index, Size], Index]] = {
    "constant": lambda entry, size: entry,
    "replicate": lambda entry, size: extreme(False, extreme(True, entry, Index()), Index(size - 1)),
    "circular": lambda entry, size: entry.divmod(size)[1],
    "reflect": _reflected,
}


@lifts("pad", "constant_pad_nd")
def _pad(request: Request) -> Term | None:
    mode, amounts = request.op.args.get("mode", "constant"), [size_of(amount) for amount in request.op["pad"]]
    if mode != "constant" and not all(map(request.facts.not_negative, amounts)):
        return None
    index, inside = list(request.index), []
    for dim, before, after in zip(reversed(range(len(index))), amounts[::2], amounts[1::2]):
        if before != 0 or after != 0:
            index[dim] = EDGES[mode](index[dim] - before, request.source.shape[dim])
            inside.append(in_range(index[dim], request.source.shape[dim]) if mode == "constant" else TRUE)
    fill = 0 if request.op["value"] is None else request.op["value"]
    return choice(all_of(inside), request.at(request.source, index), request.cast(Number(fill)))


@lifts(*JOINS)
def _join(request: Request) -> Term | None:
    stacks, dim = request.op.name == "stack", request.dim(rank=request.result.ndim)
    tensors = [value for value in request.op.first if 0 not in value.shape]
    if any(value.dtype != request.dtype for value in tensors):
        return None

    def at(value: Value, position: Index) -> Element:
        entry = [] if stacks else [Index() if value.shape[dim] == 1 else position]
        return request.at(value, replaced(request.index, dim, *entry))

    position, start, pieces = request.index[dim], 0, []
    for value in tensors:
        size = 1 if stacks else value.shape[dim]
        if (position - start).within(size):
            return at(value, position - start)
        pieces.append(Piece(start, size, partial(at, value)))
        start = tidy(start + size)
    return Joined(position, tuple(pieces))


@lifts("tril", "triu")
def _triangle(request: Request) -> Term:
    above = request.index[-1] - request.index[-2] - request.size("diagonal")
    kept = not_negative(above if request.op.name == "triu" else -above)
    return choice(kept, request.broadcast(request.source), request.cast(Number(0)))


@lifts("diag", "diag_embed")
def _diag(request: Request) -> Term:
    if request.op.name == "diag":
        offset, dims = request.size("diagonal"), (0, 1)
        if request.source.ndim == 2:
            return request.at(request.source, diagonal_entries(request, request.index[0], offset))
    else:
        offset, rank = request.size("offset"), request.result.ndim
        dims = request.dim("dim1", rank), request.dim("dim2", rank)
    row, column = (request.index[dim] for dim in dims)
    rest = [entry for dim, entry in enumerate(request.index) if dim not in dims]
    on_it = request.at(request.source, (*rest, row if request.facts.not_negative(offset) else column))
    return choice(is_zero(column - row - offset), on_it, request.cast(Number(0)))


@lifts("gather", "take_along_dim")
def _gather(request: Request) -> Term | None:
    broadcasts = request.op.name == "take_along_dim"
    indices = request.op["indices" if broadcasts else "index"]
    if (
        request.op["dim"] is None
        or request.op.args.get("sparse_grad")
        or not 0 < indices.ndim == request.source.ndim
    ):
        return None
    index = replaced(request.broadcast(request.source).index, request.dim(), request.broadcast(indices))
    return Gathered(request.source, index, request.time, wraps_negative=broadcasts)


@lifts("index_select")
def _index_select(request: Request) -> Term | None:
    if not request.source.ndim:
        return None
    chosen = request.broadcast(request.op["index"], [request.index[request.dim()]])
    return Gathered(request.source, replaced(request.index, request.dim(), chosen), request.time)


@lifts("embedding")
def _embedding(request: Request) -> Term | None:
    if size_of(request.op["padding_idx"]) != -1 or request.op["scale_grad_by_freq"] or request.op["sparse"]:
        return None  # each changes the gradient
    return Gathered(
        request.source,
        (request.at(request.op["indices"], request.index[:-1]), request.index[-1]),
        request.time,
    )


@lifts("index")
def _index(request: Request) -> Term | None:
    given = {dim: value for dim, value in enumerate(request.op["indices"]) if value is not None}
    if not given or any(value.dtype in (torch.bool, torch.uint8) for value in given.values()):
        return None
    # The indices' dims take the place of the dims that they index, or come first if those are apart.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    last = first + max(value.ndim for value in given.values())
    shared, rest = request.index[first:last], iter((*request.index[:first], *request.index[last:]))
    index = (
        request.broadcast(given[d], shared) if d in given else next(rest) for d in range(request.source.ndim)
    )
    return Gathered(request.source, tuple(index), request.time, wraps_negative=True)


@lifts("index_put")
def _put_under_mask(request: Request) -> Term | None:
    """`x[mask] = number`."""
    *skipped, mask = request.op["indices"] or [None]
    is_one_mask = mask is not None and mask.dtype == torch.bool and all(x is None for x in skipped)
    if not is_one_mask or request.op["values"].ndim or request.op["accumulate"]:
        return None
    chosen = request.at(mask, request.index[len(skipped) : len(skipped) + mask.ndim])
    return Choice(
        chosen, request.cast(request.broadcast(request.op["values"])), request.broadcast(request.source)
    )


@lifts("im2col")
def _patches(request: Request) -> Term:
    """`F.unfold`."""
    names = "kernel_size", "dilation", "padding", "stride"
    kernel, dilation, padding, stride = ([size_of(size) for size in request.op[name]] for name in names)
    channels, *sides = request.source.shape[-3:]
    counts = [tidy(sides[d] + 2 * padding[d] - dilation[d] * (kernel[d] - 1) - 1) for d in (0, 1)]
    counts = [count + 1 if by == 1 else count // by + 1 for count, by in zip(counts, stride)]
    channel, *within = unflatten(request.index[-2], (channels, *kernel))
    corner = unflatten(request.index[-1], tuple(counts))
    pixel = [corner[d] * stride[d] + within[d] * dilation[d] - padding[d] for d in (0, 1)]
    inside = all_of(map(in_range, pixel, sides))
    return choice(
        inside, request.at(request.source, (*request.index[:-2], channel, *pixel)), request.cast(Number(0))
    )

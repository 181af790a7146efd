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
from fxfuse.passes.lift.step import Step, lifts, replaced
from fxfuse.passes.lift.views import diagonal_entries

JOINS = ("cat", "concat", "concatenate", "stack")
GATHERS = ("gather", "take_along_dim", "index_select", "embedding", "index")


def choice(condition: Condition, then: Term, otherwise: Term) -> Term:
    return then if condition == TRUE else Choice(condition, then, otherwise)


def _reflected(entry: Index, size: Size) -> Index:
    entry = extreme(True, entry, -entry)
    return extreme(False, entry, -entry + 2 * (size - 1))


_EDGES: dict[str, Callable[[Index, Size], Index]] = {
    "constant": lambda entry, size: entry,
    "replicate": lambda entry, size: extreme(False, extreme(True, entry, Index()), Index(size - 1)),
    "circular": lambda entry, size: entry.divmod(size)[1],
    "reflect": _reflected,
}


@lifts("pad", "constant_pad_nd")
def _pad(step: Step) -> Term | None:
    mode, amounts = step.op.args.get("mode", "constant"), [size_of(amount) for amount in step.op["pad"]]
    if mode != "constant" and not all(map(step.facts.not_negative, amounts)):
        return None
    index, inside = list(step.index), []
    for dim, before, after in zip(reversed(range(len(index))), amounts[::2], amounts[1::2]):
        if before != 0 or after != 0:
            index[dim] = _EDGES[mode](index[dim] - before, step.source.shape[dim])
            inside.append(in_range(index[dim], step.source.shape[dim]) if mode == "constant" else TRUE)
    fill = 0 if step.op["value"] is None else step.op["value"]
    return choice(all_of(inside), step.at(step.source, index), step.cast(Number(fill)))


@lifts(*JOINS)
def _join(step: Step) -> Term | None:
    stacks, dim = step.op.name == "stack", step.dim(rank=step.result.ndim)
    tensors = [value for value in step.op.first if 0 not in value.shape]
    if any(value.dtype != step.dtype for value in tensors):
        return None

    def at(value: Value, position: Index) -> Element:
        entry = [] if stacks else [Index() if value.shape[dim] == 1 else position]
        return step.at(value, replaced(step.index, dim, *entry))

    position, start, pieces = step.index[dim], 0, []
    for value in tensors:
        size = 1 if stacks else value.shape[dim]
        if (position - start).within(size):
            return at(value, position - start)
        pieces.append(Piece(start, size, partial(at, value)))
        start = tidy(start + size)
    return Joined(position, tuple(pieces))


@lifts("tril", "triu")
def _triangle(step: Step) -> Term:
    above = step.index[-1] - step.index[-2] - step.size("diagonal")
    kept = not_negative(above if step.op.name == "triu" else -above)
    return choice(kept, step.broadcast(step.source), step.cast(Number(0)))


@lifts("diag", "diag_embed")
def _diag(step: Step) -> Term:
    if step.op.name == "diag":
        offset, dims = step.size("diagonal"), (0, 1)
        if step.source.ndim == 2:
            return step.at(step.source, diagonal_entries(step, step.index[0], offset))
    else:
        offset, rank = step.size("offset"), step.result.ndim
        dims = step.dim("dim1", rank), step.dim("dim2", rank)
    row, column = (step.index[dim] for dim in dims)
    rest = [entry for dim, entry in enumerate(step.index) if dim not in dims]
    on_it = step.at(step.source, (*rest, row if step.facts.not_negative(offset) else column))
    return choice(is_zero(column - row - offset), on_it, step.cast(Number(0)))


@lifts("gather", "take_along_dim")
def _gather(step: Step) -> Term | None:
    broadcasts = step.op.name == "take_along_dim"
    indices = step.op["indices" if broadcasts else "index"]
    if step.op["dim"] is None or step.op.args.get("sparse_grad") or not 0 < indices.ndim == step.source.ndim:
        return None
    index = replaced(step.broadcast(step.source).index, step.dim(), step.broadcast(indices))
    return Gathered(step.source, index, step.time, wraps_negative=broadcasts)


@lifts("index_select")
def _index_select(step: Step) -> Term | None:
    if not step.source.ndim:
        return None
    chosen = step.broadcast(step.op["index"], [step.index[step.dim()]])
    return Gathered(step.source, replaced(step.index, step.dim(), chosen), step.time)


@lifts("embedding")
def _embedding(step: Step) -> Term | None:
    if size_of(step.op["padding_idx"]) != -1 or step.op["scale_grad_by_freq"] or step.op["sparse"]:
        return None  # each changes the gradient
    return Gathered(step.source, (step.at(step.op["indices"], step.index[:-1]), step.index[-1]), step.time)


@lifts("index")
def _index(step: Step) -> Term | None:
    given = {dim: value for dim, value in enumerate(step.op["indices"]) if value is not None}
    if not given or any(value.dtype in (torch.bool, torch.uint8) for value in given.values()):
        return None
    # The indices' dims take the place of the dims that they index, or come first if those are apart.
    first = min(given) if max(given) - min(given) + 1 == len(given) else 0
    last = first + max(value.ndim for value in given.values())
    shared, rest = step.index[first:last], iter((*step.index[:first], *step.index[last:]))
    index = (step.broadcast(given[d], shared) if d in given else next(rest) for d in range(step.source.ndim))
    return Gathered(step.source, tuple(index), step.time, wraps_negative=True)


@lifts("index_put")
def _put_under_mask(step: Step) -> Term | None:
    """`x[mask] = number`."""
    *skipped, mask = step.op["indices"] or [None]
    is_one_mask = mask is not None and mask.dtype == torch.bool and all(x is None for x in skipped)
    if not is_one_mask or step.op["values"].ndim or step.op["accumulate"]:
        return None
    chosen = step.at(mask, step.index[len(skipped) : len(skipped) + mask.ndim])
    return Choice(chosen, step.cast(step.broadcast(step.op["values"])), step.broadcast(step.source))


@lifts("im2col")
def _patches(step: Step) -> Term:
    """`F.unfold`."""
    names = "kernel_size", "dilation", "padding", "stride"
    kernel, dilation, padding, stride = ([size_of(size) for size in step.op[name]] for name in names)
    channels, *sides = step.source.shape[-3:]
    counts = [tidy(sides[d] + 2 * padding[d] - dilation[d] * (kernel[d] - 1) - 1) for d in (0, 1)]
    counts = [count + 1 if by == 1 else count // by + 1 for count, by in zip(counts, stride)]
    channel, *within = unflatten(step.index[-2], (channels, *kernel))
    corner = unflatten(step.index[-1], tuple(counts))
    pixel = [corner[d] * stride[d] + within[d] * dilation[d] - padding[d] for d in (0, 1)]
    inside = all_of(map(in_range, pixel, sides))
    return choice(inside, step.at(step.source, (*step.index[:-2], channel, *pixel)), step.cast(Number(0)))

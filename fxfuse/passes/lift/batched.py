"""Ops that do the same to each entry of a batch.

Their terms say which entries are read, and no more. That is enough to cut them into blocks, but not to look
through them, so they have a table of their own.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch

from fxfuse.internals.symbols import expression_of, size_of
from fxfuse.ir.index import Index
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import AlongAxis, Number, Reduce, Term
from fxfuse.ir.values import Value
from fxfuse.passes.lift.reductions import NOT_REDUCED, SUMMED
from fxfuse.passes.lift.request import Lifter, Request, lifts, replaced

CONVOLUTIONS = ("convolution", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)))
ELEMENTWISE_LOSSES = (
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "kl_div",
    "binary_cross_entropy", "binary_cross_entropy_with_logits",
)  # fmt: skip
SCATTERS = ("scatter", "scatter_add", "scatter_reduce")
_IMAGE_OPS = (
    *(f"{kind}_pool{rank}d" for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (1, 2, 3)),
    *(f"upsample_nearest{rank}d" for rank in (1, 2, 3)),
    "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d",
)  # fmt: skip
Entries = Sequence[Index | None]  # None for a dim that is read whole
BATCHED: dict[str, Lifter] = {}
_lifts = functools.partial(lifts, table=BATCHED)


def _entrywise(request: Request, position: Sequence[Index], **entries: Entries) -> AlongAxis:
    """Each argument's entries go with its last dims, and broadcast. One that has none is read whole."""
    op, loops, operands = request.op, [], []
    for name in op.tensor_names:
        value, given = op[name], entries.get(name, ())
        own = [*[None] * value.ndim, *given][len(given) :]
        index = [Index.over(size) if x is None else x for x, size in zip(own, value.shape)]
        operands.append(request.broadcast(value, index))
        loops += [x for x in operands[-1].index if x not in loops and not set(x.axes) & _axes(request.index)]
    return AlongAxis(op.name, tuple(loops), tuple(operands), tuple(position), request.dtype, op)


def _axes(index: Sequence[Index]) -> set[object]:
    return {axis for entry in index for axis in entry.axes}


def _leading(request: Request, count: int, *names: str) -> Term:
    """For arguments of the result's rank."""
    entries = [*request.index[:count], *[None] * (len(request.index) - count)]
    return _entrywise(request, request.index[count:], **dict.fromkeys(names, entries))


@_lifts(*CONVOLUTIONS)
def _convolution(request: Request) -> Term | None:
    return _leading(request, 1, "input") if request.source.ndim == request.op["weight"].ndim else None


@_lifts(*_IMAGE_OPS)
def _on_each_image(request: Request) -> Term:
    return _leading(request, 1, request.op.tensor_names[0])


@_lifts("pixel_shuffle", "pixel_unshuffle")
def _shuffle(request: Request) -> Term:
    return _leading(request, request.source.ndim - 3, "self")


@_lifts("grid_sampler")
def _grid_sample(request: Request) -> Term:
    batch, _, *place = request.index
    return _entrywise(
        request, request.index[1:2], input=[batch, None, *[None] * len(place)], grid=[batch, *place, None]
    )


@_lifts("batch_norm")
def _batch_norm(request: Request) -> Term | None:
    return None if request.op["training"] else _leading(request, 1, "input")


@_lifts("diff")
def _diff(request: Request) -> Term:
    entries = replaced(request.index, request.dim(), None)
    return _entrywise(request, [request.index[request.dim()]], self=entries, prepend=entries, append=entries)


@_lifts("cdist")
def _cdist(request: Request) -> Term:
    *batch, row, column = request.index
    depth = Index.over(request.source.shape[-1])
    return _entrywise(request, (), x1=[*batch, row, depth], x2=[*batch, column, depth])


@_lifts("cosine_similarity", "pairwise_distance")
def _between_vectors(request: Request) -> Term | None:
    op = request.op
    rank = max(op["x1"].ndim, op["x2"].ndim)
    dim = request.dim(rank=rank) if "dim" in op.args else rank - 1
    entries = (*request.index[:dim], None, *request.index[dim + bool(op.args.get("keepdim")) :])
    return _entrywise(request, (), x1=entries, x2=entries) if rank else None


@_lifts("one_hot")
def _one_hot(request: Request) -> Term | None:
    if request.facts.equal(request.size("num_classes"), -1):  # the data then decides
        return None
    return _entrywise(request, request.index[-1:], self=request.index[:-1])


@_lifts(*ELEMENTWISE_LOSSES)
def _elementwise_loss(request: Request) -> Term | None:
    op, shape = request.op, request.source.shape
    if op["target"].shape != shape:
        return None
    index = request.index if op["reduction"] == NOT_REDUCED else tuple(map(Index.over, shape))
    operands = tuple(request.broadcast(op[name], index) for name in op.tensor_names)
    loss = AlongAxis(op.name, (), operands, (), request.dtype, op)
    if op["reduction"] == NOT_REDUCED:
        return loss
    total = Reduce(index, loss, request.dtype)
    return total if op["reduction"] == SUMMED else request.pointwise("div", total, Number(product(shape)))


@_lifts("scaled_dot_product_attention")
def _attention(request: Request) -> Term | None:
    op, (*batch, row, column) = request.op, request.index
    if expression_of(op["dropout_p"]) != 0:
        return None
    heads: list[Index | None] = [*batch[:-1], None] if op.args.get("enable_gqa") else [*batch]
    position = [column, *[row] * bool(op["is_causal"]), *batch[-1:] * bool(op.args.get("enable_gqa"))]
    queries, keys = [*batch, row, None], [*heads, None, None]
    return _entrywise(request, position, query=queries, key=keys, value=keys, attn_mask=queries)


def _scattered(request: Request, dim: int, **entries: Entries) -> AlongAxis:
    return _entrywise(request, [request.index[dim]], self=replaced(request.index, dim, None), **entries)


@_lifts(*SCATTERS)
def _scatter(request: Request) -> Term | None:
    index: Value = request.op["index"]
    if not 0 < index.ndim == request.source.ndim:
        return None
    dim = request.dim()
    entries = replaced(request.index, dim, Index.over(index.shape[dim]))
    term = _scattered(request, dim, index=entries, src=entries)
    # Unlike in a broadcast, a dim of size 1 reaches only the first entry.
    return term if replaced(index.shape, dim) == replaced(request.source.shape, dim) else None


@_lifts("index_add")
def _index_add(request: Request) -> Term | None:
    if request.op["index"].ndim != 1 or not request.source.ndim:
        return None
    dim, row = request.dim(), Index.over(request.op["index"].shape[0])
    return _scattered(request, dim, index=[row], source=replaced(request.index, dim, row))


@_lifts("embedding")
def _padded_embedding(request: Request) -> Term | None:
    is_by_row = not (request.op["scale_grad_by_freq"] or request.op["sparse"])
    return _entrywise(request, request.index[-1:], indices=request.index[:-1]) if is_by_row else None


@_lifts("index_put")
def _added_rows(request: Request) -> Term | None:
    """An `index_put` that does what `index_add` does."""
    *skipped, index = request.op["indices"] or [None]
    if not request.op["accumulate"]:
        return None
    if index is None or any(skipped) or index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
        return None
    dim, row = len(skipped), Index.over(index.shape[0])
    if request.op["values"].shape != replaced(request.source.shape, dim, index.shape[0]):
        return None
    term = _scattered(request, dim, values=replaced(request.index, dim, row))
    return dataclasses.replace(term, operands=(*term.operands, request.at(index, [row])))


@_lifts("fxfuse::outer_linear")
def _outer_linear(request: Request) -> Term:
    *batch, row, column, channel = request.index
    a, b = ([*batch, entry, None, None] for entry in (row, column))
    return _entrywise(request, [channel], a=a, b=b, divisor=[*batch, row, column])


@_lifts("fxfuse::band_apply")
def _band_apply(request: Request) -> Term:
    per_head = len(set(map(size_of, request.op["dilations"]))) > 1
    return _leading(request, max(len(request.index) - 2 - per_head, 0), "p", "v")


@_lifts("fxfuse::rel_pos_bias")
def _rel_pos_bias(request: Request) -> Term:
    return _leading(request, len(request.index) - 1, "scores", "rows", "columns")


@_lifts("fxfuse::window_attention", "fxfuse::rel_pos_attention")
def _own_attention(request: Request) -> Term | None:
    """The heads are left whole, since keys may have fewer."""
    op, count = request.op, request.op["q"].ndim - 3
    padding = op.args.get("padding")
    if count < 1 or (padding is not None and padding.ndim not in (1, count + 1, count + 2)):
        return None
    batch = request.index[:count]
    entries = dict.fromkeys(("q", "k", "v", "rows", "columns"), (*batch, None, None, None))
    if padding is not None and padding.ndim > 1:
        entries["padding"] = (*batch, *[None] * (padding.ndim - count))
    return _entrywise(request, request.index[count:], **entries)


@_lifts("fxfuse::segment_mul")
def _segment_mul(request: Request) -> Term:
    entries = replaced(request.index, request.dim(), None)
    weights = entries if request.op["weights"].ndim > 1 else ()
    return _entrywise(request, [request.index[request.dim()]], packed=entries, weights=weights)


@_lifts("fxfuse::contract")
def _contract(request: Request) -> Term:
    op, labels = request.op, [size_of(label) for label in request.op["labels"]]
    entries, loops = dict(zip(labels[len(labels) - len(request.index) :], request.index)), []
    remaining, operands = iter(labels), []
    for value in op["operands"]:
        own = [next(remaining) for _ in value.shape]
        for label, size in zip(own, value.shape):
            if label not in entries:
                loops.append(entries.setdefault(label, Index.over(size)))
        operands.append(request.at(value, (entries[label] for label in own)))
    return AlongAxis(op.name, tuple(loops), tuple(operands), (), request.dtype, op)

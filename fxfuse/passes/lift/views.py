"""Ops whose every element is one element of their argument."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from fxfuse.internals.aten import call_again
from fxfuse.internals.symbols import size_of
from fxfuse.ir.index import Index, bind, flat_position, unflatten
from fxfuse.ir.sizes import Size, product, quotient
from fxfuse.ir.terms import Term
from fxfuse.ir.values import Value
from fxfuse.passes.lift.request import Request, lifts, replaced

RESHAPES = (
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze",
    "unsqueeze", "alias", "clone", "contiguous",
)  # fmt: skip
PERMUTES = (
    "permute", "transpose", "t", "mT", "numpy_T", "swapaxes", "swapdims", "movedim", "moveaxis",
    "mH", "matrix_H", "adjoint",
)  # fmt: skip
EXPANDS = ("expand", "expand_as", "broadcast_to")
REPEATS = ("repeat", "tile", "repeat_interleave")
BROADCASTS = (*EXPANDS, *REPEATS)
SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk")
DIAGONALS = ("diagonal", "linalg_diagonal")
SLICES = ("slice", "narrow", "select", "unbind", *SPLITS, *DIAGONALS)


@lifts(*RESHAPES)
def _reshape(request: Request) -> Term | None:
    source = request.source
    if source.dtype != request.dtype:
        return None
    if request.op.name == "squeeze":
        dims = request.op.args.get("dim", range(source.ndim))
        for dim in [dims] if isinstance(dims, int) else dims:
            request.facts.equal(source.shape[dim] if source.ndim else 1, 1)
    index = reshaped(request.index, request.result.shape, source.shape)
    return None if index is None else request.at(source, index)


@lifts("detach")
def _detach(request: Request) -> Term | None:
    """With gradients off it stops none."""
    return None if request.op.mode.grad else request.broadcast(request.source)


def reshaped(index: Sequence[Index], shape: Sequence[Size], old: Sequence[Size]) -> list[Index] | None:
    """The index in a tensor of shape `old` with the same elements in the same order."""
    new_dims = [dim for dim, size in enumerate(shape) if size != 1]
    old_dims = [dim for dim, size in enumerate(old) if size != 1]
    entries = [Index()] * len(old)
    for new_count, old_count in _groups([shape[d] for d in new_dims], [old[d] for d in old_dims]):
        merged, new_dims = new_dims[:new_count], new_dims[new_count:]
        split, old_dims = old_dims[:old_count], old_dims[old_count:]
        position = flat_position((index[d] for d in merged), (shape[d] for d in merged))
        for dim, entry in zip(split, unflatten(position, tuple(old[d] for d in split))):
            entries[dim] = entry
    return None if new_dims or old_dims else entries


def _groups(new: list[Size], old: list[Size]) -> Iterator[tuple[int, int]]:
    """How many dims of each shape make up each smallest block of equal size."""
    while new and old:
        i = j = 1
        while (a := product(new[:i])) != (b := product(old[:j])) and (i < len(new) or j < len(old)):
            if j < len(old) and (i == len(new) or quotient(a, b) is not None):
                j += 1
            else:
                i += 1
        yield i, j
        new, old = new[i:], old[j:]


@lifts(*PERMUTES)
def _permute(request: Request) -> Term | None:
    if request.source.fake.is_conj() != request.result.fake.is_conj():
        return None
    rank = request.source.ndim
    probe = torch.empty_strided([1] * rank, [*range(1, rank + 1)], device="meta")  # strides name the dims
    order = call_again(request.op.target, {**request.op.args, "self": probe}).stride()
    return request.at(request.source, (request.index[order.index(dim + 1)] for dim in range(rank)))


@lifts("expand", "expand_as", "broadcast_to")
def _expand(request: Request) -> Term:
    return request.broadcast(request.source)


@lifts("broadcast_tensors")
def _broadcast_tensors(request: Request) -> Term:
    return request.broadcast(request.op.first[request.result.slot])


@lifts("meshgrid")
def _meshgrid(request: Request) -> Term:
    slot, tensors = request.result.slot, request.op.first
    swapped = request.op.args.get("indexing") == "xy" and len(tensors) > 1 and slot < 2
    return request.broadcast(tensors[slot], [request.index[1 - slot if swapped else slot]])


@lifts("repeat", "tile")
def _repeat(request: Request) -> Term:
    rank = request.source.ndim
    entries = zip(request.index[::-1][:rank], request.source.shape[::-1], request.result.shape[::-1])
    index = [entry if old == new else entry.divmod(old)[1] for entry, old, new in entries]
    return request.at(request.source, index[::-1])


@lifts("repeat_interleave")
def _repeat_interleave(request: Request) -> Term | None:
    if isinstance(request.op["repeats"], Value):
        return None
    if request.op["dim"] is None:
        return request.at(
            request.source,
            unflatten(request.index[0].divmod(request.size("repeats"))[0], request.source.shape),
        )
    return request.moved(request.dim(), request.index[request.dim()].divmod(request.size("repeats"))[0])


def _from_start(request: Request, position: Size, dim: int) -> Size:
    return position if request.facts.not_negative(position) else position + request.source.shape[dim]


@lifts("slice", "narrow")
def _slice(request: Request) -> Term | None:
    if isinstance(request.op["start"], Value):
        return None
    dim = request.dim()
    start = 0 if request.op["start"] is None else _from_start(request, request.size("start"), dim)
    stride = size_of(request.op.args.get("step", 1))
    return request.moved(
        dim, request.index[dim] * stride + (start if request.facts.not_negative(start) else 0)
    )


@lifts("select", "unbind")
def _select(request: Request) -> Term:
    dim = request.dim()
    place = (
        request.result.slot
        if request.op.name == "unbind"
        else _from_start(request, request.size("index"), dim)
    )
    return request.at(request.source, (*request.index[:dim], Index(place), *request.index[dim:]))


@lifts(*SPLITS)
def _split(request: Request) -> Term | None:
    dim = request.dim()
    sizes = [piece.shape[dim] for piece in request.op.results]
    if request.op.name == "tensor_split" and not request.facts.equal(sum(sizes), request.source.shape[dim]):
        return None  # its pieces overlap
    return request.moved(dim, request.index[dim] + sum(sizes[: request.result.slot]))


def diagonal_entries(request: Request, position: Index, offset: Size) -> tuple[Index, Index]:
    return (
        (position, position + offset) if request.facts.not_negative(offset) else (position - offset, position)
    )


@lifts(*DIAGONALS)
def _diagonal(request: Request) -> Term:
    entries = diagonal_entries(request, request.index[-1], request.size("offset"))
    placed, rest = dict(zip((request.dim("dim1"), request.dim("dim2")), entries)), iter(request.index)
    return request.at(
        request.source, (placed[d] if d in placed else next(rest) for d in range(request.source.ndim))
    )


@lifts("unfold")
def _unfold(request: Request) -> Term | None:
    if not request.source.ndim:
        return None
    dim, (*index, within) = request.dim("dimension"), request.index
    return request.at(request.source, replaced(index, dim, index[dim] * request.size("step") + within))


@lifts("flip")
def _flip(request: Request) -> Term:
    dims = {dim % max(request.source.ndim, 1) for dim in request.op["dims"]}
    entries = enumerate(zip(request.index, request.source.shape))
    return request.at(
        request.source, (-entry + size - 1 if d in dims else entry for d, (entry, size) in entries)
    )


@lifts("roll")
def _roll(request: Request) -> Term | None:
    shape, index = request.source.shape, list(request.index)
    dims = request.op["dims"] or ([0] if len(shape) == 1 else [])
    for shift, dim in zip(request.op["shifts"], dims):
        index[dim] = (index[dim] - size_of(shift)).divmod(shape[dim])[1]
    return request.at(request.source, index) if dims else None


@lifts("as_strided")
def _as_strided(request: Request) -> Term | None:
    """Holds only where every element that it reaches belongs to its argument."""
    source = request.source
    own = tuple(Index.over(size) for size in request.result.shape)
    position = sum((entry * size_of(stride) for entry, stride in zip(own, request.op["stride"])), Index())
    if request.op["storage_offset"] is not None:
        if source.storage.values[0].op is None:  # an input's offset has no guard
            return None
        position += request.size("storage_offset") - size_of(source.fake.storage_offset())
    strides = {dim: size_of(stride) for dim, stride in enumerate(source.fake.stride())}
    dims = [dim for dim, size in enumerate(source.shape) if size != 1]
    dims.sort(key=lambda dim: request.facts.example(strides[dim]))
    if not dims or strides[dims[0]] == 0:
        return None
    position, between = position.divmod(strides[dims[0]])
    entries = [Index()] * source.ndim
    for inner, outer in zip(dims, dims[1:]):
        ratio = quotient(strides[outer], strides[inner])
        if ratio is None:
            return None
        position, entries[inner] = position.divmod(ratio)
    entries[dims[-1]] = position
    if between != Index() or not all(map(request.facts.within, entries, source.shape)):
        return None
    return request.at(source, entries).substitute(bind(own, request.index))

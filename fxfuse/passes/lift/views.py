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
from fxfuse.passes.lift.step import Step, lifts, replaced

RESHAPES = (
    "view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze",
    "unsqueeze", "alias", "clone", "contiguous",
)  # fmt: skip
PERMUTES = (
    "permute", "transpose", "t", "mT", "numpy_T", "swapaxes", "swapdims", "movedim", "moveaxis",
    "mH", "matrix_H", "adjoint",
)  # fmt: skip
BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat", "tile", "repeat_interleave")
SPLITS = ("split", "split_with_sizes", "chunk", "tensor_split", "unsafe_split", "unsafe_chunk")
DIAGONALS = ("diagonal", "linalg_diagonal")
SLICES = ("slice", "narrow", "select", "unbind", *SPLITS, *DIAGONALS)


@lifts(*RESHAPES)
def _reshape(step: Step) -> Term | None:
    source = step.source
    if source.dtype != step.dtype:
        return None
    if step.op.name == "squeeze":
        dims = step.op.args.get("dim", range(source.ndim))
        for dim in [dims] if isinstance(dims, int) else dims:
            step.facts.equal(source.shape[dim] if source.ndim else 1, 1)
    index = reshaped(step.index, step.result.shape, source.shape)
    return None if index is None else step.at(source, index)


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
def _permute(step: Step) -> Term | None:
    if step.source.fake.is_conj() != step.result.fake.is_conj():
        return None
    rank = step.source.ndim
    probe = torch.empty_strided([1] * rank, [*range(1, rank + 1)], device="meta")  # strides name the dims
    order = call_again(step.op.target, {**step.op.args, "self": probe}).stride()
    return step.at(step.source, (step.index[order.index(dim + 1)] for dim in range(rank)))


@lifts("expand", "expand_as", "broadcast_to")
def _expand(step: Step) -> Term:
    return step.broadcast(step.source)


@lifts("broadcast_tensors")
def _broadcast_tensors(step: Step) -> Term:
    return step.broadcast(step.op.first[step.result.slot])


@lifts("meshgrid")
def _meshgrid(step: Step) -> Term:
    slot, tensors = step.result.slot, step.op.first
    swapped = step.op.args.get("indexing") == "xy" and len(tensors) > 1 and slot < 2
    return step.broadcast(tensors[slot], [step.index[1 - slot if swapped else slot]])


@lifts("repeat", "tile")
def _repeat(step: Step) -> Term:
    rank = step.source.ndim
    entries = zip(step.index[::-1][:rank], step.source.shape[::-1], step.result.shape[::-1])
    index = [entry if old == new else entry.divmod(old)[1] for entry, old, new in entries]
    return step.at(step.source, index[::-1])


@lifts("repeat_interleave")
def _repeat_interleave(step: Step) -> Term | None:
    if isinstance(step.op["repeats"], Value):
        return None
    if step.op["dim"] is None:
        return step.at(
            step.source, unflatten(step.index[0].divmod(step.size("repeats"))[0], step.source.shape)
        )
    return step.moved(step.dim(), step.index[step.dim()].divmod(step.size("repeats"))[0])


def _from_start(step: Step, position: Size, dim: int) -> Size:
    return position if step.facts.not_negative(position) else position + step.source.shape[dim]


@lifts("slice", "narrow")
def _slice(step: Step) -> Term | None:
    if isinstance(step.op["start"], Value):
        return None
    dim = step.dim()
    start = 0 if step.op["start"] is None else _from_start(step, step.size("start"), dim)
    stride = size_of(step.op.args.get("step", 1))
    return step.moved(dim, step.index[dim] * stride + (start if step.facts.not_negative(start) else 0))


@lifts("select", "unbind")
def _select(step: Step) -> Term:
    dim = step.dim()
    place = step.result.slot if step.op.name == "unbind" else _from_start(step, step.size("index"), dim)
    return step.at(step.source, (*step.index[:dim], Index(place), *step.index[dim:]))


@lifts(*SPLITS)
def _split(step: Step) -> Term | None:
    dim = step.dim()
    sizes = [piece.shape[dim] for piece in step.op.results]
    if step.op.name == "tensor_split" and not step.facts.equal(sum(sizes), step.source.shape[dim]):
        return None  # its pieces overlap
    return step.moved(dim, step.index[dim] + sum(sizes[: step.result.slot]))


def diagonal_entries(step: Step, position: Index, offset: Size) -> tuple[Index, Index]:
    return (position, position + offset) if step.facts.not_negative(offset) else (position - offset, position)


@lifts(*DIAGONALS)
def _diagonal(step: Step) -> Term:
    entries = diagonal_entries(step, step.index[-1], step.size("offset"))
    placed, rest = dict(zip((step.dim("dim1"), step.dim("dim2")), entries)), iter(step.index)
    return step.at(step.source, (placed[d] if d in placed else next(rest) for d in range(step.source.ndim)))


@lifts("unfold")
def _unfold(step: Step) -> Term | None:
    if not step.source.ndim:
        return None
    dim, (*index, within) = step.dim("dimension"), step.index
    return step.at(step.source, replaced(index, dim, index[dim] * step.size("step") + within))


@lifts("flip")
def _flip(step: Step) -> Term:
    dims = {dim % max(step.source.ndim, 1) for dim in step.op["dims"]}
    entries = enumerate(zip(step.index, step.source.shape))
    return step.at(step.source, (-entry + size - 1 if d in dims else entry for d, (entry, size) in entries))


@lifts("roll")
def _roll(step: Step) -> Term | None:
    shape, index = step.source.shape, list(step.index)
    dims = step.op["dims"] or ([0] if len(shape) == 1 else [])
    for shift, dim in zip(step.op["shifts"], dims):
        index[dim] = (index[dim] - size_of(shift)).divmod(shape[dim])[1]
    return step.at(step.source, index) if dims else None


@lifts("as_strided")
def _as_strided(step: Step) -> Term | None:
    """Holds only where every element that it reaches belongs to its argument."""
    source = step.source
    own = tuple(Index.over(size) for size in step.result.shape)
    position = sum((entry * size_of(stride) for entry, stride in zip(own, step.op["stride"])), Index())
    if step.op["storage_offset"] is not None:
        if source.storage.values[0].op is None:  # an input's offset has no guard
            return None
        position += step.size("storage_offset") - size_of(source.fake.storage_offset())
    strides = {dim: size_of(stride) for dim, stride in enumerate(source.fake.stride())}
    dims = [dim for dim, size in enumerate(source.shape) if size != 1]
    dims.sort(key=lambda dim: step.facts.example(strides[dim]))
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
    if between != Index() or not all(map(step.facts.within, entries, source.shape)):
        return None
    return step.at(source, entries).substitute(bind(own, step.index))

"""Reads a tensor that a loop fills, as in `out[i : i + 4] = chunk`, as a `cat` of the slices."""

from __future__ import annotations

from functools import partial

from fxfuse.ir.index import Index
from fxfuse.ir.sizes import Size, product, tidy
from fxfuse.ir.terms import Element, Joined, Piece
from fxfuse.ir.values import Op
from fxfuse.passes.lift.reader import Reader, whole
from fxfuse.passes.lift.request import replaced


def filled_by_slices(reader: Reader, element: Element) -> tuple[Joined, tuple[Op, ...]] | None:
    """With the writes. They must cover the tensor once, and nothing may read it between them."""
    value, facts = element.value, reader.facts
    writes = tuple(write for write in value.storage.writes if write.time < element.time)
    if value.is_view or len(writes) < 2 or any(write.name != "copy" for write in writes):
        return None
    if tidy(sum(product(write.result.shape) for write in writes)) != product(value.shape):
        return None
    if any(op.time < writes[-1].time and op not in writes for op in value.storage.uses()):
        return None
    slices = [found for write in writes if (found := _slice_of(reader, write))]
    dims = {dim for dim, _, _ in slices}
    if len(slices) < len(writes) or len(dims) != 1:
        return None
    dim, pieces, stop = dims.pop(), [], 0

    def source(write: Op, start: Size, position: Index) -> object:
        return reader.define(Element(value, replaced(element.index, dim, position + start), write.time + 1))

    for (_, start, size), write in sorted(zip(slices, writes), key=lambda pair: facts.example(pair[0][1])):
        # A write to less than the whole slice would give a choice, and a cast would give a pointwise term.
        if not (facts.equal(start, stop) and isinstance(source(write, start, Index.over(size)), Element)):
            return None
        pieces.append(Piece(start, size, partial(source, write, start)))  # type: ignore[arg-type]
        stop = tidy(start + size)
    return (
        (Joined(element.index[dim], tuple(pieces)), writes) if facts.equal(stop, value.shape[dim]) else None
    )


def _slice_of(reader: Reader, write: Op) -> tuple[int, Size, Size] | None:
    """The one dim that the write does not span, with its start and size there."""
    region = reader.in_storage(whole(write.result, write.time))
    if region is None:
        return None
    spans = [entry.bounds() for entry in region.index]
    cut = [(dim, span) for dim, span in enumerate(spans) if span != (0, tidy(region.value.shape[dim] - 1))]
    if len(cut) != 1 or (span := cut[0][1]) is None:
        return None
    return cut[0][0], span[0], tidy(span[1] - span[0] + 1)

"""Finds the weights of each segment behind a tensor that has one for each row."""

from __future__ import annotations

import itertools
from dataclasses import replace

import torch
from torch import Tensor

from fxfuse.ir.index import Index, axes_in, radix_axes, unflatten
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Gathered, Joined, Term
from fxfuse.ir.values import Op, Value
from fxfuse.passes.algebra.steps import Steps, after_steps, as_step
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.lift.integers import position_of
from fxfuse.passes.lift.origins import is_move, producer, values_behind
from fxfuse.passes.lift.pointwise import CASTS, is_pointwise
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.lift.views import BROADCASTS
from fxfuse.passes.rules.segment.listed import listed_segments, weight_along
from fxfuse.passes.rules.segment.match import Segments
from fxfuse.passes.site import Site

_MOST_OPS = 48
_SAFE_ON_INTEGERS = ("add", "sub", "mul", "neg", "abs", "clamp", "clamp_min", "clamp_max")


def repeats_by_lengths(op: Op) -> bool:
    return op.name == "repeat_interleave" and isinstance(op["repeats"], Value)


def _maps_elements(op: Op) -> bool:
    """Whether it applies one function to each element of one tensor, and cannot fail on an unused one."""
    if op.written or not op.name or len(op.reads) != 1 or op.reads[0] is not op.first:
        return False
    if op.name in CASTS:
        return op.first.fake.device == op.result.fake.device
    is_safe = op.result.dtype.is_floating_point or op.name in _SAFE_ON_INTEGERS
    return is_pointwise(op) and is_safe and not op.first.dtype.is_complex


def may_be_repeated(value: Value, time: int) -> bool:
    """A cheap test on the names of ops."""

    def leads_on(_: Value, op: Op) -> bool:
        return op.name in GATHERS or is_move(op) or _maps_elements(op)

    nearest = itertools.islice(values_behind([value], time, leads_on), _MOST_OPS)
    return any(op and (repeats_by_lengths(op) or _joins_expansions(op)) for _, op in nearest)


def _joins_expansions(op: Op) -> bool:
    return op.name in JOINS and op.name != "stack" and all(x.op and x.op.name in BROADCASTS for x in op.reads)


def repeated_segments(site: Site, element: Element) -> Segments | None:
    reader = site.reader
    element = reader.follow(element)
    op = producer(element.value, element.time)
    if op is None or op.written or not reader.may_look_through(op, element):
        return None
    if repeats_by_lengths(op):
        reader.passed.add(op)
        return _interleaved(site, op, element)
    term = reader.define(element)
    if term and _maps_elements(op):
        steps, source = _steps_in(term)
        inner = repeated_segments(site, source) if isinstance(source, Element) else None
        return inner and _mapped(site, steps, inner)
    if isinstance(term, Gathered):
        return _gathered(site, term)
    return _joined(site, term) if isinstance(term, Joined) else None


def _spans(rows: Index, size: int, site: Site) -> bool:
    """Whether it runs over all of `range(size)`, in order."""
    axes = radix_axes(rows)
    is_dense = bool(axes) and rows.constant == 0 and 1 in rows.terms.values()
    return is_dense and site.facts.equal(product(axis.size for axis in axes or ()), size)


def _fits(rows: Index, others: tuple[Index, ...]) -> bool:
    is_plain = all(radix_axes(entry) is not None for entry in others)
    return is_plain and set(rows.axes).isdisjoint(axes_in(others))


def _interleaved(site: Site, op: Op, element: Element) -> Segments | None:
    source, given = op.args.get("self"), op["repeats"]
    is_flat = op.args.get("dim") is None
    dim = 0 if is_flat else op["dim"] % element.value.ndim
    rows, others = element.index[dim], replaced(element.index, dim)
    if not (_spans(rows, element.value.shape[dim], site) and _fits(rows, others)):
        return None
    count = product((source or given).shape) if is_flat else source.shape[dim]  # type: ignore[union-attr]
    segment = Index.over(count)

    def lengths(emit: Emitter) -> Tensor:
        tensor = emit.tensor(given, op.time)
        return tensor if given.shape == (count,) else tensor.expand(emit.size(count))

    if source is None:  # it gives each row's segment

        def ids(emit: Emitter) -> Labeled:
            tensor = torch.arange(emit.size(count), dtype=given.dtype, device=given.fake.device)
            return emit.ungrouped(tensor, [axes_in([segment])])

        return Segments(rows, segment, (), lengths, ids, are_ids=True)
    index = unflatten(segment, source.shape) if is_flat else replaced(element.index, dim, segment)
    weights = Element(source, index, op.time)
    are_ids = source.dtype in (torch.int64, torch.int32) and position_of(site.reader, weights) == segment
    return Segments(rows, segment, others, lengths, lambda emit: emit.view(weights), are_ids)


def _gathered(site: Site, term: Gathered) -> Segments | None:
    """A table indexed by repeated integers."""
    dims = [dim for dim, entry in enumerate(term.index) if isinstance(entry, Element)]
    ids = repeated_segments(site, term.index[dims[0]]) if len(dims) == 1 else None  # type: ignore[arg-type]
    dim, table = dims[0], term.value
    others = replaced(term.index, dim)
    if ids is None or axes_in(ids.others) or not _fits(ids.rows, others):
        return None
    if ids.are_ids and site.facts.not_negative(table.shape[dim] - ids.count):
        weights = Element(table, replaced(term.index, dim, ids.segment), term.time)
        return Segments(ids.rows, ids.segment, others, ids.lengths, lambda emit: emit.view(weights))
    place = Index.over(table.shape[dim])

    def gather(emit: Emitter) -> Labeled:
        segment, lengths = axes_in([ids.segment]), ids.lengths(emit)
        chosen = emit.grouped(ids.weights(emit), [segment])
        chosen = chosen.masked_fill(lengths.to(chosen.device) == 0, 0)  # eager never uses those ids
        rest = [(axis,) for axis in axes_in(others)]
        rows = emit.grouped(
            Element(table, replaced(term.index, dim, place), term.time), [axes_in([place]), *rest]
        )
        picked = rows[chosen] if term.wraps_negative else rows.index_select(0, chosen)
        return emit.ungrouped(picked, [segment, *rest])

    return Segments(ids.rows, ids.segment, others, ids.lengths, gather)


def _joined(site: Site, term: Joined) -> Segments | None:
    """A `cat` of weights that were each expanded to the length of a segment."""
    positions = [Index.over(piece.size) for piece in term.pieces]
    weights = [weight_along(site, piece.at(at), at) for piece, at in zip(term.pieces, positions)]
    lengths = [piece.size for piece in term.pieces]
    if None in weights or not _spans(term.position, sum(lengths), site):
        return None
    found = listed_segments(site, term.position, lengths, weights)  # type: ignore[arg-type]
    return found if _fits(found.rows, found.others) else None


def _steps_in(term: Term) -> tuple[Steps, Term]:
    """Those of one op, of which `clamp` has two, and what they start from."""
    steps: Steps = ()
    while step := as_step(term):
        steps, term = (step, *steps), step.operand
    return steps, term


def _mapped(site: Site, steps: Steps, inner: Segments) -> Segments:
    """Moves a function of each element from the rows to the segments."""
    dtype, is_cast = steps[-1].dtype, steps[-1].name == "cast"

    def weights(emit: Emitter) -> Labeled:
        labeled = inner.weights(emit)
        tensor = labeled.tensor
        if not is_cast:
            if site.mode.grad and tensor.is_floating_point():  # an empty segment's zero gradient stays zero
                used = emit.ungrouped(inner.lengths(emit).to(tensor.device) != 0, [axes_in([inner.segment])])
                tensor = tensor.where(used.aligned(labeled.axes), tensor.detach())
            wide = torch.promote_types(tensor.dtype, dtype)  # `_rounded` may have left the weights wide
            tensor = after_steps(emit, tensor, tuple(replace(step, dtype=wide) for step in steps))
        return labeled._replace(tensor=_rounded(tensor, dtype, site.mode.grad))

    return replace(inner, weights=weights, are_ids=inner.are_ids and is_cast and dtype == torch.int64)


def _rounded(weights: Tensor, dtype: torch.dtype, grad: bool) -> Tensor:
    """Wide weights stay wide for fp16, which would overflow at the sum of a segment's gradients."""
    if grad and dtype == torch.float16 and weights.dtype in (torch.float32, torch.float64):
        return weights + (weights.to(dtype).to(weights.dtype) - weights).detach()
    return weights.to(dtype)

"""The op that computes a value, and the moves and casts between the two, told without lifting."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fxfuse.ir.sizes import product
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.dtypes import holds
from fxfuse.passes.algebra.readers import readers_of
from fxfuse.passes.lift.origins import is_move, producer, values_behind
from fxfuse.passes.lift.pointwise import SCALINGS, SUMS
from fxfuse.passes.lift.products import MATMULS, REDUCTIONS
from fxfuse.passes.site import Site

TOTALS = frozenset((*MATMULS, *REDUCTIONS))
_DEPTH = 12
_FAR_LARGER = 2


class Source(NamedTuple):
    """`op` is the last that computes a value; `moves` then rearrange or cast it, latest first."""

    op: Op | None
    moves: tuple[Op, ...]
    other_reader: Op | None  # of the result of any of them

    @property
    def name(self) -> str:
        return self.op.name if self.op else ""


def source_of_value(site: Site, value: Value, time: int, reader: Op | None) -> Source:
    """`reader` is the op that reads the value at `time`, or None for the site's own value."""
    moves: list[Op] = []
    other = None
    while (op := producer(value, time)) is not None:
        if not value.is_view:
            readers = readers_of(site, value.storage, op.time)
            if reader in readers:  # once only, since in `x * x` one use would keep x for the other
                readers.remove(reader)
            other = other or next(iter(readers), None)
            time, reader = op.time, op
        if not is_move(op):
            break
        moves.append(op)
        value = op.first
    return Source(op, tuple(moves), other)


def sources_of(site: Site, op: Op) -> list[Source]:
    return [source_of_value(site, value, op.time, op) for value in op.reads]


def scales_a_total(site: Site, source: Source, depth: int = _DEPTH) -> bool:
    """Whether it is a sum of products with no other reader, perhaps scaled."""
    if source.op is None or source.other_reader or not depth:
        return False
    if source.name in SCALINGS:
        return any(scales_a_total(site, inner, depth - 1) for inner in sources_of(site, source.op))
    return source.name in TOTALS


def is_far_larger_than_its_parts(site: Site, source: Source, depth: int = _DEPTH) -> bool:
    """As an outer product is, perhaps scaled. Each of its readers may do better to read the parts."""
    if source.op is None or not source.op.reads or not depth:
        return False
    own, *parts = (site.facts.example(product(x.shape)) for x in (source.op.result, *source.op.reads))
    if own >= _FAR_LARGER * max(parts):
        return True
    inner = sources_of(site, source.op)[parts.index(max(parts))]
    is_scaled = source.name in SCALINGS and not inner.other_reader
    return is_scaled and is_far_larger_than_its_parts(site, inner, depth - 1)


def rounds_on_purpose(cast: Op) -> bool:
    """Whether it narrows a value, other than back to its operands' dtype or to autocast's."""
    dtype, source = cast.result.dtype, cast.first
    if holds(dtype, source.dtype) or cast.mode.autocast_dtype(source.fake.device) == dtype:
        return False
    are_floats = dtype.is_floating_point and source.dtype.is_floating_point
    return not (are_floats and _made_from(dtype, source, cast.time))


def _made_from(dtype: torch.dtype, value: Value, time: int) -> bool:
    def is_narrow(value: Value) -> bool:
        return value.dtype == dtype or not value.is_inexact

    def passes(value: Value, op: Op) -> bool:
        return not is_narrow(value) and (is_move(op) or op.name in (*TOTALS, *SCALINGS, *SUMS))

    return all(is_narrow(x) or (op and passes(x, op)) for x, op in values_behind([value], time, passes))

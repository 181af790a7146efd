"""Slices that are scaled one by one and then put together, by `cat` or in a new tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Element, Number
from fxfuse.ir.values import Op, Value
from fxfuse.passes.algebra.readers import keepers_of
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.pointwise import DIVIDES
from fxfuse.passes.lift.reader import whole
from fxfuse.passes.lift.request import broadcast
from fxfuse.passes.rules.segment.cuts import Frame, consecutive
from fxfuse.passes.rules.segment.listed import Weight, listed_segments, weight_along
from fxfuse.passes.rules.segment.match import SegmentScaling, is_scaling
from fxfuse.passes.site import Site, describe


@dataclass(frozen=True)
class Scaled:
    """`op` multiplies or divides `piece`, which has the result's shape, by `factor`."""

    op: Op
    piece: Value
    factor: Any

    @property
    def divides(self) -> bool:
        return self.op.name in DIVIDES

    def weight(self, site: Site, frame: Frame) -> Weight | None:
        if not isinstance(self.factor, Value):
            return Number(self.factor)
        position = Index.over(self.piece.shape[frame.dim])
        return weight_along(site, broadcast(self.factor, frame.index(position), self.op.time), position)


def scaled_by(op: Op, swapped: bool) -> Scaled | None:
    """`swapped` takes the second operand for the piece."""
    if not is_scaling(op) or (swapped and op.name in DIVIDES):
        return None
    piece, factor = (op["other"], op["self"]) if swapped else (op["self"], op["other"])
    return Scaled(op, piece, factor) if isinstance(piece, Value) and piece.shape == op.result.shape else None


def product_behind(site: Site, value: Value, time: int) -> Op | None:
    """The multiplication or division that made this new tensor."""
    op = producer(value, time)
    if op is None or op.written or not is_scaling(op) or op.mode.grad != site.mode.grad:
        return None
    return op if 0 in value.shape or site.reader.may_look_through(op, whole(value, time)) else None


def joined_match(site: Site, root: Element, frame: Frame, products: Sequence[Op]) -> SegmentScaling | None:
    """The root, as these products put end to end."""
    times, dtype = [op.time for op in products], products[0].result.dtype
    for swapped in (False, True):
        pieces = [piece for op in products if (piece := scaled_by(op, swapped))]
        if len(pieces) < len(products) or len({(x.divides, x.op.result.dtype) for x in pieces}) > 1:
            continue
        rows = root.index[frame.dim]
        packed = consecutive(site, frame, [x.piece for x in pieces], rows, min(times))
        weights = [weight for x in pieces if packed and (weight := x.weight(site, frame))]
        if packed is None or len(weights) < len(pieces):
            continue
        if not site.is_current(packed):
            raise Decline("the tensor may be written between its slices and their joining", products[-1])
        site.reader.passed.update(products)
        keepers = keepers_of(site, site.reader.passed, site.ops)
        for op in products:
            if reader := keepers[op]:
                raise Decline(f"a scaled slice is also read by {describe(reader)}", op)
        lengths = [x.piece.shape[frame.dim] for x in pieces]
        return SegmentScaling(
            packed, root.index, listed_segments(site, rows, lengths, weights), pieces[0].divides, dtype
        )
    return None

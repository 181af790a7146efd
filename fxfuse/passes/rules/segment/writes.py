"""A loop that writes one slice of a tensor at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import torch

from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Index
from fxfuse.ir.sizes import Size, tidy
from fxfuse.ir.terms import Number
from fxfuse.ir.values import Op, Value
from fxfuse.passes.prove.intervals import are_apart, overlaps_itself
from fxfuse.passes.rules.segment.cuts import Cuts, cuts_of, frame_of
from fxfuse.passes.rules.segment.listed import Weight, is_unchanged_but_for, listed_segments
from fxfuse.passes.rules.segment.match import SegmentScaling, is_scaling
from fxfuse.passes.rules.segment.pieces import Scaled, product_behind, scaled_by
from fxfuse.passes.site import Site, describe


@dataclass(frozen=True)
class Turn:
    """One turn of the loop: `write` puts `product` into `size` rows from `start`."""

    write: Op
    product: Op
    start: Size  # None where the slice is empty
    size: Size

    @property
    def stop(self) -> Size:
        return tidy(self.start + self.size)


@dataclass(frozen=True)
class Loop:
    cuts: Cuts
    turns: list[Turn]  # in time order

    @property
    def writes(self) -> tuple[Op, ...]:
        return tuple(turn.write for turn in self.turns)

    def by_position(self, site: Site) -> list[Turn]:
        """An empty turn stays behind the one before it, which keeps evenly spaced weights so."""
        keys, key = {}, -1
        for turn in self.turns:
            keys[turn] = key = key if turn.start is None else site.facts.example(turn.start)
        return sorted(self.turns, key=keys.__getitem__)


def _product_of(site: Site, write: Op) -> Op | None:
    if len(write.written) != 1 or not write.result.is_view or write.mode.grad != site.mode.grad:
        return None
    if write.name != "copy":
        return write if is_scaling(write) else None
    product = product_behind(site, write["src"], write.time)
    is_whole = product and product.result.shape == write.result.shape
    return product if is_whole and torch.can_cast(write["src"].dtype, write.result.dtype) else None


def _are_apart(site: Site, start: Size, stop: Size, turn: Turn) -> bool:
    return turn.start is None or are_apart(site.facts, (start, stop), (turn.start, turn.stop))


def loop_ending_at(site: Site, last: Op) -> Loop | None:
    """The longest run of writes up to this one, to slices that do not overlap."""
    earlier = (write for write in reversed(last.result.storage.writes) if write.time <= last.time)
    run = list(takewhile(lambda write: _product_of(site, write), earlier))
    full = [write.result for write in run if 0 not in write.result.shape]
    for dim in range(full[0].ndim if len(full) > 1 else 0):
        if cuts := cuts_of(site, frame_of(full[0], dim), full[0], full[1]):
            return Loop(cuts, list(_turns(site, cuts, run))[::-1])
    return None


def _turns(site: Site, cuts: Cuts, run: list[Op]) -> Iterator[Turn]:
    taken: list[Turn] = []
    for write in run:
        view, product = write.result, _product_of(site, write)
        if product is None or view.ndim != len(cuts.frame.shared) or not cuts.frame.holds(view):
            return
        size = view.shape[cuts.frame.dim]
        turn = Turn(write, product, None if size == 0 else cuts.start_of(view), size)
        if size != 0:
            if turn.start is None:
                return
            if not all(
                _are_apart(site, turn.start, turn.stop, other) for other in _neighbours(site, turn, taken)
            ):
                if len(taken) == 1:
                    raise Decline("the slices overlap", write)
                return
            taken.append(turn)
        yield turn


def _neighbours(site: Site, turn: Turn, taken: list[Turn]) -> list[Turn]:
    """The nearest on either side. Where those are clear of the turn, the others are too."""

    def distance(other: Turn) -> int:
        return site.facts.example(other.start - turn.start)

    sides = [x for x in taken if distance(x) < 0], [x for x in taken if distance(x) >= 0]
    return [min(side, key=lambda other: abs(distance(other))) for side in sides if side]


def _own_scaling(loop: Loop, turn: Turn) -> Scaled | None:
    """If the turn scales the very slice that it writes."""
    for swapped in (False, True):
        scaled = scaled_by(turn.product, swapped)
        is_own = scaled and scaled.piece.storage is turn.write.result.storage
        if scaled and is_own and (turn.start is None or loop.cuts.start_of(scaled.piece) == turn.start):
            return scaled
    return None


def in_place_match(site: Site, loop: Loop) -> tuple[SegmentScaling, Loop] | None:
    """For the last turns of the loop that scale their own slices alike. Rows between them get weight one."""
    found: dict[Turn, Weight] = {}
    divides = None
    for turn in reversed(loop.turns):
        scaled = _own_scaling(loop, turn)
        weight = scaled and scaled.weight(site, loop.cuts.frame)
        if not scaled or not weight or divides not in (None, scaled.divides):
            break
        found[turn], divides = weight, scaled.divides
    loop = Loop(loop.cuts, list(found)[::-1])
    turns = loop.by_position(site)
    starts = [turn.start for turn in turns if turn.start is not None]
    if len(starts) < 2:
        return None
    lengths: list[Size] = []
    weights: list[Weight] = []
    stop = starts[0]
    for turn in turns:
        if turn.start is not None:
            if not site.facts.equal(turn.start, stop):
                lengths.append(turn.start - stop)
                weights.append(Number(1))
            stop = turn.stop
        lengths.append(turn.size)
        weights.append(found[turn])
    rows = Index.over(tidy(stop - starts[0]))
    packed = loop.cuts.element(rows + starts[0], loop.writes[-1].time)
    segments = listed_segments(site, rows, lengths, weights, loop.writes)
    return SegmentScaling(packed, loop.cuts.frame.index(rows), segments, bool(divides), packed.dtype), loop


def bystanders(site: Site, loop: Loop) -> set[Value]:
    """Declines unless all writes can wait for the last.

    Gives the inputs that the loop reads, which a guard must then keep apart from the written tensor.
    """
    target, last = loop.cuts.parent, loop.writes[-1].time
    since = min(turn.product.time for turn in loop.turns)
    if overlaps_itself(site.facts, target):
        raise Decline("several elements of the tensor share one memory location")
    if not is_unchanged_but_for(site, target, since, last, loop.writes):
        raise Decline("other code may write the tensor while the loop runs")
    turn_of, strangers = {turn.write: turn for turn in loop.turns}, set()
    written: list[Turn] = []
    slices = {turn.product: _own_scaling(loop, turn) for turn in loop.turns}
    for op in site.flow.ops[since : last + 1]:
        own = slices.get(op)
        reads = [own.factor] if own else [] if op in turn_of or op.is_view else op.reads
        for value in (x for x in reads if written and isinstance(x, Value) and 0 not in x.shape):
            if value.storage is not target.storage:
                if value.storage.is_exposed(op.time) and target.storage.is_exposed(op.time):
                    strangers.add(value.storage.values[0])
            elif not _misses(site, loop.cuts, value, written):
                raise Decline(f"{describe(op)} reads rows that the loop has already scaled", op)
        if op in turn_of:
            written.append(turn_of[op])
    return strangers


def _misses(site: Site, cuts: Cuts, view: Value, written: list[Turn]) -> bool:
    start = cuts.start_of(view)
    return start is not None and all(
        _are_apart(site, start, start + view.shape[cuts.frame.dim], turn) for turn in written
    )

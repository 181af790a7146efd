"""Proves that a factor is row `i + offsets[w]` of one tensor, and finds what lies off its ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from fxfuse.ir.conditions import Conditions, in_range
from fxfuse.ir.index import Axis, Index, axes_in, extreme, radix_axes
from fxfuse.ir.sizes import Size, product, tidy
from fxfuse.ir.terms import Element
from fxfuse.kernels.band.arguments import EDGES
from fxfuse.passes.algebra.steps import folded
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.prove.columns import Columns
from fxfuse.passes.prove.facts import Facts
from fxfuse.passes.prove.prover import never
from fxfuse.passes.prove.sample import Sample, every_point
from fxfuse.passes.rules.band.operands import Operand, Origin, Read, guesses, is_always, origins_of
from fxfuse.passes.rules.band.reading import Fill, Reading
from fxfuse.passes.site import Site

_MOST_DIAGONALS = 2**15  # each is listed


@dataclass(frozen=True)
class Keys:
    """The proof that a factor is `operand` at row `rows + offsets[columns]`. `key` runs over all its rows."""

    operand: Operand
    key: Index
    rows: tuple[Axis, ...]
    columns: tuple[Axis, ...]
    offsets: Sequence[int]
    edge: str
    fill: Fill  # also None where no key is off the ends


class Strip(NamedTuple):
    """Columns that share one formula for their key: all of an unfolded window, or one turn of a loop."""

    key: Index
    reads: list[Read]
    constants: list[Conditions]


class KeyFinder:
    """Guesses a band from sample points, and then proves it.

    For `band_apply` the columns are the summed axes. For `band_scores` they are the axes of the result
    that the other factor, `rows_of`, lacks.
    """

    def __init__(
        self, site: Site, reading: Reading, axes: Sequence[Axis], rows_of: Element, is_apply: bool
    ) -> None:
        self.site, self.facts, self.reading = site, site.facts, reading
        self.axes, self.rows_of = axes, rows_of
        self.summed = axes_in(reading.loops) if is_apply else ()
        self.came_close = False

    def find(self, side: int) -> Keys | None:
        for origin in origins_of(self.site, self.reading, side):
            if (fills := self._fills(origin)) is None:
                continue
            for guess in guesses(self.facts, origin.reads, (*self.axes, *axes_in(self.reading.loops))):
                for dim, rows, columns in self._layouts(guess):
                    assumed, pins = len(self.facts.assumed), self.facts.pins_a_size
                    if keys := self._proved(origin, guess, dim, rows, columns):
                        return replace(keys, fill=fills[0]) if fills and keys.edge == "fill" else keys
                    self.facts.assumed[assumed:], self.facts.pins_a_size = [], pins
                    self.came_close = True
        return None

    def _fills(self, origin: Origin) -> list[Fill] | None:
        """The value off the ends, in a list that is empty if no case is constant. None if there are several.

        A score is constant only where its key is padded with zeros.
        """
        cases = [(own, 0 if self.summed else fill) for own, fill in self.reading.constants]
        for own, number in origin.constants:
            if self.summed or number == 0:
                cases.append((own, number if self.summed else folded(0, self.reading.steps)))
            elif not never(self.facts, *reversed(own)):
                return None
        if len(_distinct(cases)) > 1:
            cases = [(own, fill) for own, fill in cases if not never(self.facts, *reversed(own))]
        return _distinct(cases) if len(_distinct(cases)) < 2 else None

    def _layouts(self, guess: Element) -> Iterator[tuple[int, tuple[Axis, ...], tuple[Axis, ...]]]:
        """Each dim that moves with both the rows and the columns, and the axes of those."""
        for dim, entry in enumerate(guess.index):
            others = replace(guess, index=replaced(guess.index, dim, Index()))
            taken = (*others.axes, *self.rows_of.axes)
            columns = self.summed or tuple(axis for axis in self.axes if axis not in taken)
            along = Index(0, {axis: times for axis, times in entry.terms.items() if axis not in columns})
            rows = radix_axes(along)
            if not (rows and along.terms[rows[-1]] == 1 and len(rows) < len(entry.terms) and others.is_plain):
                continue
            is_own = not any(axis in others.axes for axis in (*rows, *columns))
            if columns and is_own and all(axis in self.axes and axis in self.rows_of.axes for axis in rows):
                yield dim, rows, columns

    def _proved(
        self, origin: Origin, guess: Element, dim: int, rows: tuple[Axis, ...], columns: tuple[Axis, ...]
    ) -> Keys | None:
        facts, size = self.facts, guess.value.shape[dim]
        constants = [conditions for conditions, _ in (*self.reading.constants, *origin.constants)]
        row = Index(0, {axis: guess.index[dim].terms[axis] for axis in rows})
        if self.site.count(columns) > _MOST_DIAGONALS:
            facts.gave_up = True
            return None
        for axis in columns:
            facts.pin(axis.size)
        if any(axis in read.element.axes for read in origin.reads for axis in columns):
            strips, offsets = self._evenly_spaced(
                Strip(guess.index[dim], origin.reads, constants), row, columns
            )
        else:
            strips, offsets = self._listed(Strip(row, origin.reads, constants), dim, columns)
        others = [(place, entry) for place, entry in enumerate(guess.index) if place != dim]
        if not offsets or not all(
            is_always(facts, read.conditions, read.element.index[place], entry)
            for strip in strips
            for read in strip.reads
            for place, entry in others
        ):
            return None
        edge = next((edge for edge in EDGES if all(_fits(facts, x, dim, size, edge) for x in strips)), None)
        if edge is None or not all(facts.within(entry, guess.value.shape[place]) for place, entry in others):
            return None
        start, numbers = self._whole_numbers(offsets, size, edge)
        start, stop, numbers = self._reached(
            start, size, numbers, product(axis.size for axis in rows), edge, origin
        )
        key = Index.over(stop - start)
        operand = Operand(replace(guess, index=replaced(guess.index, dim, key + start)), origin.steps)
        return Keys(operand, key, rows, columns, numbers, edge, None) if len(set(numbers)) > 1 else None

    def _evenly_spaced(
        self, strip: Strip, row: Index, columns: Sequence[Axis]
    ) -> tuple[list[Strip], list[Size]]:
        offset = strip.key - row
        steps = Index(0, {axis: self.facts.pin(times) for axis, times in offset.terms.items()})
        moves = Sample(self.facts, every_point(self.facts, columns)).value(steps)
        return [strip], [offset.constant + move for move in moves.tolist()]

    def _listed(self, whole: Strip, dim: int, axes: Sequence[Axis]) -> tuple[list[Strip], list[Size]]:
        columns = Columns(self.facts, axes)
        strips = [Strip(whole.key, [], []) for _ in range(columns.count)]
        for read in whole.reads:
            for column, conditions in columns.spread(read.conditions):
                strips[column].reads.append(Read(conditions, read.element))
        for given in whole.constants:
            for column, conditions in columns.spread(given):
                strips[column].constants.append(conditions)
        offsets = [self._offset(strip, dim) for strip in strips]
        if None in offsets:
            return [], []
        return [x._replace(key=whole.key + offset) for x, offset in zip(strips, offsets)], offsets

    def _offset(self, strip: Strip, dim: int) -> Size | None:
        """Guesses the column's offset. A roll by 1 also reads as `length - 1`, and the plain number wins."""
        found = []
        for part in (0.5, 0, 1):
            sample = Sample(
                self.facts, {x: int(part * (self.facts.example(x.size) - 1)) for x in strip.key.axes}
            )
            for read in strip.reads:
                offset = sample.straightened(read.element.index[dim]) - strip.key
                if not offset.terms and all(map(sample.holds, read.conditions)):
                    if isinstance(offset.constant, int):
                        return offset.constant
                    found.append(offset.constant)
        return found[0] if found else None

    def _reached(
        self, start: Size, stop: Size, offsets: list[int], rows: Size, edge: str, origin: Origin
    ) -> tuple[Size, Size, list[int]]:
        """Leaves out keys that no row reaches. Eager never touches them, so they may hold anything."""
        if edge == "wrap":
            return start, stop, offsets
        end, first = tidy(start + rows + max(offsets)), min(offsets)
        if self.facts.not_negative(stop - end - 1) and self.facts.not_negative(end - start - 2):
            stop = end
        if origin.steps and first > 0 and self.facts.not_negative(stop - start - first - 2):
            return start + first, stop, [offset - first for offset in offsets]
        return start, stop, offsets

    def _whole_numbers(self, offsets: list[Size], size: Size, edge: str) -> tuple[Size, list[int]]:
        """The first row that is needed, and the offsets from there."""
        start = min(offsets, key=self.facts.example)
        rest = [tidy(offset - start) for offset in offsets]
        is_symbolic = not isinstance(start, int) and not isinstance(size, int)
        moves_with_length = is_symbolic and start.free_symbols & size.free_symbols
        if edge == "fill" and moves_with_length and self.facts.within(Index(start), size - 1):
            return start, [self.facts.pin(offset) for offset in rest]
        numbers = [self.facts.pin(offset) for offset in offsets]
        if edge == "wrap" and isinstance(size, int):  # the nearest of equal offsets make the longest runs
            for place, number in enumerate(numbers):
                near = numbers[place - 1] if place else 0
                numbers[place] = near + (number - near + size // 2) % size - size // 2
        return 0, numbers


def _distinct(cases: list[tuple[Conditions, Fill]]) -> list[Fill]:
    """NaN equals itself here."""
    return list({repr(None if fill is None else fill + 0.0): fill for _, fill in cases}.values())


def _fits(facts: Facts, strip: Strip, dim: int, size: Size, edge: str) -> bool:
    """Whether each case reads the row that this edge gives, and is constant only where the key is off it."""
    key, wanted = strip.key, [strip.key]
    if edge == "clamp":
        wanted = [extreme(False, extreme(True, key, Index()), Index(size - 1))]
    elif edge == "wrap":
        wanted += [key + size, key - size]
    reads = (
        (read.conditions, read.element.index[dim])
        for read in strip.reads
        if not (edge == "wrap" and read.element.index[dim] == key.divmod(size)[1])
    )
    is_real = [in_range(key, size)] if edge == "fill" else []
    return all(is_always(facts, conditions, entry, *wanted) for conditions, entry in reads) and all(
        never(facts, *is_real, *reversed(conditions)) for conditions in strip.constants
    )

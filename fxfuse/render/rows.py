"""Chooses and lines up the tensors of a picture, so that a model of thousands of nodes fits on a page."""

from __future__ import annotations

import difflib
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from fxfuse.records import Analysis, Listing, Statement

MOST_CHANGED = 12
MOST_UNCHANGED = 12
SHAPES_KEPT_APART = 3


@dataclass
class Row:
    """The tensors that one operation of one line makes, in every layer and turn of a loop."""

    key: Hashable
    largest: Statement
    count: int = 0
    reads: set[Hashable] = field(default_factory=set)
    changed: bool = False
    position: int = 0


@dataclass
class Column:
    rows: list[Row]
    left_out: list[Row]
    temporary_bytes: list[int]


def columns(analysis: Analysis) -> tuple[Column, Column]:
    """Before and after. A row that both have is at the same position in each."""
    listings = [graph.before for graph in analysis.graphs], [graph.after for graph in analysis.graphs]
    before, after = (_rows(side) for side in listings)
    for side, other in ((before, after), (after, before)):
        for key, row in side.items():
            row.changed = key not in other
    shown = _chosen(before, after)
    left, right = (
        Column(
            [row for key, row in side.items() if key in shown],
            [row for key, row in side.items() if key not in shown],
            [step.bytes for listing in graphs for step in listing.steps if step.role == "temporary"],
        )
        for side, graphs in zip((before, after), listings)
    )
    _line_up(left.rows, right.rows)
    return left, right


def _rows(listings: Sequence[Listing]) -> dict[Hashable, Row]:
    shapes = defaultdict(set)
    for step in (step for listing in listings for step in listing.steps):
        shapes[_origin(step)].add(step.shape)
    rows: dict[Hashable, Row] = {}
    for step, reads, held_in in _allocations(listings):
        key = _origin(step), step.shape if len(shapes[_origin(step)]) <= SHAPES_KEPT_APART else None
        held_in.add(key)
        row = rows.setdefault(key, Row(key, step, reads=reads))
        row.count += 1
        row.largest = max(row.largest, step, key=lambda each: each.bytes)
    return rows


def _origin(step: Statement) -> Hashable:
    """Layers differ in a number within their parameters' names."""
    return re.sub(r"(^|_)\d+_", "_", step.op) if step.role == "input" else step.op, step.file, step.line


def _allocations(listings: Sequence[Listing]) -> Iterator[tuple[Statement, set[Hashable], set[Hashable]]]:
    """Each step that takes memory, the rows that it reads through any views, and a set to put its own in."""
    for listing in listings:
        held_in: dict[str, set[Hashable]] = {}
        for step in listing.steps:
            reads = {key for name in step.inputs for key in held_in[name]}
            held_in[step.name] = reads if step.role == "view" else set()
            if step.bytes:
                yield step, reads, held_in[step.name]


def _chosen(before: dict[Hashable, Row], after: dict[Hashable, Row]) -> set[Hashable]:
    """The largest rows that changed, then the largest of the rest; inputs if a changed row reads them."""

    def largest(rows: Sequence[Row], count: int) -> list[Row]:
        return sorted(rows, key=lambda row: -row.largest.bytes)[:count]

    changed = [
        row
        for side in (before, after)
        for row in largest([x for x in side.values() if x.changed], MOST_CHANGED)
    ]
    read = {key for row in changed for key in row.reads}
    unchanged = [row for row in before.values() if not row.changed]
    if len(unchanged) > MOST_UNCHANGED:
        operands = largest([row for row in unchanged if row.key in read], MOST_UNCHANGED // 2)
        others = [row for row in unchanged if row not in operands and row.largest.role != "input"]
        unchanged = operands + largest(others, MOST_UNCHANGED - len(operands))
    return {row.key for row in changed + unchanged}


def _line_up(left: Sequence[Row], right: Sequence[Row]) -> None:
    matcher = difflib.SequenceMatcher(None, [x.key for x in left], [x.key for x in right], autojunk=False)
    top = 0
    for _, left_start, left_end, right_start, right_end in matcher.get_opcodes():
        stretches = left[left_start:left_end], right[right_start:right_end]
        for stretch in stretches:
            for offset, row in enumerate(stretch):
                row.position = top + offset
        top += max(map(len, stretches))

"""Draws the tensors before and after, side by side: a bar for each, as long as it is large."""

from __future__ import annotations

from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from fxfuse.records import Analysis
from fxfuse.render.rows import Column, Row, columns
from fxfuse.render.words import file_and_line, place, printable, tensor_type, times
from fxfuse.units import counted, in_bytes

COLUMN_WIDTH, GUTTER, BAR_WIDTH, MARGIN = 540, 46, 400, 16
HEADER_HEIGHT, ROW_HEIGHT, FOOTER_HEIGHT = 68, 40, 52
CHARACTERS_IN_A_LABEL = 66
INK, FAINT, RULE = "#1f2328", "#656d76", "#d0d7de"
COLOURS = {"removed": "#d1493f", "new": "#1a8f5a", "unchanged": "#7d9cc0", "input or result": "#b9c0c8"}


def draw_svg(analysis: Analysis) -> str:
    before, after = columns(analysis)
    rows = before.rows + after.rows
    bottom = HEADER_HEIGHT + ROW_HEIGHT * max((row.position + 1 for row in rows), default=0)
    width, height = 2 * COLUMN_WIDTH, bottom + FOOTER_HEIGHT
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.attrib.update(width=str(width), style="max-width:100%", role="img")
    SubElement(svg, "title").text = "Tensors before and after fxfuse, drawn by size"
    page = _add(svg, "g", font_family="Helvetica, Arial, sans-serif", font_size=13, fill=INK)
    _add(page, "rect", width=width, height=height, fill="white")
    _add(page, "path", d=f"M{COLUMN_WIDTH} {MARGIN}V{bottom + 12}", stroke=RULE)
    scale = BAR_WIDTH / max((row.largest.bytes for row in rows), default=1)
    for left, title, column, change in (
        (0, "Before", before, "removed"),
        (COLUMN_WIDTH, "After", after, "new"),
    ):
        group = _add(page, "g", transform=f"translate({left + MARGIN})")
        _draw_captions(group, title, column, bottom)
        _draw_edges(group, column)
        for row in column.rows:
            _draw_row(group, row, scale, change)
    _draw_legend(page, height - 14)
    return tostring(svg, encoding="unicode")


def _add(parent: Element, tag: str, text: str = "", **attributes: Any) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(x) for name, x in attributes.items()})
    element.text = printable(text)
    return element


def _top(row: Row) -> int:
    return HEADER_HEIGHT + ROW_HEIGHT * row.position


def _draw_captions(group: Element, title: str, column: Column, bottom: int) -> None:
    sizes = column.temporary_bytes
    totals = (
        f"largest temporary {in_bytes(max(sizes))}, {in_bytes(sum(sizes))} in all"
        if sizes
        else "no temporaries"
    )
    _add(group, "text", title, y=30, font_size=18, font_weight="bold")
    _add(group, "text", totals, y=50, fill=FAINT)
    if rest := [row for row in column.left_out if row.largest.role != "input"]:
        count, largest = sum(row.count for row in rest), max(row.largest.bytes for row in rest)
        note = f"and {counted(count, 'more tensor')}, the largest {in_bytes(largest)}"
        _add(group, "text", note, x=GUTTER, y=bottom + 10, fill=FAINT, font_style="italic")


def _draw_edges(group: Element, column: Column) -> None:
    by_key = {row.key: row for row in column.rows}
    for row in column.rows:
        sources = (by_key[key] for key in by_key if key in row.reads)
        for source in sources:
            x, start, end = GUTTER - 10, _top(source) + 23, _top(row) + 23
            bend = x - min(8 + 6 * (row.position - source.position), 44)
            curve = f"M{x} {start}C{bend} {start} {bend} {end} {x} {end}"
            _add(group, "path", d=curve, fill="none", stroke=COLOURS["input or result"])


def _draw_row(group: Element, row: Row, scale: float, change: str) -> None:
    step, top = row.largest, _top(row)
    kept = "unchanged" if step.role == "temporary" else "input or result"
    colour = COLOURS[change if row.changed and (step.role == "temporary" or change == "new") else kept]
    length = max(round(step.bytes * scale, 1), 1.5)
    kind = tensor_type(step.dtype, step.shape)
    detail = f"{kind}  {file_and_line(step.file, step.line)}"
    op = _shortened(step.op, CHARACTERS_IN_A_LABEL // 2)

    item = _add(group, "g")
    _add(item, "title", f"{step.op} {kind} {place(step.file, step.line)}")
    label = _add(item, "text", x=GUTTER, y=top + 12)
    _add(label, "tspan", op, font_weight="bold")
    _add(label, "tspan", _shortened(detail, CHARACTERS_IN_A_LABEL - len(op)), dx=8, fill=FAINT, font_size=12)
    _add(item, "circle", cx=GUTTER - 10, cy=top + 23, r=3, fill=colour)
    _add(item, "rect", x=GUTTER, y=top + 17, width=length, height=12, fill=colour)
    size = f"{in_bytes(step.bytes)} {times(row.count)}"
    _add(item, "text", size, x=GUTTER + length + 6, y=top + 27, font_size=12)


def _shortened(text: str, length: int) -> str:
    """Cuts out the middle, since the end holds the line number."""
    half = length // 2
    return text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}"


def _draw_legend(page: Element, y: int) -> None:
    for number, (meaning, colour) in enumerate(COLOURS.items()):
        x = MARGIN + GUTTER + 100 * number
        _add(page, "rect", x=x, y=y - 10, width=12, height=12, fill=colour)
        _add(page, "text", meaning, x=x + 17, y=y, font_size=12, fill=FAINT)

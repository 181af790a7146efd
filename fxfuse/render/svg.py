"""Draws the memory over the step, before and after, with the tensors that are alive at each peak."""

from __future__ import annotations

import textwrap
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from fxfuse.ir.memory import Held, StepMemory
from fxfuse.records import Analysis
from fxfuse.render.words import file_and_line, place, printable, tensor_type, the_rest, times
from fxfuse.units import in_bytes

WIDTH, PANEL_HEIGHT, MARGIN = 1120, 320, 16
LEFT, TOP, CHART_WIDTH, CHART_HEIGHT = 84, 64, 440, 220
STACK_LEFT, STACK_WIDTH, LABEL_LEFT, LABEL_HEIGHT = 548, 22, 612, 34
MOST_POINTS, MOST_LABELS, CHARACTERS_IN_A_LINE = 440, 6, 74
INK, FAINT, RULE, AREA, REST = "#1f2328", "#656d76", "#d0d7de", "#cfdcec", "#b9c0c8"
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")


def draw_svg(analysis: Analysis) -> str:
    sides = {"Before": analysis.memory_before, "After": analysis.memory_after}
    panels = {title: memory for title, memory in sides.items() if memory}
    height = PANEL_HEIGHT * len(panels) or TOP
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}")
    svg.attrib.update(width=str(WIDTH), style="max-width:100%", role="img")
    SubElement(svg, "title").text = "Memory over the step, before and after fxfuse"
    page = _add(svg, "g", font_family="Helvetica, Arial, sans-serif", font_size=13, fill=INK)
    _add(page, "rect", width=WIDTH, height=height, fill="white")
    if not panels:
        _add(page, "text", "There is no estimate of this call's memory.", x=MARGIN, y=TOP // 2)
    most = max((memory.peak_bytes for memory in panels.values()), default=0) or 1
    for number, (title, memory) in enumerate(panels.items()):
        panel = _add(page, "g", transform=f"translate(0 {PANEL_HEIGHT * number})")
        _draw_heading(panel, title, memory)
        _draw_chart(panel, memory, most)
        _draw_peak(panel, memory, most)
    return tostring(svg, encoding="unicode")


def _add(parent: Element, tag: str, text: str = "", **attributes: Any) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(x) for name, x in attributes.items()})
    element.text = printable(text)
    return element


def _y(size_bytes: float, most: int) -> float:
    """Both panels have one scale."""
    return round(TOP + CHART_HEIGHT * (1 - size_bytes / most), 1)


def _draw_heading(panel: Element, title: str, memory: StepMemory) -> None:
    heading = _add(panel, "text", x=MARGIN, y=32, font_size=18)
    _add(heading, "tspan", f"{title}: peak {in_bytes(memory.peak_bytes)}", font_weight="bold")
    if memory.backward_starts is not None:
        saved = f"{in_bytes(memory.saved_bytes)} saved for the backward"
        _add(heading, "tspan", saved, dx=12, fill=FAINT, font_size=13)
    _add(panel, "text", "Alive at the peak", x=LABEL_LEFT, y=32, fill=FAINT)


def _draw_chart(panel: Element, memory: StepMemory, most: int) -> None:
    live, bottom = memory.live_bytes, TOP + CHART_HEIGHT
    for size in (0, most / 2, most):
        _add(panel, "path", d=f"M{LEFT} {_y(size, most)}h{CHART_WIDTH}", stroke=RULE)
        _add(panel, "text", in_bytes(size), x=LEFT - 8, y=_y(size, most) + 4, text_anchor="end", fill=FAINT)
    count = min(len(live), MOST_POINTS)
    heights = (max(live[len(live) * n // count : len(live) * (n + 1) // count]) for n in range(count))
    steps = "".join(f"V{_y(size, most)}h{CHART_WIDTH / count:.3f}" for size in heights)
    _add(panel, "path", d=f"M{LEFT} {bottom}{steps}V{bottom}Z", fill=AREA, stroke=COLOURS[0])
    _add(panel, "text", "forward", x=LEFT, y=bottom + 18, fill=FAINT)
    if memory.backward_starts is not None:
        x = round(LEFT + CHART_WIDTH * memory.backward_starts / len(live), 1)
        _add(panel, "path", d=f"M{x} {TOP}V{bottom + 20}", stroke=FAINT, stroke_dasharray="2 3")
        _add(panel, "text", "backward", x=max(x + 6, LEFT + 60), y=bottom + 18, fill=FAINT)
    x = round(LEFT + CHART_WIDTH * (live.index(memory.peak_bytes) + 0.5) / len(live), 1)
    y = _y(memory.peak_bytes, most)
    _add(panel, "path", d=f"M{x} {y}H{STACK_LEFT}", stroke=INK, stroke_dasharray="4 3")
    _add(panel, "circle", cx=x, cy=y, r=3.5)


def _draw_peak(panel: Element, memory: StepMemory, most: int) -> None:
    """A stack as tall as the peak, the largest row on top."""
    top, rest = memory.peak_bytes, memory.at_peak[MOST_LABELS:]
    parts = [(x.total_bytes, colour, x) for x, colour in zip(memory.at_peak, COLOURS)]
    for number, (size, colour, row) in enumerate([*parts, (sum(x.total_bytes for x in rest), REST, None)]):
        if not size:
            continue
        item, start, end = _add(panel, "g"), _y(top, most), _y(top - size, most)
        y, right = TOP + LABEL_HEIGHT * number, STACK_LEFT + STACK_WIDTH
        _add(
            item, "rect", x=STACK_LEFT, y=start, width=STACK_WIDTH, height=round(end - start, 1), fill=colour
        )
        _add(item, "path", d=f"M{right} {(start + end) / 2:.1f}L{LABEL_LEFT - 6} {y - 4}", stroke=colour)
        label = _add(item, "text", x=LABEL_LEFT, y=y)
        _add(label, "tspan", in_bytes(size), font_weight="bold")
        if row is None:
            _add(label, "tspan", the_rest(rest), dx=8, fill=FAINT)
        else:
            _label_row(item, label, row, y)
        top -= size


def _label_row(item: Element, label: Element, row: Held, y: int) -> None:
    what = " ".join(filter(None, (row.op, tensor_type(row.dtype, row.shape), times(row.count))))
    where = " ".join(filter(None, (row.module, file_and_line(row.file, row.line))))
    _add(item, "title", f"{what} {row.module or ''} {place(row.file, row.line)}: {row.why}")
    _add(
        label,
        "tspan",
        textwrap.shorten(f"{what}, {row.why}", CHARACTERS_IN_A_LINE - 6, placeholder="…"),
        dx=8,
    )
    _add(
        item,
        "text",
        _shortened(where, CHARACTERS_IN_A_LINE),
        x=LABEL_LEFT,
        y=y + 14,
        fill=FAINT,
        font_size=12,
    )


def _shortened(text: str, length: int) -> str:
    """Cuts out the middle, since the end holds the line number."""
    half = length // 2
    return text if len(text) <= length else f"{text[: half - 1]}…{text[-half:]}"

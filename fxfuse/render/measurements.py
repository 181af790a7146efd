"""Measurements as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rich.text import Text

from fxfuse.records import Analysis, Measurement
from fxfuse.render.text import table
from fxfuse.render.words import place, times
from fxfuse.units import counted, in_bytes, in_seconds

HEADINGS = ("", "time", "speed-up", "peak memory", "error", "first call", "")
RANDOM_ERROR = 1e-3


def measurements_text(measurements: Sequence[Measurement], machine: Mapping[str, str]) -> Text:
    """Speed-up and error are against the first measurement that has a time."""
    base = next((each for each in measurements if each.seconds), measurements[0])
    rows = [HEADINGS, *(_row(each, base) for each in measurements)]
    aligned = [(name, *(cell.rjust(11) for cell in figures), problem) for name, *figures, problem in rows]
    notes = [f"error: the largest difference from {base.name}, relative to its largest value"]
    if (base.error or 0) > RANDOM_ERROR:
        notes.append(f"two calls of {base.name} differ, as with dropout, so the errors say little")
    notes.append(machine_in_words(machine))
    lines = table(1, aligned, ("bold", "", "bold", "", "", "", "yellow"))
    return Text("\n").join([*lines, Text(), *(Text(f"  {note}", "dim") for note in notes)])


def rewritten_text(analysis: Analysis) -> Text:
    """A line for each rewrite, and for each place that none can reach."""
    rewrites = Counter((x.kind, place(x.file, x.line), x.summary) for x in analysis.rewrites)
    rows = [(kind, times(count), where, summary) for (kind, where, summary), count in rewrites.items()]
    for label, found in (("graph break", analysis.graph_breaks), ("runs eagerly", analysis.fallbacks)):
        rows += [(label, "", place(x.file, x.line), x.reason) for x in found]
    title = (
        f"fxfuse made {counted(len(analysis.rewrites), 'rewrite')}" if rewrites else "fxfuse rewrote nothing"
    )
    if analysis.declined:
        title += f", and declined {len(analysis.declined)}: fxfuse explain says why"
    return Text("\n").join([Text(f"  {title}", "bold"), *table(2, rows, ("green", "", "cyan", ""))])


def machine_in_words(machine: Mapping[str, str]) -> str:
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in machine.items())


def cell(write: Callable[[Any], str], figure: float | None) -> str:
    return "-" if figure is None else write(figure)


def _row(each: Measurement, base: Measurement) -> tuple[str, ...]:
    return (
        each.name,
        cell(in_seconds, each.seconds),
        cell("{:.2f}x".format, base.seconds / each.seconds if base.seconds and each.seconds else None),
        cell(in_bytes, each.peak_bytes),
        cell("{:.1e}".format, each.error),
        cell(in_seconds, each.first_call_seconds),
        each.problem or "",
    )

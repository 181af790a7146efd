"""Writes the tables into a page of the manual, and the plot beside it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.plot import draw
from benchmarks.results import Results
from benchmarks.tables import section

START, END = "<!-- made by python -m benchmarks report -->", "<!-- end of the report -->"


def write(machines: Sequence[Results], page: Path) -> None:
    """Replaces what lies between the markers, or adds them at the end. The rest of the page stays."""
    before, started, rest = (page.read_text() if page.exists() else "# Benchmarks\n").partition(START)
    _, ended, after = rest.partition(END)
    if started and not ended:
        raise ValueError(f"{page} has {START} but no {END} after it")
    picture = page.with_suffix(".svg")
    parts = [START, f"![fxfuse's speed over its peers]({picture.name})", *map(section, machines), END]
    page.parent.mkdir(parents=True, exist_ok=True)
    draw(machines, picture)
    page.write_text(before.rstrip("\n") + "\n\n" + "\n\n".join(parts) + (after or "\n"))

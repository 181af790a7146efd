"""One plot of the tables: fxfuse's speed over its peers, with a panel for each machine."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.results import Results
from benchmarks.tables import TITLES, Comparison, comparisons

COLOURS = {"forward": "#2166ac", "training": "#e08214"}


def _name(row: Comparison) -> str:
    return f"{row.case.suite}/{row.case.name}"


def _panel(axes: Axes, rows: Sequence[Comparison], names: list[str]) -> None:
    for training, (label, colour) in enumerate(COLOURS.items()):
        some = [row for row in rows if row.case.training == training]
        place = {name: index + 0.4 * training - 0.2 for index, name in enumerate(names)}
        speeds = [row.speed_over(row.stock) or 1.0 for row in some]
        places = [place[_name(row)] for row in some]
        axes.barh(places, [speed - 1 for speed in speeds], 0.38, left=1, color=colour, label=label)
        others = [(speed, place[_name(row)]) for row in some if (speed := row.speed_over(row.other))]
        marks = {"marker": "D", "s": 16, "color": colour, "edgecolors": "black", "zorder": 3}
        if others:
            axes.scatter(*zip(*others), label=f"{label}, over the fastest other peer", **marks)
    axes.use_sticky_edges = False
    axes.set(xscale="log", ylim=(len(names) - 0.4, -0.6), yticks=range(len(names)), yticklabels=names)
    axes.set_xlabel("Speed over the faster of eager and torch.compile. Left of 1× is a loss.")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}×"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    if rows:
        axes.legend(loc="upper center", bbox_to_anchor=(0.4, 0), borderaxespad=4, ncols=2, frameon=False)


def draw(machines: Sequence[Results], path: Path) -> None:
    panels = [[x for x in comparisons(each, *TITLES) if x.speed_over(x.stock)] for each in machines]
    names = list(dict.fromkeys(_name(row) for rows in panels for row in rows))
    figure = Figure(figsize=(8 * len(machines), 2 + 0.24 * len(names)), layout="constrained")
    for axes, rows, results in zip(figure.subplots(1, len(machines), squeeze=False)[0], panels, machines):
        _panel(axes, rows, names)
        axes.set_title(results.data["machine"]["device"], parse_math=False)
    with matplotlib.rc_context({"svg.hashsalt": "fxfuse", "svg.fonttype": "none"}):  # the same file each time
        figure.savefig(path, metadata={"Date": None})

"""The results as Markdown."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.case import COMPILED, EAGER, OURS, Case
from benchmarks.meter import is_behind
from benchmarks.results import Results
from benchmarks.suites import all_cases

Figures = dict[str, Any]
NOTHING = "–"
TITLES = {
    "steps": "Whole steps",
    "models": "Models at their published widths",
    "streams": "Streams",
    "attention": "Attention",
    "kernels": "Kernels",
}


class Comparison(NamedTuple):
    """`eager` and `compiled` are the fastest of their sorts. `others` are the remaining peers."""

    case: Case
    ours: Figures
    eager: Figures
    compiled: Figures
    others: list[Figures]

    @property
    def other(self) -> Figures:
        return _fastest(self.others)

    @property
    def stock(self) -> Figures:
        return _fastest([self.eager, self.compiled])

    @property
    def best(self) -> Figures:
        return _fastest([self.stock, self.other])

    def speed_over(self, peer: Figures) -> float | None:
        return (
            peer["seconds"] / self.ours["seconds"] if "seconds" in peer and "seconds" in self.ours else None
        )

    def loses_to(self, peer: Figures) -> bool:
        return bool(self.speed_over(peer)) and is_behind(self.ours["seconds"], peer["seconds"])

    @property
    def better_peers(self) -> list[Figures]:
        """Those that are both faster and smaller."""
        faster = filter(self.loses_to, (self.eager, self.compiled, *self.others))
        return [peer for peer in faster if peer["peak_bytes"] + 2**20 <= self.ours["peak_bytes"]]


def _fastest(peers: Sequence[Figures]) -> Figures:
    return min(peers, key=lambda each: each.get("seconds", float("inf")), default={})


def comparisons(results: Results, *suites: str) -> list[Comparison]:
    found = []
    for case in all_cases(results.setting).values():
        if case.suite in suites and (saved := results.figures(case.key)):
            sorts: dict[str, list[Figures]] = {OURS: [], EAGER: [], COMPILED: []}
            others: list[Figures] = []
            for name, figures in saved.items():
                sorts.get(name.split(",")[0], others).append(figures | {"name": name})
            found.append(Comparison(case, *map(_fastest, sorts.values()), others))
    return found


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _number(value: float | None, unit: str = "") -> str:
    return NOTHING if value is None else (f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}") + unit


def _ms(figures: Figures) -> str:
    return _number(1e3 * figures["seconds"])


def _measured(figures: Figures) -> str:
    if "seconds" not in figures:
        return "failed" if "problem" in figures else NOTHING
    name = figures["name"].removeprefix(EAGER).removeprefix(COMPILED).removeprefix(OURS).lstrip(", ")
    return f"{name}: " * bool(name) + f"{_ms(figures)} ({figures['peak_bytes'] / 2**20:,.0f})"


def _speed(row: Comparison, peer: Figures) -> str:
    text = _number(row.speed_over(peer), "×")
    return f"**{text}**" if row.loses_to(peer) else text


def _rewrites(row: Comparison) -> str:
    return ", ".join(row.ours.get("rewrites", ())) or "none"


def label(case: Case) -> str:
    return case.name + ", training" * case.training


def _peers(row: Comparison) -> str:
    """Of the peers that are not stock, each that no other beats in both time and memory."""
    timed = sorted((x for x in row.others if "seconds" in x), key=lambda x: x["seconds"])
    kept = [x for at, x in enumerate(timed) if all(x["peak_bytes"] < y["peak_bytes"] for y in timed[:at])]
    return "; ".join(map(_measured, kept)) or NOTHING


def _suite_table(results: Results, suite: str) -> Iterator[str]:
    def share_of_floor(row: Comparison) -> str:
        floor, seconds = results.floor_seconds(row.case.key), row.ours.get("seconds")
        return f"{floor / seconds:.0%}" if floor and seconds else NOTHING

    columns = {
        "Case": lambda row: label(row.case),
        EAGER: lambda row: _measured(row.eager),
        COMPILED: lambda row: _measured(row.compiled),
        "Other peers": _peers,
        OURS: lambda row: _measured(row.ours),
        "Over the fastest": lambda row: _speed(row, row.best),
    }
    if suite == "kernels":
        columns["Of the floor"] = share_of_floor
    if suite in ("steps", "models"):
        columns["Rewrites"] = _rewrites
    rows = comparisons(results, suite)
    yield _table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])
    if suite in ("steps", "models"):
        sizes = {row.case.name: results.records[row.case.key]["sizes"] for row in rows}
        each = (f"{name} ({', '.join(f'{x} {n}' for x, n in sizes[name].items())})" for name in sizes)
        yield f"Sizes: {'; '.join(each)}."
    yield " ".join(_summary(rows))


def _summary(rows: Sequence[Comparison]) -> Iterator[str]:
    means = [
        f"{statistics.geometric_mean(speeds):.2f}× {name}"
        for training, name in enumerate(("forward", "in training"))
        if (
            speeds := [
                x for row in rows if row.case.training == training and (x := row.speed_over(row.stock))
            ]
        )
    ]
    if means:
        yield f"Over the faster of eager and torch.compile, the geometric mean is {' and '.join(means)}."
    yield f"The largest error is {max(row.ours.get('error', 0) for row in rows):.0e}."
    beaten = [f"{peer['name']} on {label(row.case)}" for row in rows for peer in row.better_peers]
    yield f"Both faster and smaller than fxfuse: {'; '.join(beaten) or 'no peer'}."


def _suites(results: Results) -> Iterator[str]:
    for suite, title in TITLES.items():
        if comparisons(results, suite):
            yield f"#### {title}"
            yield from _suite_table(results, suite)


def _scaling(results: Results) -> Iterator[str]:
    timed = {row.case.key: row for row in comparisons(results, "scaling") if "seconds" in row.ours}
    shares: dict[str, list[float]] = {"seconds": [], "peak_bytes": []}
    for key, long in timed.items():
        if ":10x" in key and (short := timed.get(key.replace(":10x", ":1x"))):
            before, after = (results.floor_seconds(row.case.key) or 0.0 for row in (short, long))
            for figure, found in shares.items():
                found.append(long.ours[figure] / short.ours[figure] * before / after)
    if times := shares["seconds"]:
        yield (
            f"At ten times the length, in {len(times)} cases, time grows {min(times):.2g} to "
            f"{max(times):.2g} times as much as the floor does, and memory at most "
            f"{max(shares['peak_bytes']):.2g} times."
        )


def _sweep(results: Results) -> Iterator[str]:
    rows = [row for row in comparisons(results, "sweep") if row.speed_over(row.compiled)]
    behind = [row for row in rows if row.loses_to(row.compiled)]
    if rows:
        rewritten = sum(bool(row.ours.get("rewrites")) for row in rows)
        yield (
            f"Of {len(rows)} shapes in the sweep, fxfuse rewrote {rewritten}, and was more than 5% and 20 µs "
            f"behind torch.compile on {len(behind)}."
        )
    if behind:
        cells = [
            [label(x.case), _ms(x.compiled), _ms(x.ours), _speed(x, x.compiled), _rewrites(x)] for x in behind
        ]
        yield _table(("Shape", "torch.compile, ms", "fxfuse, ms", "Speed", "Rewrites"), cells)


def _longest(results: Results) -> Iterator[str]:
    def length(figures: Figures) -> str:
        return f"{figures['length']:,}" if figures.get("length") else NOTHING

    rows = [row for row in comparisons(results, "longest") if "memory_bytes" in results.records[row.case.key]]
    if rows:
        memory = results.records[rows[0].case.key]["memory_bytes"]
        yield (
            f"The longest input whose forward pass fits in {memory / 2**30:.3g} GiB beyond weights and "
            "inputs, in residues, tokens or pixels a side:"
        )
        yield _table(("Model", EAGER, OURS), [[x.case.name, length(x.eager), length(x.ours)] for x in rows])


def _gaps(results: Results) -> Iterator[str]:
    cases = all_cases(results.setting)
    saved = [(key, name, each) for key in cases for name, each in results.figures(key).items()]
    if failed := [
        [key, name, f"`{x['problem'].replace('`', '')}`"] for key, name, x in saved if "problem" in x
    ]:
        yield _table(("Case", "Failed", "Why"), failed)
    started = {case.suite for case in cases.values() if results.figures(case.key)}
    missing = [case for case in cases.values() if set(case.entrants) - set(results.figures(case.key))]
    names = dict.fromkeys(x.key if x.suite in started - {"sweep"} else f"`{x.suite}`" for x in missing)
    if names:
        yield f"Not measured, or not for every contender: {', '.join(names)}."
    if tests := results.data["tests"]:
        failing = [file for file, outcome in tests.items() if not outcome["passed"]]
        yield f"{len(tests)} test files ran on this device. Failing: {', '.join(failing) or 'none'}."


def section(results: Results) -> str:
    versions, rates, setting = dict(results.data["machine"]), dict(results.data["rates"]), results.setting
    title, bandwidth = versions.pop("device"), rates.pop("bytes")
    speeds = [
        f"{bandwidth / 1e9:,.0f} GB/s",
        *(f"{rate / 1e9:,.0f} GFLOP/s in {name}" for name, rate in rates.items()),
    ]
    facts = (
        f'The "{setting.size}" sizes, with `lower="{setting.lower}"`. '
        f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}. "
        f"The floor uses measured rates: {', '.join(speeds)}. "
        "A cell gives ms, and the peak in MiB in brackets. Bold marks a loss of more than 5% and 20 µs."
    )
    parts = (text for part in (_suites, _scaling, _sweep, _longest, _gaps) for text in part(results))
    return "\n\n".join([f"### {title}", facts, *parts])

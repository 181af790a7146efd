"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from benchmarks.case import COMPILED, EAGER, OURS, Case
from benchmarks.meter import is_behind
from benchmarks.results import Results
from benchmarks.suites import all_cases

Figures = dict[str, Any]
NOTHING = "–"


class Comparison(NamedTuple):
    """For each sort of peer, the fastest."""

    case: Case
    ours: Figures
    eager: Figures
    compiled: Figures
    by_hand: Figures

    @property
    def stock(self) -> Figures:
        return _fastest([self.eager, self.compiled])

    @property
    def best(self) -> Figures:
        return _fastest([self.stock, self.by_hand])

    def speed_over(self, peer: Figures) -> float | None:
        return (
            peer["seconds"] / self.ours["seconds"] if "seconds" in peer and "seconds" in self.ours else None
        )

    def loses_to(self, peer: Figures) -> bool:
        return bool(self.speed_over(peer)) and is_behind(self.ours["seconds"], peer["seconds"])


def _fastest(peers: Sequence[Figures]) -> Figures:
    return min(peers, key=lambda each: each.get("seconds", float("inf")), default={})


def comparisons(results: Results, *suites: str) -> list[Comparison]:
    found = []
    for case in all_cases(results.setting).values():
        if case.suite in suites and (saved := results.figures(case.key)):
            sorts: dict[str, list[Figures]] = {OURS: [], EAGER: [], COMPILED: [], "by hand": []}
            for name, figures in saved.items():
                sorts.get(name.split(",")[0], sorts["by hand"]).append(figures | {"name": name})
            found.append(Comparison(case, *map(_fastest, sorts.values())))
    return found


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _number(value: float | None, unit: str = "") -> str:
    return NOTHING if value is None else (f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}") + unit


def _ms(figures: Figures) -> str:
    if "seconds" not in figures:
        return "failed" if "problem" in figures else NOTHING
    label = figures["name"].removeprefix(EAGER).removeprefix(COMPILED).removeprefix(OURS).lstrip(", ")
    return _number(1e3 * figures["seconds"]) + (f" ({label})" if label else "")


def _mib(figures: Figures) -> str:
    return f"{figures['peak_bytes'] / 2**20:,.0f}" if "peak_bytes" in figures else NOTHING


def _speed(row: Comparison, peer: Figures) -> str:
    text = _number(row.speed_over(peer), "×")
    return f"**{text}**" if row.loses_to(peer) else text


def _rewrites(row: Comparison) -> str:
    return ", ".join(row.ours.get("rewrites", ())) or "none"


def label(case: Case) -> str:
    return case.name + ", training" * case.training


def _goal(row: Comparison, results: Results) -> str:
    speed = row.speed_over(row.best if results.setting.size == "gpu" else row.stock)
    if not row.case.goal or not speed:
        return NOTHING
    return f"{row.case.goal:g}×" + (", missed" if speed < row.case.goal else "")


def _main_table(results: Results) -> Iterator[str]:
    def cells(row: Comparison) -> list[str]:
        floor, seconds = results.floor_seconds(row.case.key), row.ours.get("seconds")
        return [
            label(row.case),
            *map(_ms, (row.eager, row.compiled, row.by_hand, row.ours)),
            _speed(row, row.stock),
            _speed(row, row.best),
            _goal(row, results),
            f"{floor / seconds:.0%}" if floor and seconds else NOTHING,
            f"{_mib(row.stock)} → {_mib(row.ours)}",
            f"{row.ours['error']:.0e}".replace("0e+00", "0") if "error" in row.ours else NOTHING,
            _rewrites(row),
        ]

    if rows := comparisons(results, "kernels", "attention", "streams", "models"):
        yield (
            "Times are in ms. *Stock* is the faster of eager and torch.compile, and *best* includes "
            "the code written by hand. Bold marks a loss of more than 5% and 20 µs. The goal is over "
            + ("the best peer." if results.setting.size == "gpu" else "stock.")
        )
        header = "Case", EAGER, COMPILED, "By hand", OURS, "Over stock", "Over best", "Goal", "Of the floor"
        yield _table((*header, "Peak MiB, stock → fxfuse", "Error", "Rewrites"), [cells(row) for row in rows])
    if sizes := {
        row.case.name: results.records[row.case.key]["sizes"] for row in rows if row.case.suite == "models"
    }:
        each = (
            f"{name} ({', '.join(f'{size} {value}' for size, value in sizes[name].items())})"
            for name in sizes
        )
        yield f"The models' sizes: {'; '.join(each)}."


def _scaling(results: Results) -> Iterator[str]:
    timed = {row.case.key: row for row in comparisons(results, "scaling") if "seconds" in row.ours}
    rows = []
    for key, long in timed.items():
        if ":10x" in key and (short := timed.get(key.replace(":10x", ":1x"))):
            floors = [results.floor_seconds(row.case.key) or 0.0 for row in (short, long)]
            growth = [long.ours[figure] / short.ours[figure] for figure in ("seconds", "peak_bytes")]
            name, times = label(long.case).replace(":10x", ""), f"{_ms(short.ours)} → {_ms(long.ours)}"
            rows.append(
                [name, times, *(_number(x, "×") for x in (floors[1] / floors[0], *growth)), _rewrites(long)]
            )
    if rows:
        yield "At ten times the length:"
        yield _table(
            ("Case", "fxfuse, ms", "The floor grows", "Time grows", "Memory grows", "Rewrites"), rows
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
    missing = [case for case in cases.values() if set(case.entrants) - set(results.figures(case.key))]
    shapes = sum(case.suite == "sweep" for case in missing)
    names = [case.key for case in missing if case.suite != "sweep"] + [
        f"{shapes} shapes of the sweep"
    ] * bool(shapes)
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
        f"The floor uses measured rates: {', '.join(speeds)}."
    )
    parts = (text for part in (_main_table, _scaling, _sweep, _longest, _gaps) for text in part(results))
    return "\n\n".join([f"### {title}", facts, *parts])

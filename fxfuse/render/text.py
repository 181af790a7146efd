"""The report and the graphs as styled text."""

from __future__ import annotations

import io
import linecache
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from fxfuse.ir.findings import Rewrite
from fxfuse.ir.memory import Held, in_like_layers
from fxfuse.records import Analysis, GraphBreak, Listing, Statement
from fxfuse.render.words import file_and_line, place, printable, tensor_type, the_rest, times
from fxfuse.units import counted, in_bytes, in_flops

ROWS_LISTED = 8
UNKNOWN_PLACE = "(the graph has no source lines)"


def dump_text(analysis: Analysis, with_plans: bool = False) -> Text:
    graphs = graphs_text(analysis) + "\n\n" if analysis.graphs else Text()
    return graphs + report_text(analysis, with_plans)


def report_text(analysis: Analysis, with_plans: bool = False) -> Text:
    memory = analysis.memory_after
    price = f" (about {memory.recomputing_share:.0%} more time)" if memory else ""
    sections = {
        "Alive at the peak": _held(memory.at_peak if memory else (), with_reasons=True),
        "Rewrites": _rewrites(analysis, with_plans),
        f"Made again and not kept{price}": _held(memory.recomputed if memory else (), with_reasons=False),
        "Declined": _declined(analysis),
        "Graph breaks": (line for each in analysis.graph_breaks for line in _graph_break(each)),
        "Sizes that Python fixes (each new size compiles again)": _fixed_sizes(analysis),
        "Runs eagerly": _fallbacks(analysis),
        "Stopped early": _graph_break(analysis.stopped_at) if analysis.stopped_at else (),
        "Largest temporaries left": () if memory else _temporaries(analysis),
    }
    counts = [
        counted(len(analysis.rewrites), "rewrite"),
        f"{len(analysis.declined)} declined",
        counted(len(analysis.graphs), "graph"),
        counted(len(analysis.graph_breaks), "graph break"),
    ]
    return Text("\n").join(
        [Text(f"fxfuse: {', '.join(counts)}", "bold"), *_answer(analysis), *_titled(sections)]
    )


def graphs_text(analysis: Analysis) -> Text:
    """Each graph before and after, a step to a line."""
    sections = {title: _steps(listing) for title, listing in _listings(analysis)}
    return Text("\n").join(_titled(sections))


def graphs_code(analysis: Analysis) -> str:
    code = "\n\n\n".join(f"# {title}\n{listing.code}" for title, listing in _listings(analysis))
    return "\n".join(map(printable, code.split("\n")))


def as_html(text: Text) -> str:
    console = Console(file=io.StringIO(), record=True, force_jupyter=False)
    console.print(text, soft_wrap=True)
    return console.export_html(
        inline_styles=True, code_format='<pre style="white-space:pre-wrap">{code}</pre>'
    )


def _listings(analysis: Analysis) -> Iterator[tuple[str, Listing]]:
    for number, graph in enumerate(analysis.graphs, 1):
        if graph.before == graph.after:
            yield f"Graph {number}, unchanged", graph.before
        else:
            yield f"Graph {number}, before", graph.before
            yield f"Graph {number}, after", graph.after


def _titled(sections: Mapping[str, Iterable[Text]]) -> Iterator[Text]:
    for title, section in sections.items():
        if lines := list(section):
            yield from (Text(), Text(title, "bold"), *lines)


def _line(depth: int, *parts: tuple[str, str]) -> Text:
    line = Text("  " * depth) + Text("  ").join(Text(printable(text), style) for text, style in parts if text)
    line.rstrip()
    return line


def _heading(kind: str, style: str, file: str | None, line: int | None, count: int = 1) -> Iterator[Text]:
    yield _line(1, (kind, style), (place(file, line) or UNKNOWN_PLACE, "cyan"), (times(count), "bold"))
    yield from _source(2, file, line)


def _source(depth: int, file: str | None, line: int | None) -> Iterator[Text]:
    if code := linecache.getline(file or "", line or 0).strip():
        yield _line(depth, (f"> {code}", "dim"))


def _answer(analysis: Analysis) -> Iterator[Text]:
    before, after = analysis.memory_before, analysis.memory_after
    if not (before and after):
        return
    rows = [("peak memory", before.peak_bytes, after.peak_bytes)]
    if after.backward_starts is not None:
        rows.append(("saved for the backward", before.saved_bytes, after.saved_bytes))
    yield from table(
        1, [(name, f"{in_bytes(x)} -> {in_bytes(y)}") for name, x, y in rows], ("", "bold green")
    )
    passes = "the forward" if after.backward_starts is None else "the forward and the backward"
    reach = ", up to where the trace stopped" if analysis.stopped_at else ""
    yield _line(1, (f"estimated for {passes}{reach}, beyond weights and inputs", "dim"))


def _held(rows: Sequence[Held], with_reasons: bool) -> Iterator[Text]:
    shown, rest = rows[:ROWS_LISTED], rows[ROWS_LISTED:]
    cells = [
        (
            in_bytes(x.total_bytes).rjust(8),
            times(x.count),
            x.op,
            tensor_type(x.dtype, x.shape),
            x.why * with_reasons,
        )
        for x in shown
    ]
    for row, line in zip(shown, table(1, cells, ("bold", "", "", "", "yellow"))):
        yield line
        if row.module or row.file:
            yield _line(6, (row.module or "", ""), (place(row.file, row.line), "cyan"), (_caller(row), "dim"))
    if rest:
        yield _line(1, (in_bytes(sum(x.total_bytes for x in rest)).rjust(8), "bold"), (the_rest(rest), "dim"))


def _caller(found: Held | Rewrite) -> str:
    return f"from {file_and_line(*found.called_from)}" if found.called_from else ""


def _rewrites(analysis: Analysis, with_plans: bool) -> Iterator[Text]:
    for module, (each, *alike) in in_like_layers(analysis.rewrites, lambda x: (x, x.called_from)):
        yield from _heading(each.kind, "bold green", each.file, each.line, 1 + len(alike))
        yield _line(2, (each.summary, ""))
        facts = [
            *([("in", f"{module}  {_caller(each)}")] if module else ()),
            ("runs as", each.implementation),
            ("temporaries", f"{in_bytes(each.bytes_before)} -> {in_bytes(each.bytes_after)}"),
            ("arithmetic", f"{in_flops(each.flops_before)} -> {in_flops(each.flops_after)}"),
            *(("note", note) for note in each.notes),
            *(each.plan if with_plans else ()),
        ]
        yield from table(2, facts, ("dim", ""))


def _declined(analysis: Analysis) -> Iterator[Text]:
    for each, count in Counter(analysis.declined).items():
        yield from _heading(each.kind, "bold yellow", each.file, each.line, count)
        yield _line(2, (each.reason, ""))


def _graph_break(each: GraphBreak) -> Iterator[Text]:
    yield from _heading("", "", each.file, each.line)
    yield _line(2, (each.reason, ""))
    if each.hint:
        yield _line(2, (f"hint: {each.hint}", "green"))


def _fallbacks(analysis: Analysis) -> Iterator[Text]:
    if not (analysis.graphs or analysis.rewrites or analysis.stopped_at):
        yield _line(1, ("nothing has been compiled: no call so far has reached a graph", "yellow"))
    for each in analysis.fallbacks:
        yield from _graph_break(each)


def _fixed_sizes(analysis: Analysis) -> Iterator[Text]:
    for each in analysis.fixed_sizes:
        yield from _heading("", "", each.file, each.line)


def _temporaries(analysis: Analysis) -> Iterator[Text]:
    temporaries = analysis.temporaries
    rows = [
        (
            in_bytes(x.bytes).rjust(8),
            times(x.count),
            x.op,
            tensor_type(x.dtype, x.shape),
            place(x.file, x.line),
        )
        for x in temporaries
    ]
    for each, line in zip(temporaries, table(1, rows, ("bold", "", "", "", "cyan"))):
        yield line
        yield from _source(6, each.file, each.line)


def _steps(listing: Listing) -> Iterator[Text]:
    rows = [
        (
            (in_bytes(step.bytes) if step.bytes else "").rjust(8),
            tensor_type(step.dtype, step.shape),
            file_and_line(step.file, step.line),
            _statement(step),
        )
        for step in listing.steps
    ]
    for step, line in zip(listing.steps, table(1, rows, ("bold", "", "cyan", ""))):
        yield line
        yield from (_line(8, (formula, "green")) for formula in step.lifted)


def _statement(step: Statement) -> str:
    if step.op == "output":
        return f"return {step.arguments}"
    return step.name if step.role == "input" else f"{step.name} = {step.op}({step.arguments})"


def table(depth: int, rows: Sequence[Sequence[str]], styles: Sequence[str]) -> Iterator[Text]:
    """Unlike rich's table, never cuts or wraps a cell, so that paths can be searched for and clicked."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        yield _line(depth, *((cell.ljust(width), style) for cell, width, style in zip(row, widths, styles)))

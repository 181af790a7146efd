"""What the calls of an optimised model have compiled. It is written only while compiling, as plain data."""

from __future__ import annotations

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch.fx import GraphModule

from fxfuse.capture.breaks import add_once, describe_break, users_line
from fxfuse.capture.listing import list_graph
from fxfuse.internals.observers import (
    Compilation,
    Stack,
    compilation_of,
    frame_of,
    observing,
    observing_limit,
)
from fxfuse.ir.findings import Findings
from fxfuse.passes.source import source_of
from fxfuse.records import FixedSize, GraphBreak, GraphPair
from fxfuse.render.words import place, printable, times
from fxfuse.report import Report
from fxfuse.units import counted

HISTORY = "_fxfuse_history"  # the attribute of an optimised model, and of a backend
_AT_LIMIT = "it has reached Dynamo's limit of recompiles, so a call that fits none of its graphs runs eagerly"
_LIMIT_REMEDY = "give dynamic=True if sizes vary; TORCH_LOGS=recompiles says what changes between calls"
_logger = logging.getLogger("fxfuse")


class _Compiled(NamedTuple):
    key: str
    attempt: int
    graph: GraphPair
    findings: Findings


@dataclass
class History:
    keeps: bool = True  # else it only logs
    is_watching: bool = False  # Dynamo itself, which tells more than its graphs do
    compiled: list[_Compiled] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    fixed_sizes: list[FixedSize] = field(default_factory=list)
    fallbacks: list[GraphBreak] = field(default_factory=list)

    def report(self) -> Report:
        compiled = list(self.compiled)
        return Report(
            rewrites=[x for each in compiled for x in each.findings.rewrites],
            declined=[x for each in compiled for x in each.findings.declined],
            graph_breaks=list(self.graph_breaks),
            fixed_sizes=list(self.fixed_sizes),
            graphs=[each.graph for each in compiled],
            fallbacks=list(self.fallbacks),
        )

    def begin(self, gm: GraphModule) -> Callable[[Findings], None]:
        """Call this before the passes, and its result after them."""
        now, before = compilation_of(gm), list_graph(gm) if self.keeps else None

        def record(findings: Findings) -> None:
            if _logger.isEnabledFor(logging.INFO):
                _logger.info("%s", printable(_in_one_line(gm, now, findings)))
            if before is None:
                return
            graph = GraphPair(before, list_graph(gm) if findings.rewrites else before)
            kept = [x for x in self.compiled if x.key != now.key or x.attempt >= now.attempt]
            self.compiled = [*kept, _Compiled(now.key, now.attempt, graph, findings)]
            if not self.is_watching and now.ended_by:
                self._add_break(*now.ended_by)
            if not self.is_watching and now.is_last_allowed:
                self._add_fallback(now.stack)

        return record

    @contextmanager
    def watching(self, function: Callable[..., Any], code: CodeType) -> Iterator[None]:
        """While Dynamo compiles `code`, which a call of `function` has reached."""
        outer = getattr(inspect.unwrap(function), "__code__", code)

        def on_fixed_size(stack: Stack) -> None:
            add_once(self.fixed_sizes, FixedSize(*users_line(stack)))

        with (
            observing(self._add_break, on_fixed_size),
            observing_limit(lambda: self._add_fallback([frame_of(outer), frame_of(code)])),
        ):
            yield

    def _add_break(self, stack: Stack, message: str) -> None:
        add_once(self.graph_breaks, describe_break(stack, message))

    def _add_fallback(self, stack: Stack) -> None:
        add_once(self.fallbacks, GraphBreak(*users_line(stack), _AT_LIMIT, _LIMIT_REMEDY))


def _in_one_line(gm: GraphModule, now: Compilation, findings: Findings) -> str:
    sources = (source_of(node) for node in gm.graph.nodes if node.op != "placeholder")
    where = next((place(file, line) for file, line in sources if file), "an unknown line")
    kinds = ", ".join(
        f"{kind} {times(count)}".strip() for kind, count in Counter(x.kind for x in findings.rewrites).items()
    )
    done = counted(len(findings.rewrites), "rewrite") + (f" ({kinds})" if kinds else "")
    text = f"the graph from {where}: {done}, {len(findings.declined)} declined"
    if now.ended_by:
        found = describe_break(*now.ended_by)
        text += f"; it ends at {place(found.file, found.line)}: {found.reason}"
    return text

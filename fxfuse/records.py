"""What is known about a traced or measured model, as plain data."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from fxfuse.ir.findings import Declined, Rewrite
from fxfuse.ir.memory import StepMemory

TEMPORARIES_LISTED = 5
Shape = tuple[int | None, ...]  # None for a size that depends on data


@dataclass(frozen=True)
class Statement:
    """One node. `role` is "input", "temporary", "result", "view" (no memory of its own) or "other"."""

    name: str
    op: str
    arguments: str
    inputs: tuple[str, ...]
    role: str
    shape: Shape | None
    dtype: str | None
    bytes: int
    file: str | None
    line: int | None
    lifted: tuple[str, ...] = ()  # its formulas, if they were asked for


@dataclass(frozen=True)
class Listing:
    """The steps of a graph and of the bodies nested in it, and the same as Python."""

    steps: tuple[Statement, ...]
    code: str


@dataclass(frozen=True)
class GraphPair:
    before: Listing
    after: Listing


@dataclass(frozen=True)
class GraphBreak:
    """A line at which Dynamo ends a graph. No rewrite reaches across it."""

    file: str | None
    line: int | None
    reason: str
    hint: str | None = None


@dataclass(frozen=True)
class FixedSize:
    """A line at which Python needs a size as a plain number, so that each new size compiles again."""

    file: str | None
    line: int | None


@dataclass(frozen=True)
class Temporary:
    """The largest tensor that a line makes and the graph does not return; it makes `count` of that size."""

    file: str | None
    line: int | None
    op: str
    shape: Shape | None
    dtype: str | None
    bytes: int
    count: int


@dataclass(repr=False)
class Analysis:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    fixed_sizes: list[FixedSize] = field(default_factory=list)
    stopped_at: GraphBreak | None = None
    graphs: list[GraphPair] = field(default_factory=list)
    fallbacks: list[GraphBreak] = field(default_factory=list)  # functions that Dynamo no longer compiles
    memory_before: StepMemory | None = None  # as the same lowering would run the model with no rewrite
    memory_after: StepMemory | None = None

    @property
    def peak_bytes_before(self) -> int | None:
        return self.memory_before.peak_bytes if self.memory_before else None

    @property
    def peak_bytes_after(self) -> int | None:
        return self.memory_after.peak_bytes if self.memory_after else None

    @property
    def saved_bytes_before(self) -> int | None:
        return self.memory_before.saved_bytes if self.memory_before else None

    @property
    def saved_bytes_after(self) -> int | None:
        return self.memory_after.saved_bytes if self.memory_after else None

    @property
    def temporaries(self) -> list[Temporary]:
        """The largest that remain after the rewrites, one for each line."""
        steps = [x for graph in self.graphs for x in graph.after.steps if x.role == "temporary" and x.bytes]
        counts = Counter((x.file, x.line or x.name, x.bytes) for x in steps)
        by_line: dict[tuple[str | None, int | str], Temporary] = {}
        for x in sorted(steps, key=lambda step: -step.bytes):
            place = x.file, x.line or x.name
            count = counts[(*place, x.bytes)]
            by_line.setdefault(place, Temporary(x.file, x.line, x.op, x.shape, x.dtype, x.bytes, count))
        return list(by_line.values())[:TEMPORARIES_LISTED]


@dataclass
class Measurement:
    """A figure is None where `problem` kept it from being measured."""

    name: str
    seconds: float | None = None
    peak_bytes: int | None = None
    error: float | None = None
    first_call_seconds: float | None = None
    problem: str | None = None


@dataclass
class KernelCheck:
    """`status` is "ok", "failed" or "not run", and `problem` says why if it is not "ok"."""

    kernel: str
    dtype: str
    status: str
    problem: str | None = None
    error: float | None = None
    triton_seconds: float | None = None
    torch_seconds: float | None = None


@dataclass
class Diagnosis:
    rates: dict[str, float]
    kernels: list[KernelCheck]

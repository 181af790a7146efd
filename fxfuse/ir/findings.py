"""What the passes did to a graph, and what they left alone."""

from __future__ import annotations

from dataclasses import dataclass, field

from fxfuse.ir.values import Op


@dataclass(frozen=True)
class Rewrite:
    """One rewrite. FLOPs and bytes are estimates for the forward pass; bytes are those of temporaries."""

    kind: str
    file: str | None
    line: int | None
    summary: str
    implementation: str
    flops_before: int
    flops_after: int
    bytes_before: int
    bytes_after: int
    notes: tuple[str, ...] = ()
    plan: tuple[tuple[str, str], ...] = field(default=(), compare=False)  # labelled lines of its reasoning
    module: str | None = field(default=None, compare=False)  # its path
    called_from: tuple[str, int] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Declined:
    """A near miss, and why it stays as it was written."""

    kind: str
    file: str | None
    line: int | None
    reason: str


@dataclass
class Findings:
    rewrites: list[Rewrite] = field(default_factory=list)
    declined: list[Declined] = field(default_factory=list)
    seconds_won: float = 0.0  # by all rewrites, as estimated
    saved_bytes_won: int = 0

    def add(self, other: Findings) -> None:
        self.rewrites += other.rewrites
        self.declined += other.declined
        self.seconds_won += other.seconds_won
        self.saved_bytes_won += other.saved_bytes_won


class Decline(Exception):
    """A rule raises this for a near miss. The reason goes into the report, with the line of any `op`."""

    def __init__(self, reason: str, op: Op | None = None) -> None:
        self.reason, self.op = reason, op

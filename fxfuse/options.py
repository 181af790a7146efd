"""The options that every way in shares."""

from __future__ import annotations

from dataclasses import dataclass

KINDS = ("rel_pos", "window_attention", "band", "outer_linear", "segment", "contraction")


@dataclass(frozen=True)
class Options:
    """Options in their clean form."""

    lower: str = "inductor"
    kernels: str = "auto"
    force: bool = False
    memory_budget: int | None = None
    target: str | None = None
    disable: frozenset[str] = frozenset()

"""What a call holds in memory, as plain data."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import TypeVar

from fxfuse.ir.findings import Rewrite

SAVED = "saved for the backward"


@dataclass(frozen=True)
class Held:
    """`count` tensors of `bytes` each. `module` has a `*` where they differ in the number of a layer."""

    module: str | None
    file: str | None
    line: int | None
    called_from: tuple[str, int] | None
    op: str
    shape: tuple[int | None, ...] | None
    dtype: str | None
    bytes: int
    why: str
    count: int = 1

    @property
    def total_bytes(self) -> int:
        return self.bytes * self.count


@dataclass(frozen=True)
class StepMemory:
    """Bytes beyond the weights and inputs. `live_bytes` follows the forward and then the backward."""

    peak_bytes: int
    saved_bytes: int
    live_bytes: tuple[int, ...]
    backward_starts: int | None  # a position in `live_bytes`
    at_peak: tuple[Held, ...]
    recomputed: tuple[Held, ...] = ()
    recomputing_share: float = 0.0  # its time, over that of the step without it


Item = TypeVar("Item", Held, Rewrite)


def gathered(rows: Iterable[Held]) -> tuple[Held, ...]:
    """Like tensors share a row. The row of most bytes comes first."""
    groups = in_like_layers(rows, lambda row: replace(row, module=None, count=1))
    merged = (replace(like[0], module=path, count=sum(x.count for x in like)) for path, like in groups)
    return tuple(sorted(merged, key=lambda row: -row.total_bytes))


def in_like_layers(
    items: Iterable[Item], key: Callable[[Item], Hashable]
) -> list[tuple[str | None, list[Item]]]:
    """Groups items of one key whose modules differ only in numbers. A group's path has a `*` for those."""
    groups: dict[Hashable, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item), re.sub(r"\b\d+\b", "*", item.module or "")].append(item)
    return [(_common_path({x.module or "" for x in group}), group) for group in groups.values()]


def _common_path(paths: set[str]) -> str | None:
    places = zip(*(path.split(".") for path in paths))
    return ".".join(names[0] if len(set(names)) == 1 else "*" for names in places) or None

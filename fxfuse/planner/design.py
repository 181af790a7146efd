"""What every op answers when asked how it would run at some sizes, and the choice among several ways."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from fxfuse.errors import MemoryBudgetError
from fxfuse.planner.cost import Cost

Option = TypeVar("Option")


@dataclass(frozen=True)
class Design:
    """The name is the one that the report gives. The cost includes the backward, if the op trains."""

    name: str
    cost: Cost


def fastest_within(
    options: Collection[Option], cost_of: Callable[[Option], Cost], budget: int | None, what: str
) -> Option:
    require_budget(budget, min(cost_of(option).scratch_bytes for option in options), what)
    fitting = (x for x in options if budget is None or cost_of(x).scratch_bytes <= budget)
    return min(fitting, key=lambda option: cost_of(option).seconds)


def require_budget(budget: int | None, least: int, what: str) -> None:
    if budget is not None and budget < least:
        raise MemoryBudgetError(
            f"memory_budget is {budget} bytes, but the least that {what} can meet is {least} bytes"
        )

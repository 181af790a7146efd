"""Errors that reach the user even though a failing pass is otherwise only a warning."""


class MemoryBudgetError(ValueError):
    """No slicing of a contraction fits `memory_budget`."""


class MemoryLimitError(MemoryBudgetError):
    """No plan for the whole call fits `memory_limit`."""


class ShapeError(RuntimeError):
    """A node of a graph fails on fake tensors."""

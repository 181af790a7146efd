"""Errors that reach the user even though a failing pass is otherwise only a warning."""


class MemoryBudgetError(ValueError):
    """No slicing of a contraction fits `memory_budget`."""


class MemoryLimitError(MemoryBudgetError):
    """No plan for the whole call fits `memory_limit`. `least_bytes` is the lowest limit that one would."""

    @property
    def least_bytes(self) -> int:
        return int(self.args[1])

    def __str__(self) -> str:
        return str(self.args[0])


class ShapeError(RuntimeError):
    """A node of a graph fails on fake tensors."""

"""How long a stream's blocks are at the sizes of one call."""

from __future__ import annotations

from collections.abc import Sequence

from fxfuse.ir.program import Schedule
from fxfuse.planner.blocks import aligned_step, even_step


def steps_for(schedule: Schedule, sizes: Sequence[int], on_gpu: bool = False) -> list[int]:
    """The first of `sizes` are the axes' lengths. A GPU keeps the planned steps, since those are aligned."""
    if schedule.has_turns:
        return list(schedule.steps)
    axes, least = range(len(schedule.steps)), schedule.least_steps
    fitted = (lambda size, step: min(size, step) or 1) if on_gpu else even_step
    steps = [max(fitted(sizes[axis], schedule.steps[axis]), least[axis]) for axis in axes]
    while sum(held.at([*steps, *sizes[len(steps) :]]) for held in schedule.held) > schedule.most_bytes:
        longest = max(axes, key=lambda axis: steps[axis] / least[axis], default=None)
        if longest is None or steps[longest] == least[longest]:
            break
        half = halved_step(sizes[longest], steps[longest], least[longest])
        steps[longest] = max(aligned_step(sizes[longest], half), least[longest]) if on_gpu else half
    if schedule.is_forced:
        steps = [max(_uneven_step(sizes[axis], steps[axis]), least[axis]) for axis in axes]
    return steps


def halved_step(size: int, step: int, least: int) -> int:
    return max(even_step(size, (step + 1) // 2), least)


def _uneven_step(size: int, most: int) -> int:
    """One that gives three blocks or more, and a shorter last one if any does."""
    steps = range(min(most, (size - 1) // 2), 1, -1)
    return next((step for step in steps if size % step), steps[0] if steps else 1)

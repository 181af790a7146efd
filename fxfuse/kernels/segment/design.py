"""How `segment_mul` runs and what it costs, from sizes alone."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxfuse.kernels.dispatch import plans_triton
from fxfuse.planner.cost import Cost, loop_cost, temporary_copy_cost
from fxfuse.planner.design import Design
from fxfuse.planner.machine import Machine

LONG_SEGMENT_WEIGHTS = 2**11  # gathering this many weights costs about as much as one more call
_CALL_LAUNCHES = 10  # the dispatcher, and checking the lengths


def design_for(
    elements: int,
    segments: int,
    weights: int,
    dtype: torch.dtype,
    machine: Machine,
    kernels: str,
    *,
    in_place: bool,
    trains: bool,
) -> Design:
    """`weights` counts them as if each were repeated for the rows of its segment."""
    cost = scaling_cost(machine.with_huge_pages(), elements, dtype, in_place and not trains)
    calls = 0 if machine.on_gpu else min(segments, weights / LONG_SEGMENT_WEIGHTS)
    cost += Cost((_CALL_LAUNCHES + calls) * machine.launch_seconds)
    if in_place and trains:
        cost += temporary_copy_cost(machine, elements * dtype.itemsize)
    triton = plans_triton(dtype, machine.runs_triton, kernels)
    return Design("Triton" if triton else "PyTorch, by segment", cost.with_gradients(trains))


def scaling_cost(machine: Machine, elements: int, dtype: torch.dtype, in_place: bool = False) -> Cost:
    size = elements * dtype.itemsize
    if in_place:
        return replace(loop_cost(machine, 2 * size, 0), flops=elements)
    return loop_cost(machine, size, size, elements)

"""The implementations of an attention op, what they cost, and where the Triton kernels can run."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fxfuse.planner.cost import Cost
from fxfuse.planner.machine import Machine

BLOCKED = "blocks of queries"
TRITON_FLASH = "flash kernel (Triton)"
TORCH_FLASH = "flash kernel (PyTorch)"
LARGEST_HEAD = 256
_SOFTMAX_FLOPS = 24  # a loop does as many in the time that a softmax takes for one score
_FLASH_RATE = 0.75  # of a large matmul's
_FLASH_GRADIENTS = 2.5  # the backward computes the scores again
_CALLS = {False: 70, True: 4}  # an op's overhead in launches, by whether it is on a GPU


class AttentionSizes(NamedTuple):
    heads: int  # of queries, in the whole batch
    queries: int
    keys: int
    depth: int
    value_depth: int
    dtype: torch.dtype
    trains: bool = False


def head_obstacle(depth: int, value_depth: int) -> str | None:
    if max(depth, value_depth) > LARGEST_HEAD:
        return f"a head of size {max(depth, value_depth)} is larger than {LARGEST_HEAD}"
    return None


def softmax_cost(machine: Machine, scores: int) -> Cost:
    return Cost(scores * _SOFTMAX_FLOPS / machine.loop_flops)


def flash_cost(machine: Machine, sizes: AttentionSizes) -> Cost:
    """Of a kernel that stores no scores, such as SDPA's."""
    rows, depth = sizes.heads * sizes.queries, sizes.depth + sizes.value_depth
    flops, softmax = 2 * rows * sizes.keys * depth, softmax_cost(machine, rows * sizes.keys).seconds
    seconds = flops / (_FLASH_RATE * machine.matmul_rate(sizes.dtype))
    seconds = max(seconds, softmax / 4) if machine.on_gpu else seconds + softmax / 2
    seconds += 2 * rows * depth * sizes.dtype.itemsize / machine.bandwidth
    return Cost(seconds * (1 + _FLASH_GRADIENTS * sizes.trains), flops)


def op_cost(machine: Machine, sizes: AttentionSizes) -> Cost:
    calls = Cost(_CALLS[machine.on_gpu] * machine.launch_seconds).with_gradients(sizes.trains)
    return flash_cost(machine, sizes) + calls

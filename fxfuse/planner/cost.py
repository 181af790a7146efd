"""What matmuls and loops over memory cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fxfuse.planner.machine import Machine
from fxfuse.units import in_bytes, in_flops, in_seconds

_REUSED_BYTES = 32 * 2**20  # glibc maps a larger block afresh each time
VECTOR_LENGTH, _NARROW_SLOWDOWN, _PACKING_SLOWDOWN = 16, 5, 1.5


@dataclass(frozen=True)
class Cost:
    """`flops` and `temporary_bytes` are the forward's; `seconds` and `scratch_bytes` include any backward."""

    seconds: float = 0.0
    flops: int = 0
    temporary_bytes: int = 0  # all that is stored besides the result
    scratch_bytes: int = 0  # the most of it at one time
    saved_bytes: int = 0  # the part that waits for the backward

    def __str__(self) -> str:
        saved = f", {in_bytes(self.saved_bytes)} saved" * bool(self.saved_bytes)
        return (
            f"{in_seconds(self.seconds)}, {in_flops(self.flops)}, {in_bytes(self.scratch_bytes)} held{saved}"
        )

    def __add__(self, other: Cost) -> Cost:
        """One after the other."""
        return Cost(
            self.seconds + other.seconds,
            self.flops + other.flops,
            self.temporary_bytes + other.temporary_bytes,
            max(self.scratch_bytes, other.scratch_bytes),
            self.saved_bytes + other.saved_bytes,
        )

    def with_gradients(self, count: int) -> Cost:
        """Each gradient of a product is a product of the same size."""
        return replace(self, seconds=self.seconds * (1 + count))

    def repeated(self, turns: int) -> Cost:
        """In a loop, each turn runs beside what the earlier ones saved."""
        scratch = self.scratch_bytes + (turns - 1) * self.saved_bytes
        return Cost(
            self.seconds * turns,
            self.flops * turns,
            self.temporary_bytes * turns,
            scratch,
            self.saved_bytes * turns,
        )


def holding(size_bytes: int) -> Cost:
    """A temporary, apart from the time that it takes."""
    return Cost(temporary_bytes=size_bytes, scratch_bytes=size_bytes)


def _allocation_seconds(machine: Machine, size_bytes: int) -> float:
    return size_bytes / machine.fault_bandwidth if size_bytes >= _REUSED_BYTES else 0.0


def loop_cost(machine: Machine, read_bytes: int, written_bytes: int, flops: int = 0) -> Cost:
    """One pointwise or reducing kernel that writes a new tensor."""
    busy = max((read_bytes + written_bytes) / machine.bandwidth, flops / machine.loop_flops)
    return Cost(machine.launch_seconds + busy + _allocation_seconds(machine, written_bytes), flops)


def temporary_copy_cost(machine: Machine, size_bytes: int) -> Cost:
    return loop_cost(machine, size_bytes, size_bytes) + holding(size_bytes)


def copy_cost(machine: Machine, read_bytes: int, written_bytes: int, transposes: bool) -> Cost:
    # Inductor transposes in tiles, and eager does not.
    slowdown = machine.transpose_slowdown ** (0.5 if machine.fuses else 1) if transposes else 1
    extra = (slowdown - 1) * (read_bytes + written_bytes) / machine.bandwidth
    return loop_cost(machine, read_bytes, written_bytes) + Cost(extra)


def matmul_cost(
    machine: Machine, dtype: torch.dtype, batch: int, rows: int, columns: int, depth: int
) -> Cost:
    """`[batch, rows, depth] @ [batch, depth, columns]` into a new tensor."""
    padded = 2 * batch * (rows + machine.tile) * (columns + machine.tile) * (depth + machine.tile)
    written = batch * rows * columns * dtype.itemsize
    moved = written + batch * depth * (rows + columns) * dtype.itemsize
    arithmetic, traffic = padded / machine.matmul_rate(dtype), moved / machine.bandwidth
    if machine.on_gpu:
        busy = max(arithmetic, traffic)
    elif batch == 1 and 1 in (rows, columns) and depth > 1:  # BLAS streams the matrix past a vector
        busy = traffic
    else:  # a CPU packs its operands first, and runs its vectors along the columns
        is_narrow = columns < min(rows, VECTOR_LENGTH) and batch * columns > 1
        busy = arithmetic + traffic * (_NARROW_SLOWDOWN if is_narrow else _PACKING_SLOWDOWN)
    seconds = machine.launch_seconds + busy + _allocation_seconds(machine, written)
    return Cost(seconds, 2 * batch * rows * columns * depth)

"""What matmuls and loops over memory cost."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fxfuse.planner.machine import Machine
from fxfuse.units import in_bytes, in_flops, in_seconds

_REUSED_BYTES = 32 * 2**20  # glibc maps a larger block afresh each time
VECTOR_LENGTH, _NARROW_SLOWDOWN, _PACKING_SLOWDOWN = 16, 5, 1.5
_FEW_ROWS, _FEW_ROWS_SLOWDOWN, _LONE_VECTOR_SLOWDOWN = 8, 4, 2  # BLAS shares such work badly among threads
_SHORTEST_RUN = 8  # elements that must stay together for a compiled copy to run at full speed
# Measured on eager's copies for a CPU. The shares are of the machine's `transpose_slowdown`.
_RUN_OVERHEAD, _SHORT_RUN_SHARE = 14, 0.65
_FAR, _NEAR_SHARE, _FAR_SHARE = 33, 0.55, 0.8
_ALIASING_STRIDE, _ALIASING_SHARE = 256, 1.8  # all its reads fall into a few sets of the cache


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


def copy_cost(machine: Machine, read_bytes: int, written_bytes: int, run: int, stride: int = _FAR) -> Cost:
    """`run` elements stay together. Where none do, those written side by side are read `stride` apart."""
    extra = (copy_slowdown(machine, run, stride) - 1) * (read_bytes + written_bytes) / machine.bandwidth
    return loop_cost(machine, read_bytes, written_bytes) + Cost(extra)


def copy_slowdown(machine: Machine, run: int, stride: int) -> float:
    slowdown = machine.transpose_slowdown
    if machine.fuses or machine.on_gpu:  # Inductor transposes in tiles, and eager does not
        return float(slowdown ** (0.5 if machine.fuses else 1)) if run < _SHORTEST_RUN else 1
    if run > 1:
        return min(1 + _RUN_OVERHEAD / run, slowdown * _SHORT_RUN_SHARE)
    if stride % _ALIASING_STRIDE == 0:
        return slowdown * _ALIASING_SHARE
    return slowdown * (_FAR_SHARE if stride >= _FAR else _NEAR_SHARE)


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
    elif 1 in (rows, columns) and depth > 1 and (batch == 1 or (rows == 1 and not machine.fuses)):
        # BLAS streams the matrix past a vector, as fast as one of Inductor's loops would.
        busy = traffic * (1 if machine.fuses else _LONE_VECTOR_SLOWDOWN if batch == 1 else _PACKING_SLOWDOWN)
    else:  # a CPU packs its operands first, and runs its vectors along the columns
        slowdown = _PACKING_SLOWDOWN
        if columns < min(rows, VECTOR_LENGTH) and batch * columns > 1:
            slowdown = _NARROW_SLOWDOWN
        elif batch == 1 and rows <= _FEW_ROWS < depth and not machine.fuses:
            slowdown = _FEW_ROWS_SLOWDOWN
        busy = arithmetic + traffic * slowdown
    seconds = machine.launch_seconds + busy + _allocation_seconds(machine, written)
    return Cost(seconds, 2 * batch * rows * columns * depth)

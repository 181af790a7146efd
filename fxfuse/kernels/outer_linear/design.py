"""Chooses, from sizes alone, the order of the two products and the size of a block."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import torch

from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.planner.blocks import block_bytes, count_of, longest_step, power_of_two
from fxfuse.planner.cost import Cost, loop_cost
from fxfuse.planner.design import Design, fastest_within, require_budget
from fxfuse.planner.machine import Machine, fixed_machine

CPU_PASSES = 4 / 3  # over memory, for a first product that is written and read again largely in cache
LAUNCHES_PER_BLOCK, LAUNCHES_PER_CALL = 6, 20
# Against a plain half-precision GEMM.
ONE_KERNEL_SLOWDOWN = 1.6
TF32_SLOWDOWN = 3

ALIGNMENT = 16  # Triton loads whole vectors only along sizes that this divides
PARTIAL_SUMS_SHARE = 8  # a split sum may hold this fraction of the bytes that it reads
_AT_THESE_SIZES = "outer_linear at these sizes"


class Order(Enum):
    WEIGHT_FIRST = "weight first"
    OUTER_FIRST = "GEMM, then project"
    ONE_KERNEL = "one kernel"


class Sizes(NamedTuple):
    """Of `a [batch, i, m, c]`, `b [batch, j, m, e]` and `weight [z, c * e]`, or of one block of them."""

    batch: int
    i: int
    j: int
    m: int
    c: int
    e: int
    z: int


class Tile(NamedTuple):
    """What one program of the one-kernel design holds."""

    i: int
    m: int
    e: int
    z: int


LARGEST_TILE = Tile(i=128, m=128, e=32, z=128)


def round_up(size: int, multiple: int) -> int:
    return count_of(size, multiple) * multiple


def tile_side(size: int) -> int:
    """The least side of a `tl.dot` that covers `size`."""
    return max(power_of_two(size), 16)


def one_kernel_tile(m: int, e: int, z: int) -> Tile:
    return Tile(LARGEST_TILE.i, tile_side(m), tile_side(e), min(tile_side(z), LARGEST_TILE.z))


@dataclass(frozen=True)
class Schedule:
    """How one pass runs."""

    order: Order
    sizes: Sizes
    block: Sizes
    dtype: torch.dtype
    triton: bool
    on_gpu: bool
    # Halves are multiplied as fp32.
    widened: bool
    backward: bool
    # `a` and `b` change places, here in `sizes` and `block` too.
    mirrored: bool = False
    # Of each block of the result's gradient: one to divide or pack it, another for the divisor's gradient.
    grad_copies: int = 2
    onednn: bool = False

    @property
    def name(self) -> str:
        return f"{self.order.value} ({'Triton' if self.triton else 'PyTorch'})"

    @property
    def weight_first(self) -> bool:
        return self.order is Order.WEIGHT_FIRST

    @property
    def flops(self) -> int:
        """Of the forward pass."""
        middle, before, after = self._products()
        return 2 * middle * (before + after)

    @property
    def share_recomputed(self) -> float:
        """The part of the forward pass that the backward repeats."""
        _, before, after = self._products()
        return before / (before + after)

    @property
    def work_dtype(self) -> torch.dtype:
        """The dtype of what passes between the two products."""
        may_overflow = self.weight_first and self.dtype == torch.float16
        return wide_dtype(self.dtype) if self.widened or may_overflow else self.dtype

    def padded(self, size: int) -> int:
        return round_up(size, ALIGNMENT) if self.triton else size

    @property
    def middle_elements(self) -> int:
        """Of one block's first product."""
        batch, i, j, m, c, e, z = self.block
        return batch * i * e * (m * self.padded(z) if self.weight_first else c * self.padded(j))

    @property
    def scratch_bytes(self) -> int:
        """The most that the pass holds beyond its operands and results, whatever their strides."""
        batch, i, j, m, c, e, z = self.block
        work, wide = self.work_dtype.itemsize, wide_dtype(self.dtype).itemsize
        if self.order is Order.ONE_KERNEL:
            return work * (batch * i * c * self.padded(m) + z * c * e)
        a, b, weight = batch * i * m * c, batch * self.padded(j) * m * e, self.padded(z) * c * e
        middle, result = self.middle_elements, batch * i * j * z
        held = work * (a + b + weight + middle) + wide * batch * i * j
        if not self.triton:  # torch.matmul copies what it cannot view, and in halves any broadcast matrix
            held += work * (middle + result)
            if work < wide or (self.weight_first and batch > 1):
                held += work * i * (b if self.weight_first else batch * weight)
        first, second = (weight, b) if self.weight_first else (b, weight)
        held += work * first * self.onednn  # packed
        if not self.backward:
            return held
        copies = max(self.grad_copies, self.work_dtype != self.dtype)
        held += (work + wide) * a + wide * first + (0, work, work + wide)[copies] * result
        if self.dtype.itemsize < wide:  # wide totals, and what is added to them
            held += (work + wide) * (a + second + weight + (0 if self.triton else first))
        return held + (2 * work * middle // PARTIAL_SUMS_SHARE if self.triton else 0)

    def _products(self) -> tuple[int, int, int]:
        """The elements between the two products, the terms of each, and the results that each feeds."""
        batch, i, j, m, c, e, z = self.sizes
        return (batch * i * m * e * z, c, j) if self.weight_first else (batch * i * j * c * e, m, z)

    def matmul_seconds(self, machine: Machine) -> float:
        """Of the forward's two products."""
        batch, i, j, m, c, e, z = self.sizes
        rate = machine.matmul_rate(self.work_dtype if self.widened else self.dtype)
        if self.order is Order.ONE_KERNEL:
            tile = one_kernel_tile(m, e, z)
            outer = batch * round_up(i, tile.i) * j * c * tile.e * round_up(z, tile.z) // tile.z
            return ONE_KERNEL_SLOWDOWN * 2 * outer * (tile.m + tile.z) / rate
        middle, before, after = self._products()
        p = z if self.weight_first else j
        middle = middle // max(p, 1) * self.padded(p)
        moving = middle * self.work_dtype.itemsize / machine.bandwidth
        if not machine.on_gpu:
            return self.flops / rate + CPU_PASSES * moving
        slowdown = 1 if self.work_dtype == self.dtype else TF32_SLOWDOWN
        return sum(max(slowdown * 2 * middle * terms / rate, moving) for terms in (before, after))

    def seconds(self, machine: Machine) -> float:
        batch, _, j, m, _, e, _ = self.sizes
        times_the_forward = 2 + self.share_recomputed if self.backward else 1
        packing = 2 * batch * j * m * e * self.work_dtype.itemsize / machine.bandwidth
        busy = times_the_forward * (self.matmul_seconds(machine) + packing)
        blocks = math.prod(map(count_of, self.sizes, self.block))
        launches = machine.launch_seconds * (
            LAUNCHES_PER_CALL + times_the_forward * LAUNCHES_PER_BLOCK * blocks
        )
        # A card works on one block while the host launches the next.
        return max(busy, launches) if machine.on_gpu else busy + launches


def design_for(
    sizes: Sizes, dtype: torch.dtype, machine: Machine, kernels: str, budget: int | None, *, trains: bool
) -> Design:
    """The op chooses its schedules at fixed rates, so this does too. They are costed at the machine's own."""
    fixed, onednn = fixed_machine(machine.family), bool(machine.onednn_flops)
    passes = [
        choose_schedule(sizes, dtype, fixed, kernels, budget, backward=backward, onednn=onednn)
        for backward in (False, True)[: 1 + trains]
    ]
    machine, forward = machine.with_huge_pages().with_faster_matmul(), passes[0]
    result = loop_cost(machine, 0, sizes.batch * sizes.i * sizes.j * sizes.z * dtype.itemsize)
    seconds = result.seconds + sum(each.seconds(machine) for each in passes)
    held = max(each.scratch_bytes for each in passes)
    return Design(forward.name, Cost(seconds, forward.flops, forward.scratch_bytes, held))


def _cpu_widens(dtype: torch.dtype, budget: int | None) -> bool:
    native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    # bf16 goes to oneDNN, whose workspace is not known beforehand, so it needs room to spare.
    return not (dtype == torch.bfloat16 and native and (budget is None or budget >= 2 * block_bytes(False)))


@functools.lru_cache(maxsize=1024)
def choose_schedule(
    sizes: Sizes,
    dtype: torch.dtype,
    machine: Machine,
    kernels: str,
    budget: int | None = None,
    *,
    backward: bool = False,
    grad_copies: int = 2,
    onednn: bool = False,
) -> Schedule:
    """Either pass refuses a budget that the other cannot meet, so that no backward pass fails late."""
    batch, i, j, m, c, e, z = sizes
    # In fp32 the products are bound by arithmetic, where cuBLAS is ahead.
    triton = kernels == "triton" or (kernels == "auto" and machine.on_gpu and dtype.itemsize == 2)
    if triton and not machine.on_gpu:  # the interpreter runs what a GPU would
        machine = fixed_machine("sm_90")
    widened = not machine.on_gpu and _cpu_widens(dtype, budget)
    plain = Schedule(Order.OUTER_FIRST, sizes, sizes, dtype, triton, machine.on_gpu, widened, backward=True)
    folded = replace(plain, order=Order.WEIGHT_FIRST)
    options = [plain, folded, replace(folded, sizes=Sizes(batch, j, i, m, e, c, z), mirrored=True)]
    require_budget(budget, min(_scratch(each, 1, 1, 1) for each in options), _AT_THESE_SIZES)
    fits_tile = m <= LARGEST_TILE.m and e <= LARGEST_TILE.e
    if triton and not backward and machine.family == "sm_90" and dtype.itemsize == 2 and fits_tile:
        options.append(replace(plain, order=Order.ONE_KERNEL))

    def at_its_least(option: Schedule) -> Cost:
        return Cost(option.matmul_seconds(machine), scratch_bytes=_scratch(option, 1, 1, 1))

    # oneDNN's workspace is not known beforehand, so it cannot keep to a budget.
    onednn = onednn and not machine.on_gpu and budget is None and dtype != torch.float64
    options = [replace(each, backward=backward, grad_copies=grad_copies, onednn=onednn) for each in options]
    best = fastest_within(options, at_its_least, budget, _AT_THESE_SIZES)
    # A weight that fills the usual scratch by itself must not leave blocks of a single pair.
    usual = max(block_bytes(machine.on_gpu), 2 * _scratch(best, 1, 1, 1))
    return _with_largest_block(best, min(usual, budget or usual))


def _with_block(schedule: Schedule, batch: int, i: int, j: int) -> Schedule:
    return replace(schedule, block=schedule.sizes._replace(batch=batch, i=i, j=j))


def _scratch(schedule: Schedule, batch: int, i: int, j: int) -> int:
    return _with_block(schedule, batch, i, j).scratch_bytes


def _with_largest_block(schedule: Schedule, budget: int) -> Schedule:
    whole = schedule.sizes
    # Columns come first, since they are packed once, but they leave room for rows enough to fill a GEMM.
    j = longest_step(whole.j, budget, lambda j: _scratch(schedule, 1, min(whole.i, j, max(j // 16, 8)), j))
    i = longest_step(whole.i, budget, lambda i: _scratch(schedule, 1, i, j))
    batch = (
        longest_step(whole.batch, budget, lambda n: _scratch(schedule, n, i, j))
        if (i, j) == (whole.i, whole.j)
        else 1
    )
    return _with_block(schedule, batch, i, j)

"""`fxfuse::contract`: a contraction in blocks, which its backward computes again instead of saving."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.kernels.contraction.steps import arranged, run_plan
from fxfuse.kernels.registry import custom_op
from fxfuse.planner.blocks import tiles
from fxfuse.planner.machine import Machine, family_of, fixed_machine
from fxfuse.planner.network import Labels, Network
from fxfuse.planner.plan import Plan
from fxfuse.planner.slicing import slicing_for


def sliced_contraction(
    network: Network, operands: Sequence[Tensor], dtype: torch.dtype, budget: int
) -> Tensor:
    """The result in `dtype`. Blocks are chosen at run time, so the network's sizes do not count."""
    labels = [label for own in (*network.operands, network.output) for label in own]
    return torch.ops.fxfuse.contract(list(operands), labels, network.dtype, dtype, budget)


def slicing_machine(device: torch.device, target: str | None = None) -> Machine:
    """At fixed rates, so that a budget which one machine can meet holds on the next."""
    return fixed_machine(target or family_of(device))


def accumulator_for(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.itemsize < 4 else dtype


def as_run(network: Network) -> Network:
    """The form in which the op plans it: if one operand needs converting, all are taken to."""
    converted = frozenset(range(len(network.operands)) if network.converted else ())
    return Network(network.operands, network.output, network.sizes, network.dtype, converted=converted)


def gradient_as_run(network: Network, place: int) -> Network:
    return as_run(replace(network.gradient(place), converted=network.converted))


def _network(operands: Sequence[Tensor], labels: list[int], work: torch.dtype) -> Network:
    remaining = iter(labels)
    own = tuple(tuple(itertools.islice(remaining, x.ndim)) for x in operands)
    sizes = dict(zip(labels, (size for x in operands for size in x.shape)))
    converted = frozenset(place for place, x in enumerate(operands) if x.ndim and x.dtype != work)
    every = tuple(sizes.get(label, 1) for label in range(max(labels, default=-1) + 1))
    return Network(own, tuple(remaining), every, work, converted=converted)


def _empty_result(
    operands: list[Tensor], labels: list[int], work: torch.dtype, dtype: torch.dtype, _: int
) -> Tensor:
    network = _network(operands, labels, work)
    like = max(operands, key=lambda x: x.ndim)  # a scalar may be on the host
    return like.new_empty([network.sizes[label] for label in network.output], dtype=dtype)


@custom_op("contract")
def _contract(
    operands: list[Tensor], labels: list[int], work: torch.dtype, dtype: torch.dtype, budget: int
) -> Tensor:
    """`labels` are those of every operand's dims in turn, and then the result's."""
    network, out = (
        as_run(_network(operands, labels, work)),
        _empty_result(operands, labels, work, dtype, budget),
    )
    if 0 in network.sizes:
        return out.zero_()
    plan = slicing_for(network, slicing_machine(out.device), budget).plan
    summed = tuple(label for label in range(len(network.sizes)) if label not in network.output)
    for place in _blocks(network, plan, network.output):
        target = out[tuple(place.values())]
        parts = (_run_block(plan, operands, place | part) for part in _blocks(network, plan, summed))
        if all(plan.network.sizes[label] == network.sizes[label] for label in summed):
            target.copy_(next(parts))
        elif dtype == accumulator_for(work) and target.is_contiguous():
            _sum(parts, target.zero_())
        else:
            target.copy_(_sum(parts, target.new_zeros(target.shape, dtype=accumulator_for(work))))
    return out


def _blocks(network: Network, plan: Plan, labels: Labels) -> Iterator[dict[int, slice]]:
    shape, block = ([each.sizes[label] for label in labels] for each in (network, plan.network))
    return (dict(zip(labels, tile)) for tile in tiles(shape, block))


def _run_block(plan: Plan, operands: list[Tensor], block: dict[int, slice]) -> Tensor:
    parts = [x[tuple(block[label] for label in own)] for x, own in zip(operands, plan.network.operands)]
    return run_plan(plan, parts)


def _sum(parts: Iterator[Tensor], total: Tensor) -> Tensor:
    for part in parts:
        total += part
        del part  # before the next is made
    return total


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operands, ctx.labels, ctx.work, _, ctx.budget = inputs
    ctx.save_for_backward(*operands)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    operands = list(ctx.saved_tensors)
    network = _network(operands, ctx.labels, ctx.work)

    def gradient(place: int) -> Tensor:
        operand, own = operands[place], network.gradient(place)
        others = [x.conj() for x in (*operands[:place], *operands[place + 1 :])]
        is_real_part = ctx.work.is_complex and not operand.is_complex()
        found = sliced_contraction(
            own, [*others, grad], ctx.work if is_real_part else operand.dtype, ctx.budget
        )
        found = (found.real if is_real_part else found).to(operand)
        return arranged(found, own.output, network.operands[place]).expand(operand.shape)

    needs = ctx.needs_input_grad[0]
    return [gradient(place) if needed else None for place, needed in enumerate(needs)], *[None] * 4


_contract.register_fake(_empty_result)
_contract.register_autograd(_gradients, setup_context=_save)

"""The code that runs on each block: traced once from a program, with its gradients, and then compiled."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxfuse.device.store import source_digest
from fxfuse.internals.bodies import Tracing, in_clean_thread, rounding_as_eager
from fxfuse.ir.program import Place, Program, axes_of, shape_of
from fxfuse.kernels.graph_matmul import introduce_to_inductor, use_faster_matmuls
from fxfuse.kernels.stream.addends import Addend, addends_of
from fxfuse.kernels.stream.invariants import hoist
from fxfuse.kernels.stream.products import pin_shared_operands
from fxfuse.kernels.stream.reference import Block
from fxfuse.kernels.stream.respellings import respellings


class Operand(NamedTuple):
    """A body takes it contiguous, with its dims in `order`."""

    place: Place
    order: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device


def passed_as(operand: Operand, program: Program) -> torch.dtype:
    """On a CPU, Inductor's code loads bytes many times faster than booleans."""
    is_mask = operand.dtype == torch.bool and operand.device.type == "cpu" and program.schedule.compiles
    return torch.uint8 if is_mask else operand.dtype


@dataclass(frozen=True)
class Task:
    """All that decides a body's code.

    The operands are the program's reads. In the backward, each seeded result's parts and gradient follow.
    The outputs are the results' parts in the forward, and then the gradients of the `trained` reads.
    """

    program: Program
    operands: tuple[Operand, ...]
    device: torch.device
    is_forward: bool
    seeded: tuple[int, ...]  # in the forward, a scalar whose gradient is taken to be 1
    trained: tuple[int, ...]
    summed: tuple[bool, ...]  # for each output, whether it is added to its total
    fixed_sizes: tuple[int | None, ...]  # None for one that stays symbolic
    compiles: bool
    may_leave_blas: bool
    settings: tuple[Any, ...]  # of torch's, which compiled code takes for granted


@dataclass(frozen=True)
class Body:
    """Both functions take the sizes and the operands. `run` then takes what `once` gives."""

    once: Callable[..., Sequence[Tensor]]
    run: Callable[..., Sequence[Tensor]]
    outputs: list[list[Addend]]
    suits: Callable[[Sequence[int]], bool]


_bodies: dict[Task, list[Body]] = {}


def body_for(task: Task, sizes: Sequence[int]) -> Body:
    def known() -> Body | None:
        return next((body for body in _bodies.get(task, ()) if body.suits(sizes)), None)

    def made() -> Body:
        if not (body := known()):  # another thread may have made it meanwhile
            with rounding_as_eager() if _adds_in_16_bits(task.program) else nullcontext():
                _bodies.setdefault(task, []).append(body := _made(task, sizes))
        return body

    return known() or in_clean_thread(made)


def _adds_in_16_bits(program: Program) -> bool:
    """Where an added fill hides a whole row of an attention, the rounding of that sum decides its weights."""
    sums = (x.args for x in program.steps if x.function == "pointwise" and x.args["name"] in ("add", "sub"))
    return program.attention is not None and any(x["dtype"].itemsize == 2 for x in sums)


def _made(task: Task, example: Sequence[int]) -> Body:
    tracing, axes = Tracing(example, task.fixed_sizes), task.program.axes
    fakes = []
    for operand in task.operands:
        shape, dtype = shape_of(operand.place, tracing.sizes, of_block=True), passed_as(operand, task.program)
        fakes.append(tracing.tensor([shape[dim] for dim in operand.order], dtype, operand.device))
    graph = tracing.traced(
        lambda sizes, operands: list(_outputs(task, sizes, operands)), fakes, respellings(task.compiles)
    )
    outputs = _handing_over(graph, task.summed)
    varies = [*(n < axes and size is None for n, size in enumerate(task.fixed_sizes))]
    varies += [bool(axes_of(operand.place)) for operand in task.operands]
    placeholders = graph.graph.find_nodes(op="placeholder")
    once = hoist(graph, [node for node, skip in zip(placeholders, varies, strict=True) if not skip])
    if task.compiles:
        pin_shared_operands(graph)
    if task.compiles and task.may_leave_blas:
        introduce_to_inductor()
        use_faster_matmuls(graph)
    run = tracing.compiled(graph, source_digest()) if task.compiles else graph.forward
    return Body(once.forward if once else lambda *_: (), run, outputs, tracing.guard())


def _outputs(task: Task, sizes: Sequence[Any], operands: Sequence[Tensor]) -> Iterator[Tensor | None]:
    program = task.program
    given = [x.permute([*map(own.order.index, range(x.ndim))]) for x, own in zip(operands, task.operands)]
    given = [x if x.dtype == own.dtype else x.float() > 0 for x, own in zip(given, task.operands)]
    reads, rest = given[: len(program.reads)], iter(given[len(program.reads) :])
    for number in task.trained:
        reads[number] = reads[number].detach().requires_grad_()
    block, values, seeds = Block(program, sizes, reads, task.device), [], []
    for result in program.results if task.is_forward else ():
        yield from (part.detach() for part in block.parts(result))
    for result in (program.results[number] for number in task.seeded):
        if task.is_forward:
            seed = torch.ones_like(block[result.value])
        else:
            parts = [next(rest) for _ in range(result.saved_parts)]
            seed = block.gradient(result, parts, next(rest))
        if block[result.value].requires_grad:
            values.append(block[result.value])
            seeds.append(seed)
    leaves = [reads[number] for number in task.trained]
    if values:
        yield from torch.autograd.grad(values, leaves, seeds, allow_unused=True)
    else:
        yield from (None for _ in leaves)


def _handing_over(graph: GraphModule, summed: Sequence[bool]) -> list[list[Addend]]:
    """Makes the graph give the operands of each output's addends."""
    end = graph.graph.output_node()
    outputs = [
        [] if node is None else addends_of(node) if is_summed else [(Addend(), [node])]
        for node, is_summed in zip(list[Any](end.args)[0], summed, strict=True)
    ]
    end.args = ([node for output in outputs for _, operands in output for node in operands],)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    return [[addend for addend, _ in output] for output in outputs]

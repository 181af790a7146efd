"""`fxfuse::stream`, whose backward saves its inputs and makes each block again."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from fxfuse.internals.autograd import is_batched_gradient, without_autocast
from fxfuse.ir.program import Program
from fxfuse.kernels.registry import custom_op
from fxfuse.kernels.stream import loop
from fxfuse.kernels.stream.places import Placed, length_of
from fxfuse.kernels.stream.reference import Block
from fxfuse.planner.blocks import tiles


@custom_op("stream")
def stream(inputs: list[Tensor], sizes: list[int], program: str, trained: list[int]) -> list[Tensor]:
    """The parts of each result. Then, if one scalar alone is differentiable, its gradients for `trained`."""
    parsed = Program.from_text(program)
    loss = parsed.scalar_loss() if trained else None
    if trained and loss is None:
        raise ValueError("a stream makes gradients in the forward only for one scalar")
    return loop.forward(parsed, inputs, sizes, () if loss is None else (loss,), trained)


@stream.register_fake
def _(inputs: list[Tensor], sizes: list[int], program: str, trained: list[int]) -> list[Tensor]:
    parsed, device = Program.from_text(program), loop.device_of(inputs)
    parts = [x for result in parsed.results for x in loop.empty_parts(result, sizes, device)]
    return parts + [
        torch.empty_like(inputs[n], dtype=loop.gradient_dtype(parsed, n, inputs[n])) for n in trained
    ]


@custom_op("stream_backward")
def stream_backward(
    inputs: list[Tensor],
    seeds: list[Tensor],
    sizes: list[int],
    program: str,
    seeded: list[int],
    trained: list[int],
) -> list[Tensor]:
    return loop.backward(Program.from_text(program), inputs, sizes, seeds, seeded, trained)


@stream_backward.register_fake
def _(
    inputs: list[Tensor],
    seeds: list[Tensor],
    sizes: list[int],
    program: str,
    seeded: list[int],
    trained: list[int],
) -> list[Tensor]:
    return [torch.empty_like(inputs[number]) for number in trained]


def _by_result(program: Program, outputs: Sequence[Any]) -> list[list[Any]]:
    remaining = iter(outputs)
    return [list(itertools.islice(remaining, len(result.dtypes))) for result in program.results]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.sizes, ctx.program, ctx.trained = inputs
    program = Program.from_text(ctx.program)
    pairs = list(zip(program.results, _by_result(program, output)))
    with_gradient = {id(parts[0]) for result, parts in pairs if result.is_differentiable}
    ctx.mark_non_differentiable(*(x for x in output if id(x) not in with_gradient))
    ctx.set_materialize_grads(False)
    needed = [x for result, parts in pairs if result.is_differentiable for x in parts[: result.saved_parts]]
    ctx.count = len(tensors)
    ctx.save_for_backward(*tensors, *needed, *output[len(output) - len(ctx.trained) :])


def _gradients(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    program, saved = Program.from_text(ctx.program), iter(ctx.saved_tensors)
    inputs, seeds = list(itertools.islice(saved, ctx.count)), dict[int, list[Tensor]]()
    for number, (grad, *_) in enumerate(_by_result(program, grads)):
        result = program.results[number]
        if result.is_differentiable:
            parts = [next(saved) for _ in range(result.saved_parts)]
            seeds |= {} if grad is None else {number: [*parts, grad]}
    reached = set().union(*map(program.inputs_behind, seeds))
    wanted = [number for number, needs in enumerate(ctx.needs_input_grad[0]) if needs and number in reached]
    made = dict(zip(ctx.trained, saved, strict=True))
    if wanted and made.keys() >= set(wanted) and not torch.is_grad_enabled():
        ((scale,),) = seeds.values()
        found = {n: (made[n] * scale.view(()).to(made[n].device)).to(inputs[n].dtype) for n in wanted}
    else:
        found = gradients_of(ctx.program, inputs, ctx.sizes, seeds, wanted)
    unused = [[None] * len(x) if not x else None for x in (ctx.sizes, ctx.trained)]
    return [found.get(number) for number in range(ctx.count)], unused[0], None, unused[1]


def gradients_of(
    text: str, inputs: list[Tensor], sizes: list[int], seeds: dict[int, list[Tensor]], wanted: list[int]
) -> dict[int, Tensor | None]:
    """`seeds` has, for some results, the parts that the backward needs and then the gradient."""
    if not wanted:
        return {}
    flat, create_graph = [x for given in seeds.values() for x in given], torch.is_grad_enabled()
    if not (create_graph or any(map(is_batched_gradient, flat))):
        return dict(zip(wanted, stream_backward(inputs, flat, sizes, text, list(seeds), wanted)))
    # For higher derivatives: the definition's own gradients, which do hold its large temporary.
    program = Program.from_text(text)
    axes = sizes[: program.axes]
    boxes = (
        tiles(axes, program.schedule.steps)
        if program.schedule.has_turns
        else [tuple(slice(0, x) for x in axes)]
    )
    with without_autocast(), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        views, pairs = [x.view_as(x) for x in inputs], []
        for box in boxes:
            own = [*map(length_of, box), *sizes[program.axes :]]
            reads = [Placed(views[read.input], read.place, sizes).block(box, own) for read in program.reads]
            block = Block(program, own, reads, loop.device_of(inputs))
            for result, grad in ((program.results[number], given[-1]) for number, given in seeds.items()):
                pairs.append((next(block.parts(result)), Placed(grad, result.place, sizes).view(box)))
        pairs = [(value, grad.reshape(value.shape)) for value, grad in pairs if value.requires_grad]
        values, grads = [value for value, _ in pairs], [grad for _, grad in pairs]
        leaves = [views[number] for number in wanted]
        found = (
            torch.autograd.grad(values, leaves, grads, create_graph=create_graph, allow_unused=True)
            if pairs
            else ()
        )
    return dict(zip(wanted, found))


stream.register_autograd(_gradients, setup_context=_save)


@stream.register_vmap
def _(info: Any, dims: tuple[Any, ...], inputs: list[Tensor], *rest: Any) -> tuple[list[Tensor], list[int]]:
    entries = (
        [x if dim is None else x.select(dim, n) for x, dim in zip(inputs, dims[0])]
        for n in range(info.batch_size)
    )
    results = [torch.stack(parts) for parts in zip(*(stream(entry, *rest) for entry in entries))]
    return results, [0] * len(results)

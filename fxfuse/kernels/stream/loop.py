"""The loop over the blocks, and the tensors that it fills."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from fxfuse.internals.bodies import is_within_a_compile
from fxfuse.ir.program import Place, Program, Result, axes_of, shape_of
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.graph_matmul import may_leave_blas
from fxfuse.kernels.memory import keep_freed_blocks, with_huge_pages
from fxfuse.kernels.stream.addends import Addend
from fxfuse.kernels.stream.attention.reach import blocks_in_reach
from fxfuse.kernels.stream.body import Body, Operand, Task, body_for, passed_as
from fxfuse.kernels.stream.combiners import COMBINERS
from fxfuse.kernels.stream.design import steps_for
from fxfuse.kernels.stream.places import Box, Placed, length_of
from fxfuse.kernels.stream.respellings import is_narrow
from fxfuse.planner.blocks import spans

_ROWS_PER_THREAD, _MANY_ROWS = 4, 128


def device_of(inputs: Sequence[Tensor]) -> torch.device:
    """A scalar may be on the host."""
    return max(inputs, key=lambda x: not x.is_cpu).device


def empty_parts(result: Result, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    shape = shape_of(result.place, sizes)
    return [torch.empty_permuted(shape, result.order, dtype=dtype, device=device) for dtype in result.dtypes]


def gradient_dtype(program: Program, number: int, given: Tensor) -> torch.dtype:
    """That of the sum which the loop makes for an input."""
    return wide_dtype(given.dtype) if _is_shared(program, number) else given.dtype


def _is_shared(program: Program, number: int) -> bool:
    """Whether several blocks, or several reads, reach one element of the input."""
    places = [read.place for read in program.reads if read.input == number]
    return len(places) != 1 or len(axes_of(places[0])) < program.axes or bool(program.attention)


def forward(
    program: Program,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    seeded: Sequence[int],
    trained: Sequence[int],
) -> list[Tensor]:
    """The parts of every result, and then the `trained` inputs' gradients of the seeded one."""
    loop, outputs = _Loop(program, inputs, sizes), []
    for result in program.results:
        parts = [with_huge_pages(x) for x in empty_parts(result, sizes, loop.device)]
        if COMBINERS[result.combiner].merged:
            loop.targets.append(_Merged(result, parts, sizes))
        else:
            is_summed = len(axes_of(result.place)) < program.axes
            loop.targets.append(
                _Total(parts[0].zero_() if is_summed else parts[0], result.place, sizes, is_summed)
            )
        outputs += parts
    return [*outputs, *loop.run(True, seeded, trained)]


def backward(
    program: Program,
    inputs: Sequence[Tensor],
    sizes: Sequence[int],
    seeds: Sequence[Tensor],
    seeded: Sequence[int],
    trained: Sequence[int],
) -> list[Tensor]:
    """`seeds` has the gradient of each seeded result, after its parts unless it is a sum."""
    loop, remaining = _Loop(program, inputs, sizes), iter(seeds)
    for result in (program.results[number] for number in seeded):
        for seed in itertools.islice(remaining, result.saved_parts + 1):
            loop.sources.append(_Source(seed, result.place, sizes, program))
    gradients = loop.run(False, seeded, trained)
    return [x.to(inputs[number].dtype) for x, number in zip(gradients, trained)]


class _Source:
    """Hands a body the blocks of one tensor, in the order in which they lie in memory."""

    def __init__(self, tensor: Tensor, place: Place, sizes: Sequence[int], program: Program) -> None:
        order = tuple(sorted(range(tensor.ndim), key=lambda dim: -(tensor.stride()[dim] or 2**62)))
        if program.attention:  # its matmuls would copy any other order again
            order = tuple(range(tensor.ndim))
        elif program.schedule.compiles and order and is_narrow(tensor, order[-1]):
            order = order[-1], *order[:-1]
        tensor = tensor.detach().resolve_conj().resolve_neg()
        self.operand = Operand(place, order, tensor.dtype, tensor.device)
        tensor = tensor.view(passed_as(self.operand, program)) if tensor.dtype == torch.bool else tensor
        self._placed = Placed(tensor.permute(order), tuple(place[dim] for dim in order), sizes)
        self._spans: list[slice | Tensor] | None = None

    def block(self, box: Box, sizes: Sequence[int]) -> Tensor:
        own = None if self._placed.listed(box) else [box[axis] for axis in self._placed.axes]
        if own is None or own != self._spans:
            self._spans, self._block = own, self._placed.block(box, sizes).contiguous()
        return self._block


class _Total:
    """A tensor to which each block writes or adds."""

    def __init__(self, tensor: Tensor, place: Place, sizes: Sequence[int], is_summed: bool) -> None:
        self._placed, self.summed = Placed(tensor, place, sizes), [is_summed]

    def take(
        self, box: Box, sizes: Sequence[int], outputs: Iterator[list[Addend]], made: Iterator[Tensor]
    ) -> None:
        view, shape = self._placed.view(box), shape_of(self._placed.place, sizes, of_block=True)
        listed = self._placed.listed(box)
        for addend in next(outputs):
            if not self.summed[0]:
                view.copy_(next(made).reshape(view.shape))
            elif view.ndim == len(shape) and not listed:
                addend.add_to(view, made)
            else:  # its parts lie apart
                share = view.new_zeros(shape)
                addend.add_to(share, made)
                if listed:
                    view.index_add_(*listed, share)
                else:
                    view.add_(share.view(view.shape))


class _Merged:
    """The parts of a result that is no sum."""

    def __init__(self, result: Result, parts: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self._result, self._parts = result, [Placed(x, result.place, sizes) for x in parts]
        self.summed = [False] * len(parts)

    def take(
        self, box: Box, sizes: Sequence[int], outputs: Iterator[list[Addend]], made: Iterator[Tensor]
    ) -> None:
        parts, merged = (
            [next(made) for _ in zip(self._parts, outputs)],
            COMBINERS[self._result.combiner].merged,
        )
        if merged and not self._parts[0].is_first_visit(box):
            parts = list(merged([x.block(box, sizes) for x in self._parts], parts, **self._result.args))
        for placed, part in zip(self._parts, parts):
            view = placed.view(box)
            view.copy_(part.reshape(view.shape))


class _Loop:
    def __init__(self, program: Program, inputs: Sequence[Tensor], sizes: Sequence[int]) -> None:
        self._program, self._inputs, self._sizes, self.device = program, inputs, sizes, device_of(inputs)
        self.sources = [_Source(inputs[read.input], read.place, sizes, program) for read in program.reads]
        self.targets: list[_Total | _Merged] = []

    def run(self, is_forward: bool, seeded: Sequence[int], trained: Sequence[int]) -> list[Tensor]:
        """Gives the gradients of the trained inputs."""
        program, sizes = self._program, self._sizes
        gradients = {number: self._zeros_for(number) for number in trained}
        reads = {n: read for n, read in enumerate(program.reads) if read.input in gradients}
        for read in reads.values():
            self.targets.append(
                _Total(gradients[read.input], read.place, sizes, _is_shared(program, read.input))
            )
        boxes, worth_fixing = self._boxes()
        if self.device.type == "cpu":
            keep_freed_blocks()
        task = Task(
            program,
            tuple(source.operand for source in self.sources),
            self.device,
            is_forward,
            tuple(seeded),
            tuple(reads),
            summed=tuple(flag for target in self.targets for flag in target.summed),
            fixed_sizes=(),
            compiles=program.schedule.compiles and not is_within_a_compile(),
            may_leave_blas=may_leave_blas(self.device),
            settings=(
                torch.get_num_threads(),
                torch.are_deterministic_algorithms_enabled(),
                torch.get_default_dtype(),
            ),
        )
        bodies: dict[tuple[int, ...], Body] = {}
        invariants: dict[int, Sequence[Tensor]] = {}
        for box in boxes:
            own = (*map(length_of, box), *sizes[len(box) :])
            if own not in bodies:
                lengths = zip(own, itertools.chain(worth_fixing, itertools.repeat(())))
                fixed = tuple(size if size in usual or size < 2 else None for size, usual in lengths)
                bodies[own] = body_for(dataclasses.replace(task, fixed_sizes=fixed), own)
            self._run_block(bodies[own], box, own, invariants)
        return list(gradients.values())

    def _boxes(self) -> tuple[Iterable[Box], list[Sequence[int]]]:
        """Also, for the first axes, the lengths that get a body of their own."""
        program, sizes = self._program, self._sizes
        if program.attention:
            return blocks_in_reach(program, self._inputs, sizes), []
        steps = steps_for(program.schedule, sizes, self.device.type != "cpu")
        cuts = [spans(size, step) or [slice(0, 0)] for size, step in zip(sizes, steps)]
        planned = zip(sizes, program.schedule.steps) if len(sizes) == len(steps) else ()
        return itertools.product(*cuts), [self._worth_fixing(size, step) for size, step in planned]

    def _worth_fixing(self, size: int, step: int) -> Sequence[int]:
        """A GPU loads whole vectors only along a fixed length. A CPU gains too little for a second body.

        Where Inductor sees that rows are few and long, it does not keep a row in cache between its loops.
        """
        if self._program.schedule.has_turns:
            return step, size % step
        is_few = _ROWS_PER_THREAD * torch.get_num_threads() <= step < _MANY_ROWS
        return (step,) if self.device.type != "cpu" or (size % step == 0 and not is_few) else ()

    def _run_block(
        self, body: Body, box: Box, sizes: Sequence[int], invariants: dict[int, Sequence[Tensor]]
    ) -> None:
        """All that a block makes is freed on return, before the next is made."""
        operands = [source.block(box, sizes) for source in self.sources]
        if id(body) not in invariants:
            invariants.clear()
            invariants[id(body)] = body.once(*sizes, *operands)
        outputs, made = iter(body.outputs), iter(body.run(*sizes, *operands, *invariants[id(body)]))
        for target in self.targets:
            target.take(box, sizes, outputs, made)

    def _zeros_for(self, number: int) -> Tensor:
        given = self._inputs[number]
        dtype = gradient_dtype(self._program, number, given)
        return with_huge_pages(torch.empty_like(given, dtype=dtype)).zero_()

"""A band product that has been proved, and the code that computes it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from fxfuse.ir.index import Axis, axes_in
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.band.design import BandDesign, design_for
from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.passes.algebra.steps import after_steps, folded
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.tables import Tables
from fxfuse.passes.rules.band.keys import KeyFinder, Keys
from fxfuse.passes.rules.band.operands import Operand, row_operand
from fxfuse.passes.rules.band.reading import Reading
from fxfuse.passes.site import Site


@dataclass(frozen=True)
class Code:
    """New code for an element."""

    element: Element
    build: Callable[[Emitter], Labeled]
    values: tuple[Value, ...]  # those that `build` reads
    matches: tuple[BandProduct, ...] = ()  # the products that it computes
    sharers: tuple[Op, ...] = ()  # readers of the product's other diagonals, which are rewritten in turn
    share: float = 1  # this diagonal's part of the old code's cost
    is_curved: bool = False  # it applies a step such as `sqrt`, whose gradient may be infinite


@dataclass(frozen=True)
class BandProduct:
    """`rows` is the operand that is not shifted: `x`, or the weights. `axes` are those of the result."""

    site: Site
    reading: Reading
    rows: Code
    keys: Keys
    axes: tuple[Axis, ...]
    is_apply: bool

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.rows.values, self.keys.operand.element.value

    def code(self, result: Element) -> Code:
        return Code(result, self.build, self.values, (*self.rows.matches, self))

    @property
    def band_bytes(self) -> int:
        batch, rows, columns, _ = self._groups()
        return self.site.count([*(axis for (axis,) in batch), *rows, *columns]) * self.reading.dtype.itemsize

    @property
    def gradients(self) -> int:
        return min(2, sum(map(self.site.needs_grad, self.values)))

    @property
    def depth(self) -> int:
        return self.site.count(self._groups()[3])

    @property
    def is_lookup(self) -> bool:
        """Whether the keys are a small table of relative positions, on which the planner does better."""
        rows, keys = self.site.count(self._groups()[1]), self.site.count(self.keys.key.axes)
        return not self.is_apply and self.keys.edge == "clamp" and keys < min(rows, len(self.keys.offsets))

    @property
    def window_bytes(self) -> int:
        """The size of the unfolded keys, `[rows, columns, depth]`, if the code as written has them."""
        _, rows, columns, depth = self._groups()
        factors = [paths[0].trail[0].element for paths in self.reading.products[0].factors if paths]
        is_one = len(set(self.reading.totals)) == 1 and len(factors) == 2
        windows = (x for x in factors if is_one and x.is_plain and {*rows, *columns, *depth} <= set(x.axes))
        return max((self.site.count(x.axes) for x in windows), default=0) * self.reading.dtype.itemsize

    def _groups(self) -> tuple[list[tuple[Axis, ...]], tuple[Axis, ...], tuple[Axis, ...], tuple[Axis, ...]]:
        """The batch, the rows, the columns and the depth. Later lifting may have split any of their axes."""
        axes, rows, columns = map(leaves, (self.axes, self.keys.rows, self.keys.columns))
        depth = axes_in(self.reading.loops)
        if self.is_apply:
            depth = tuple(axis for axis in axes if axis not in self.rows.element.axes)
        return [(axis,) for axis in axes if axis not in (*rows, *columns, *depth)], rows, columns, depth

    def design(self) -> BandDesign:
        site, (batch, rows, _, depth) = self.site, self._groups()
        sizes = [axis for (axis,) in batch], rows, self.keys.key.axes, depth
        count, queries, keys, length = map(site.count, sizes)
        arguments = self.keys.offsets, self.reading.dtype, site.machine, site.planned_kernels
        return design_for(
            count, queries, keys, length, *arguments, apply=self.is_apply, gradients=self.gradients
        )

    def build(self, emit: Emitter) -> Labeled:
        (batch, rows, columns, depth), keys, steps = self._groups(), self.keys, self.reading.steps
        first = self.rows.build(emit).to(self.reading.dtype)
        second = operand_tensor(keys.operand, emit).to(self.reading.dtype)
        x = emit.grouped(first, [*batch, rows, columns if self.is_apply else depth])
        y = emit.grouped(second, [*batch, axes_in([keys.key]), depth])
        fill = 0 if keys.fill is None or (steps and not self.is_apply) else keys.fill
        op = band_apply if self.is_apply else band_scores
        out = op(x, y, offsets=keys.offsets, edge=keys.edge, fill=fill, kernels=self.site.options.kernels)
        if keys.fill not in (None, folded(0, steps)) and steps and not self.is_apply:
            off_ends = self._off_ends(out, y)
            for step in steps:
                # An infinite stand-in, such as log(0), would give the step's tensor a NaN gradient.
                if self.site.mode.grad and step.reads_a_tensor:
                    out = out.masked_fill(off_ends, 1)
                out = after_steps(emit, out, (step,))
            out = out.masked_fill(off_ends, keys.fill)
        else:
            out = after_steps(emit, out, steps)
        return emit.ungrouped(out, [*batch, rows, depth if self.is_apply else columns])

    def _off_ends(self, scores: torch.Tensor, keyed: torch.Tensor) -> torch.Tensor:
        offsets, device = list(self.keys.offsets), scores.device
        run = range(offsets[0], offsets[-1] + offsets[1] - offsets[0], offsets[1] - offsets[0] or 1)
        if list(run) == offsets:
            shifts = torch.arange(run.start, run.stop, run.step, device=device)
        else:
            shifts = torch.tensor(offsets, device=device)
        key = torch.arange(scores.shape[-2], device=device)[:, None] + shifts
        return (key < 0) | (key >= keyed.shape[-2])


def leaves(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(leaf for axis in axes for leaf in axis.leaves())


def operand_tensor(operand: Operand, emit: Emitter) -> Labeled:
    tensor, axes = Tables(emit, operand.element.value.fake.device).element(operand.element)
    return Labeled(after_steps(emit, tensor, operand.steps), axes)


def code_of(operand: Operand) -> Code:
    is_curved = not all(step.is_linear for step in operand.steps)
    return Code(
        operand.element, partial(operand_tensor, operand), (operand.element.value,), is_curved=is_curved
    )


class Matcher:
    """`came_close` says that some reading had the form of a band, but could not be proved to be one."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.came_close = self.reads_data = False

    def match(
        self, reading: Reading, result: Element, is_apply: bool, rows: Code | None = None
    ) -> Code | None:
        """`rows` is the first factor, if that is known already."""
        if not reading.products or (is_apply and not reading.loops):
            return None
        axes, loops = result.axes, axes_in(reading.loops)
        for side in (0,) if rows else (0, 1):
            found = rows or self._rows(reading, side, (*axes, *loops), is_apply)
            if found is None:
                continue
            finder = KeyFinder(self.site, reading, axes, found.element, is_apply)
            keys = finder.find(1 - side)
            if keys and not (found.is_curved and self._has_idle_rows(found, keys)):
                return BandProduct(self.site, reading, found, keys, axes, is_apply).code(result)
            self.came_close |= finder.came_close
        return None

    def _has_idle_rows(self, rows: Code, keys: Keys) -> bool:
        """Whether a row that may train has no key, so that eager never applies its steps to it."""
        if keys.edge != "fill" or not any(map(self.site.may_train, rows.values)):
            return False
        count, length = (product(axis.size for axis in axes) for axes in (leaves(keys.rows), keys.key.axes))
        margins = max(keys.offsets), length - count - min(keys.offsets)
        return not all(map(self.site.facts.not_negative, margins))

    def _rows(self, reading: Reading, side: int, axes: Sequence[Axis], is_apply: bool) -> Code | None:
        operand = row_operand(self.site, reading, side, axes, any_order=is_apply)
        return operand and code_of(operand)

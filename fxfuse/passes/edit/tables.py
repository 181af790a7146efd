"""Computes indices, conditions and elements as tensors over the axes that they depend on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fxfuse.ir.conditions import AllOf, Condition, Flag, NotNegative
from fxfuse.ir.index import Atom, Axis, Extreme, Index, Remainder, axes_in, radix_axes
from fxfuse.ir.terms import Element
from fxfuse.passes.edit.emitter import Emitter, Labeled


def combined(function: Callable[..., torch.Tensor], operands: Sequence[Any]) -> Labeled:
    """A pointwise function of labeled tensors and numbers."""
    axes = tuple(dict.fromkeys(axis for x in operands if isinstance(x, Labeled) for axis in x.axes))
    aligned = [x.aligned(axes) if isinstance(x, Labeled) and x.axes else x for x in operands]
    return Labeled(function(*(x.tensor if isinstance(x, Labeled) else x for x in aligned)), axes)


class Tables:
    def __init__(self, emit: Emitter, device: torch.device) -> None:
        self.emit, self.device = emit, device

    def number(self, number: Any, dtype: torch.dtype) -> Labeled:
        return Labeled(torch.full([], number, dtype=dtype, device=self.device), ())

    def index(self, index: Index) -> Labeled:
        total = self.number(self.emit.size(index.constant), torch.int64)
        for atom, times in index.terms.items():
            total = combined(lambda a, b, n: a + b * n, [total, self._atom(atom), self.emit.size(times)])
        return total

    def _atom(self, atom: Atom) -> Labeled:
        if isinstance(atom, Axis):
            return Labeled(torch.arange(self.emit.size(atom.size), device=self.device), (atom,))
        if isinstance(atom, Extreme):
            sides = [self.index(atom.first), self.index(atom.second)]
            return combined(torch.maximum if atom.largest else torch.minimum, sides)
        function = torch.remainder if isinstance(atom, Remainder) else torch.floor_divide
        return combined(function, [self.index(atom.inner), self.emit.size(atom.divisor)])

    def condition(self, condition: Condition) -> Labeled:
        if isinstance(condition, NotNegative):
            return combined(torch.ge, [self.index(condition.index), 0])
        if isinstance(condition, Flag):
            tensor, axes = self.emit.view(condition.element)
            tensor = tensor.to(self.device, torch.bool)
            return Labeled(tensor if condition.wanted else ~tensor, axes)
        every = isinstance(condition, AllOf)
        parts = [*map(self.condition, condition.parts)] or [self.number(every, torch.bool)]
        return combined(lambda *xs: functools.reduce(operator.and_ if every else operator.or_, xs), parts)

    def element(self, element: Element, unsure: Sequence[int] = ()) -> Labeled:
        """A view where there is one. Otherwise a gather, which clamps the `unsure` dims into range."""
        return self.elements([element], unsure)[0]

    def elements(self, elements: Sequence[Element], unsure: Collection[int] = ()) -> list[Labeled]:
        """Several of one tensor share a gather, since the gradient of each is as large as the tensor."""
        first, shape = elements[0], elements[0].value.shape
        entries = [[x.index[dim] for x in elements] for dim in range(len(shape))]
        picked = [
            dim
            for dim, (entry, *others) in enumerate(entries)
            if radix_axes(entry) is None or dim in unsure or any(other != entry for other in others)
        ]
        while more := [
            dim
            for dim, entry in enumerate(first.index)
            if dim not in picked and set(entry.axes) & set(axes_in(x for d in picked for x in entries[d]))
        ]:
            picked += more
        if not picked:
            return [self.emit.view(first)] * len(elements)
        whole = [Index.of(Axis(shape[dim])) if dim in picked else x for dim, x in enumerate(first.index)]
        view = self.emit.view(Element(first.value, tuple(whole), first.time))
        front = axes_in(whole[dim] for dim in picked)
        rest = tuple(axis for axis in view.axes if axis not in front)
        axes = axes_in(x for dim in picked for x in entries[dim])
        indices = [
            _stacked([self.index(x).aligned(axes) for x in entries[dim]]).clamp(
                0, self.emit.size(shape[dim] - 1)
            )
            for dim in picked
        ]
        picks: tuple[Any, ...] = (..., *indices)
        found = view.aligned([*rest, *front])[picks]
        return [Labeled(x, (*rest, *axes)) for x in (found.unbind(len(rest)) if elements[1:] else [found])]


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(torch.broadcast_tensors(*tensors)) if tensors[1:] else tensors[0]

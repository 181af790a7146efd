"""What a rewrite writes its new code with: ordinary PyTorch on the tensors that this hands out."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.internals.symbols import Symbols, size_of
from fxfuse.ir.index import Axis, radix_axes
from fxfuse.ir.sizes import Size, product
from fxfuse.ir.terms import Element, Number
from fxfuse.ir.values import Value
from fxfuse.kernels.contraction.steps import arranged


class Labeled(NamedTuple):
    """A tensor with one axis to a dim."""

    tensor: Tensor
    axes: tuple[Axis, ...]

    def to(self, dtype: torch.dtype) -> Labeled:
        return self if self.tensor.dtype == dtype else self._replace(tensor=self.tensor.to(dtype))

    def aligned(self, axes: Sequence[Axis]) -> Tensor:
        """The tensor in this order of axes, with a dim of size 1 for each that it lacks."""
        return arranged(self.tensor, self.axes, axes)


Groups = Sequence[Sequence[Axis]]
Amendment = Callable[[Element, Labeled], Labeled]


class Emitter:
    def __init__(
        self, symbols: Symbols, tensor_of: Callable[[Value, int | None], Tensor], *amendments: Amendment
    ) -> None:
        self._symbols, self._tensor_of, self._amendments = symbols, tensor_of, amendments

    def amended(self, amendment: Amendment) -> Emitter:
        """One that passes each view through the amendment, such as a mask."""
        return Emitter(self._symbols, self._tensor_of, *self._amendments, amendment)

    def widened(self, values: Collection[Value], dtype: torch.dtype) -> Emitter:
        """One that casts each of the values once, so that its gradients add up before they are rounded."""

        @functools.cache
        def wide(value: Value, time: int | None) -> Tensor:
            tensor = self._tensor_of(value, time)
            return tensor if tensor.dtype.itemsize >= dtype.itemsize else tensor.to(dtype)

        def tensor_of(value: Value, time: int | None) -> Tensor:
            return (wide if value in values else self._tensor_of)(value, time)

        return Emitter(self._symbols, tensor_of, *self._amendments)

    def given(self, tensors: Mapping[Value, Tensor]) -> Emitter:
        """One that also knows values that are not in the graph."""

        def tensor_of(value: Value, time: int | None) -> Tensor:
            return tensors[value] if value in tensors else self._tensor_of(value, time)

        return Emitter(self._symbols, tensor_of, *self._amendments)

    def tensor(self, value: Value, time: int) -> Tensor:
        """The whole value as it was at `time`. It is a copy if the graph writes it in the meantime."""
        return self._tensor_of(value, time)

    def itself(self, value: Value) -> Tensor:
        """The value's own tensor and never a copy, as an update in place needs it."""
        return self._tensor_of(value, None)

    def size(self, size: Size) -> Any:
        return self._symbols.scalar(size)

    def number(self, number: Number) -> Any:
        value = number.value
        return self.size(value) if hasattr(value, "free_symbols") else self._symbols.passed(value)

    def view(self, element: Element, itself: bool = False) -> Labeled:
        """A plain element, for all values of its axes. With `itself` it can be written through."""
        tensor = self.itself(element.value) if itself else self.tensor(element.value, element.time)
        axes: list[tuple[Axis, ...]] = []
        for entry, size in zip(element.index, element.value.shape):
            parts = radix_axes(entry)
            assert parts is not None, f"{element} is not plain"
            count, dim = product(axis.size for axis in parts), len(axes)
            if count != size:
                stride = entry.terms[parts[-1]] if parts else 1
                span = (count - 1) * stride + 1
                tensor = tensor.narrow(dim, self.size(entry.constant), self.size(span))
                tensor = (
                    tensor
                    if stride == 1
                    else tensor[(*[slice(None)] * dim, slice(None, None, self.size(stride)))]
                )
            axes.append(parts)
        view = _without_repeats(self.ungrouped(tensor, axes))
        for amend in self._amendments:
            view = amend(element, view)
        return view

    def grouped(self, source: Element | Labeled, groups: Groups) -> Tensor:
        """One dim for each group of axes. An axis that the source lacks is broadcast."""
        labeled = self.view(source) if isinstance(source, Element) else source
        axes = [axis for group in groups for axis in group]
        tensor = labeled.aligned([axis for axis in axes if axis in labeled.axes])
        if len(axes) > len(labeled.axes):
            present = Labeled(tensor, tuple(axis for axis in axes if axis in labeled.axes))
            tensor = present.aligned(axes).expand([self.size(axis.size) for axis in axes])
        return self._reshaped(tensor, [product(axis.size for axis in group) for group in groups])

    def ungrouped(self, tensor: Tensor, groups: Groups) -> Labeled:
        """The inverse of `grouped`."""
        axes = tuple(axis for group in groups for axis in group)
        return Labeled(self._reshaped(tensor, [axis.size for axis in axes]), axes)

    def _reshaped(self, tensor: Tensor, shape: list[Size]) -> Tensor:
        same = list(map(size_of, tensor.shape)) == shape
        return tensor if same else tensor.reshape([self.size(size) for size in shape])


def _without_repeats(labeled: Labeled) -> Labeled:
    tensor, axes = labeled.tensor, list(labeled.axes)
    while (axis := next((axis for axis in axes if axes.count(axis) > 1), None)) is not None:
        first = axes.index(axis)
        second = axes.index(axis, first + 1)
        tensor = tensor.diagonal(0, first, second)
        axes = [*(other for dim, other in enumerate(axes) if dim not in (first, second)), axis]
    return Labeled(tensor, tuple(axes))

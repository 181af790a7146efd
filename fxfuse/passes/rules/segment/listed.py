"""Segments that the graph names one by one, each with its own length and weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from fxfuse.ir.index import Index, axes_in
from fxfuse.ir.sizes import Size
from fxfuse.ir.terms import Element, Number
from fxfuse.ir.values import Op, Value
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.rules.segment.match import Segments
from fxfuse.passes.site import Site

Weight = Element | Number


def weight_along(site: Site, element: Element, position: Index) -> Element | None:
    """What the element is a copy of, if that is the same at every position."""
    for candidate in (site.reader.follow(element), element):
        if candidate.is_plain and set(candidate.axes).isdisjoint(position.axes):
            return candidate
    return None


def is_unchanged_but_for(site: Site, value: Value, since: int, until: int, writes: Sequence[Op]) -> bool:
    skipped = sorted(write.time for write in writes if since <= write.time < until)
    spans = zip([since, *(time + 1 for time in skipped)], [*skipped, until])
    return all(site.flow.is_unchanged(value, *span) for span in spans)


def listed_segments(
    site: Site, rows: Index, lengths: list[Size], weights: list[Weight], harmless: Sequence[Op] = ()
) -> Segments:
    """`harmless` are writes that are known to leave the weights alone."""
    segment, device = Index.over(len(weights)), site.value.fake.device
    elements = [weight for weight in weights if isinstance(weight, Element)]
    others = tuple(dict.fromkeys(entry for element in elements for entry in element.index if entry.axes))
    rolled = _rolled(site, elements, segment, harmless) if len(elements) == len(weights) else None
    dtypes = [element.dtype for element in elements]
    if len(elements) < len(weights) or not all(dtype.is_floating_point for dtype in dtypes):
        dtypes.append(_scalar_dtype(site.value.dtype))
    dtype = reduce(torch.promote_types, dtypes)

    def stacked(emit: Emitter) -> Labeled:
        if rolled:
            labeled = emit.view(rolled)
            return labeled._replace(tensor=labeled.tensor.to(device, dtype))
        groups = [(axis,) for axis in axes_in(others)]
        if not elements:
            tensor = _vector([emit.number(w) for w in weights if isinstance(w, Number)], dtype, device)
        else:
            shape = [emit.size(axis.size) for (axis,) in groups]
            tensor = torch.stack(
                [
                    emit.grouped(weight, groups).to(device, dtype)
                    if isinstance(weight, Element)
                    else _filled(shape, emit.number(weight), dtype, device)
                    for weight in weights
                ]
            )
        return emit.ungrouped(tensor, [axes_in([segment]), *groups])

    def sizes(emit: Emitter) -> Tensor:
        return _vector([emit.size(length) for length in lengths], torch.int64, device)

    return Segments(rows, segment, others, sizes, stacked)


def _scalar_dtype(dtype: torch.dtype) -> torch.dtype:
    """In which torch holds a number that scales a tensor of this dtype."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.promote_types(dtype, torch.float32 if is_inexact else torch.int64)


def _vector(numbers: list[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    if all(isinstance(number, (int, float, complex)) for number in numbers):
        return torch.tensor(numbers, dtype=dtype, device=device)
    return torch.stack([_filled([], number, dtype, device) for number in numbers])


def _filled(shape: list[Any], number: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.tensor` would fix any symbol to its value in the example, and `torch.full` a float."""
    return torch.ones(shape, dtype=dtype, device=device) * number


def _rolled(site: Site, elements: list[Element], segment: Index, harmless: Sequence[Op]) -> Element | None:
    """One element for them all, where they are evenly spaced in one tensor."""
    first, times = elements[0], [element.time for element in elements]
    if len(elements) < 2 or any(element.value is not first.value for element in elements):
        return None
    steps = [(second - entry).constant for entry, second in zip(first.index, elements[1].index)]

    def at(place: Index) -> tuple[Index, ...]:
        return tuple(entry + place * step for entry, step in zip(first.index, steps))

    rolled = replace(first, index=at(segment), time=min(times))
    is_even = all(element.index == at(Index(place)) for place, element in enumerate(elements))
    is_steady = is_unchanged_but_for(site, first.value, min(times), max(times), harmless)
    return rolled if is_even and is_steady and rolled.is_plain and any(step != 0 for step in steps) else None

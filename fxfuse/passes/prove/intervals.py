"""Proves that slices of a tensor, or the elements of one view, lie in different places."""

from __future__ import annotations

from fxfuse.internals.symbols import size_of
from fxfuse.ir.sizes import Size
from fxfuse.ir.values import Value
from fxfuse.passes.prove.facts import Facts

Interval = tuple[Size, Size]  # a start, and the stop just past it


def are_apart(facts: Facts, first: Interval, second: Interval) -> bool:
    """The example says which comes first, and that order is assumed from now on."""
    if facts.example(first[0]) >= facts.example(second[0]):
        first, second = second, first
    return facts.not_negative(second[0] - first[1])


def overlaps_itself(facts: Facts, value: Value) -> bool:
    """Whether two of its elements may share memory, as after `expand` or `unfold`."""
    strides = (facts.example(size_of(stride)) for stride in value.fake.stride())
    reach = 0
    for stride, size in sorted(zip(strides, map(facts.example, value.shape))):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False

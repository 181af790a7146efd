"""Reads a band off the values of a constant mask, such as one that a loop fills row by row."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxfuse.ir.conditions import Condition, all_of, in_range, is_zero, negation
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Value
from fxfuse.passes.lift.constants import computed


class Stripes(NamedTuple):
    """A matrix holds `inside` on these diagonals, and `outside` on all others."""

    diagonals: range
    inside: Any
    outside: Any


# Every layer asks about the same mask. The inner key is the time of its last write.
_known: WeakKeyDictionary[Value, dict[int, Stripes | None]] = WeakKeyDictionary()


def evaluated_levels(element: Element) -> dict[Any, Condition] | None:
    """The two values that the element may take, and when it does."""
    value = element.value
    dims = [dim for dim, size in enumerate(value.shape) if size != 1][-2:]
    if len(dims) < 2 or 0 in value.shape or value.dtype.is_complex or value.storage.is_exposed(element.time):
        return None
    known, write = _known.setdefault(value, {}), value.storage.last_write(element.time)
    version = write.time if write else -1
    if version not in known:
        tensor = computed(value, element.time)
        known[version] = None if tensor is None else _stripes(tensor.squeeze())
    if (stripes := known[version]) is None:
        return None
    diagonals = stripes.diagonals
    beyond = element.index[dims[1]] - element.index[dims[0]] - diagonals.start
    span = diagonals[-1] - diagonals.start + 1
    inside = all_of([in_range(beyond, span), is_zero(beyond.divmod(diagonals.step)[1])])
    return {stripes.inside: inside, stripes.outside: negation(inside)}


def _stripes(tensor: Tensor) -> Stripes | None:
    matrix = tensor[(0,) * (tensor.ndim - 2)]
    if not (torch.equal(matrix[1:, 1:], matrix[:-1, :-1]) and torch.equal(tensor, matrix.expand_as(tensor))):
        return None
    by_diagonal = dict(enumerate([*matrix[:, 0].tolist()[:0:-1], *matrix[0].tolist()], 1 - len(matrix)))
    levels, found = list(set(by_diagonal.values())), []
    for inside, outside in (levels, levels[::-1]) if len(levels) == 2 else ():
        places = [place for place, level in by_diagonal.items() if level == inside]
        diagonals = range(places[0], places[-1] + 1, places[1] - places[0] if places[1:] else 1)
        if places == list(diagonals):
            found.append(Stripes(diagonals, inside, outside))
    return min(found, key=lambda stripes: stripes.diagonals.step, default=None)

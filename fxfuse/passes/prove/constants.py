"""Computes a tensor that depends on no input. With fixed sizes, its values are a proof."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fxfuse.internals.aten import call_again
from fxfuse.internals.fakes import known_scalar, tensors_in, tree_leaves, tree_map_only
from fxfuse.internals.symbols import SYMBOLIC
from fxfuse.ir.conditions import Condition, is_among, negation
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op, Storage, Value

_MOST_BYTES = 2**29  # in all, on the host


def computed(value: Value, time: int) -> Tensor | None:
    """The value as it is just before `time`."""
    ops = _ops_behind(value, time)
    if ops is None:
        return None
    tensors: dict[Value, Tensor] = {}

    def tensor_of(given: Value) -> Tensor:
        """One that only lends its shape and dtype may be missing."""
        if given in tensors:
            return tensors[given]
        return torch.empty([], dtype=given.dtype, device="cpu").expand(given.shape)

    for op in ops:
        if op.name == "literal":
            result = torch.full(
                op.result.shape, known_scalar(op.result.fake), dtype=op.result.dtype, device="cpu"
            )
        else:
            args = tree_map_only(Value, tensor_of, op.args)
            try:
                result = call_again(op.target, {**args, "device": torch.device("cpu")})
            except (RuntimeError, IndexError):  # as the graph will when it runs
                return None
        for own, tensor in zip(op.results, tensors_in(result), strict=True):
            if (tensor.dtype, tensor.shape) != (own.dtype, own.shape):  # autocast had a say
                return None
            tensors[own] = tensor
    return tensors[value]


def _ops_behind(value: Value, time: int) -> list[Op] | None:
    """All that make the value's memory, view it or write it, and so on for what they read."""
    pending, size = [(value, time)], 0
    ops: set[Op] = set()
    until: dict[Storage, int] = {}
    while pending:
        value, time = pending.pop()
        storage, seen = value.storage, until.get(value.storage, -1)
        if value.op is None or storage.is_exposed(time) or not _is_fixed(value):
            return None
        size += value.fake.untyped_storage().nbytes() if seen < 0 else 0
        writes = [write for write in storage.writes if seen <= write.time < time] if seen < time else []
        until[storage] = max(seen, time)
        for op in (value.op, *writes):
            if op not in ops:
                if size > _MOST_BYTES or not _is_repeatable(op):
                    return None
                ops.add(op)
                pending += [(read, op.time) for read in (*op.reads, *op.written)]
    return sorted(ops, key=lambda op: op.time)


def _is_fixed(value: Value) -> bool:
    fake = value.fake
    return not fake.requires_grad and all(
        type(x) is int for x in (*value.shape, fake.untyped_storage().nbytes())
    )


def _is_repeatable(op: Op) -> bool:
    if op.name == "literal":
        return not op.result.storage.writes and known_scalar(op.result.fake) is not None
    if (
        not op.name
        or "::" in op.name
        or "empty" in op.name
        or torch.Tag.nondeterministic_seeded in op.target.tags
    ):
        return False
    numbers = [x.fake.shape if isinstance(x, Value) else [x] for x in tree_leaves(op.args)]
    return not any(isinstance(number, SYMBOLIC) for some in numbers for number in some)


class Stripes(NamedTuple):
    """A matrix holds `inside` on these diagonals, and `outside` on all others."""

    diagonals: range
    inside: Any
    outside: Any
    is_flipped: bool = False  # they are those of the matrix with its rows in reverse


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
        known[version] = (
            None if tensor is None else _stripes(tensor.squeeze()) or _flipped_stripes(tensor.squeeze())
        )
    if (stripes := known[version]) is None:
        return None
    row, column = (element.index[dim] for dim in dims)
    row = -row + (value.shape[dims[0]] - 1) if stripes.is_flipped else row
    inside = is_among(column - row, stripes.diagonals)
    return {stripes.inside: inside, stripes.outside: negation(inside)}


def _flipped_stripes(tensor: Tensor) -> Stripes | None:
    """As in the corner of a band that lies off the ends."""
    found = _stripes(tensor.flip(-2))
    return found and found._replace(is_flipped=True)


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

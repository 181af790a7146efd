"""Computes a tensor that depends on no input. With fixed sizes, its values are a proof."""

from __future__ import annotations

import torch
from torch import Tensor

from fxfuse.internals.aten import call_again
from fxfuse.internals.fakes import known_scalar, tensors_in, tree_leaves, tree_map_only
from fxfuse.internals.symbols import SYMBOLIC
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

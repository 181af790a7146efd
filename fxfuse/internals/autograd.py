"""The state of autograd."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.autograd import forward_ad

from fxfuse.internals.fakes import is_ordinary, storage_key, tensors_in, tree_leaves


def forward_ad_is_active() -> bool:
    return forward_ad._current_level >= 0


def is_batched_gradient(grad: torch.Tensor) -> bool:
    """As under `is_grads_batched=True`, whose vmap takes no rule for a custom op."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_batchedtensor(grad)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What autograd takes it to be a view of, or itself."""
    with torch._C.DisableTorchFunction():  # a tracer would add a node for each read
        return tensor if tensor._base is None else tensor._base


def is_saved_by_its_maker(tensor: torch.Tensor) -> bool:
    """Whether the backward pass needs it, as it needs the result of `tanh` or of flash attention."""
    return storage_key(tensor) in _saved_by(base_of(tensor).grad_fn)


def saved_behind(tensors: Iterable[torch.Tensor], seen: set[Any]) -> set[int]:
    """The storages that the backward of these tensors holds. Nodes in `seen` are skipped, and added."""
    # A view saves nothing, and its node cannot always be read once its base has been written.
    pending, saved = [base_of(tensor).grad_fn for tensor in tensors], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            saved |= _saved_by(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return saved


def _saved_by(node: Any) -> set[int]:
    """Read raw, since unpacking raises once a saved tensor has been written."""
    slots = tree_leaves([getattr(node, name) for name in _slot_names(node.__class__)])
    return {storage_key(x) for x in tensors_in([slot.data for slot in slots if slot]) if is_ordinary(x)}


@functools.cache
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def without_autocast() -> AbstractContextManager[None]:
    """Turns autocast off on every device, at a tenth of the cost of `torch.autocast`."""
    return torch._C._DisableAutocast()

"""The state of autograd."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
)
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fxfuse.internals.fakes import is_ordinary, storage_key, tensors_in, tree_leaves, tree_map_only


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


@contextmanager
def autograd_within_an_op() -> Iterator[None]:
    """The dispatcher switches it off while an op's body runs."""
    keys = torch._C.DispatchKey.AutogradFunctionality, torch._C.DispatchKey.ADInplaceOrView
    with ExitStack() as switches:
        for key in keys:
            switches.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        switches.enter_context(torch.enable_grad())
        yield


def backward_reads_data(target: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """For another library's pure op, which gave one fake tensor from these fakes."""
    overloads = (
        [getattr(target, x) for x in target.overloads()] if isinstance(target, OpOverloadPacket) else [target]
    )
    if not all(isinstance(x, OpOverload) and x.namespace not in ("aten", "fxfuse") for x in overloads):
        return False
    is_pure = not any(x._schema.is_mutable or torch.Tag.nondeterministic_seeded in x.tags for x in overloads)
    if not (is_pure and isinstance(result, FakeTensor) and result.requires_grad):
        return False
    environment: Any = result.fake_mode.shape_env
    with result.fake_mode, environment.ignore_fresh_unbacked_symbols(), torch.enable_grad():
        args, kwargs = tree_map_only(
            Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs)
        )
        out, leaves = target(*args, **kwargs), [x for x in tensors_in((args, kwargs)) if x.requires_grad]
        try:
            torch.autograd.grad(out, leaves, torch.empty_like(out), allow_unused=True)
        except (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode):
            return True
    return False

"""Fake tensors: shapes, dtypes and aliasing with no data."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "tree_leaves", "tree_map_only"]

tensor_metadata = _extract_tensor_metadata


def new_fake_mode() -> FakeTensorMode:
    return FakeTensorMode(
        allow_non_fake_inputs=True, shape_env=ShapeEnv(duck_shape=False), static_shapes=True
    )


def fake_mode_of(tree: Any) -> FakeTensorMode | None:
    return next((leaf.fake_mode for leaf in tree_leaves(tree) if isinstance(leaf, FakeTensor)), None)


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Without the Python dispatcher, C++ composites would pin symbolic sizes.

    A checkpoint around the call that is being compiled must not count the fakes among its saved tensors.
    """
    with mode, enable_python_dispatcher(), _disable_saved_tensors_hooks_during_tracing(), _errors_unlogged():
        yield


@contextmanager
def _errors_unlogged() -> Iterator[None]:
    """Torch logs a traceback for an op that fails on fakes, even where the caller handles that."""

    def is_no_error(record: logging.LogRecord) -> bool:
        return not record.exc_info

    fake_tensor.log.addFilter(is_no_error)
    try:
        yield
    finally:
        fake_tensor.log.removeFilter(is_no_error)


def is_ordinary(tensor: torch.Tensor) -> bool:
    """A fake of a plain strided tensor: no subclass, sparse layout, nesting or functorch wrapper."""
    return type(tensor) is FakeTensor and tensor.layout == torch.strided and not tensor.is_nested


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def known_scalar(tensor: torch.Tensor) -> Any:
    """The number in a one-element tensor that was computed from literals alone, or None."""
    constant = getattr(tensor, "constant", None)
    if constant is None or constant.numel() != 1:
        return None
    with torch.utils._python_dispatch._disable_current_modes():
        return constant.item()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def has_storage(tensor: torch.Tensor) -> bool:
    """Sparse and nested tensors have none of their own, nor has one under `vmap`."""
    return torch._C._has_storage(tensor) and not tensor.is_nested

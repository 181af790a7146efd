"""Keeps in one graph, with symbolic sizes, what Dynamo would break on or specialise."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import opt_einsum
import torch
from torch._subclasses import fake_impls

_contract_path = opt_einsum.contract_path


@contextmanager
def wider_capture() -> Iterator[None]:
    with (
        mock.patch.object(opt_einsum, "contract_path", _contract_path_from_hints),
        _entry(
            fake_impls.op_implementations_dict, torch.ops.aten.repeat_interleave.Tensor, _repeat_interleave
        ),
    ):
        yield


@contextmanager
def _entry(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    """Unlike `mock.patch.dict`, keeps what torch adds to the table meanwhile."""
    previous = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        del table[key]
        table.update(previous)


def size_hint(size: int | torch.SymInt) -> int:
    """A size's value in the example, with no guard on it."""
    if isinstance(size, int):
        return size
    return 1024 if size.node.hint is None else int(size.node.hint)


def _contract_path_from_hints(*operands: Any, **options: Any) -> Any:
    """`torch.einsum` asks opt_einsum for a path, which would pin every size by calling `int` on it."""
    return _contract_path(*(_Shaped(x) if isinstance(x, torch.Tensor) else x for x in operands), **options)


class _Shaped:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape = tuple(map(size_hint, tensor.shape))


def _repeat_interleave(fake_mode: Any, *args: Any, **kwargs: Any) -> Any:
    """`capture_dynamic_output_shape_ops` for this op alone: `nonzero` and its kin break as they always do."""
    shape_env = fake_mode.shape_env
    if shape_env is None:
        return fake_impls.repeat_interleave_tensor(fake_mode, *args, **kwargs)
    settings = dataclasses.replace(shape_env.settings, allow_dynamic_output_shape_ops=True)
    with mock.patch.object(shape_env, "settings", settings):
        return fake_impls.repeat_interleave_tensor(fake_mode, *args, **kwargs)

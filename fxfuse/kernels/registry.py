"""Registers a function as a custom op in the `fxfuse` namespace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxfuse.internals.autograd import forward_ad_is_active, without_autocast


def custom_op(name: str, mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Like `torch.library.custom_op`; the body computes in its arguments' dtype even under autocast."""

    def register(body: Callable[..., Any]) -> Any:
        @functools.wraps(body)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if forward_ad_is_active():  # torch would give zero tangents without a word
                raise NotImplementedError(f"fxfuse::{name} does not support forward-mode AD")
            with without_autocast():
                return body(*args, **kwargs)

        schema = torch.library.infer_schema(body, mutates_args=mutates)
        return torch.library.custom_op(f"fxfuse::{name}", guarded, mutates_args=mutates, schema=schema)

    return register

"""Registers a function as a custom op in the `fxfuse` namespace."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxfuse.internals.autograd import forward_ad_is_active, without_autocast


def custom_op(name: str, mutates: tuple[str, ...] = ()) -> Callable[[Callable[..., Any]], Any]:
    """Like `torch.library.custom_op`; the body computes in its arguments' dtype even under autocast.

    It may write its first argument alone.
    """

    def register(body: Callable[..., Any]) -> Any:
        @functools.wraps(body)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if forward_ad_is_active():  # torch would give zero tangents without a word
                raise NotImplementedError(f"fxfuse::{name} does not support forward-mode AD")
            with without_autocast():
                return body(*args, **kwargs)

        schema = torch.library.infer_schema(body, mutates_args=mutates)
        op = torch.library.custom_op(f"fxfuse::{name}", guarded, mutates_args=mutates, schema=schema)
        for key in ("Conjugate", "Negative") if mutates else ():
            torch.library.impl(f"fxfuse::{name}", key, functools.partial(_write_through_a_copy, op))
        return op

    return register


def _write_through_a_copy(op: Any, target: torch.Tensor, *rest: Any) -> None:
    """For views that are conjugated or negated lazily. Torch's own way needs an op to return its target."""
    plain = [x.resolve_conj().resolve_neg() if isinstance(x, torch.Tensor) else x for x in (target, *rest)]
    op(*plain)
    if plain[0] is not target:
        target.copy_(plain[0])

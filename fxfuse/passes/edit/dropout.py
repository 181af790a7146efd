"""Draws a dropout's random numbers apart from its tensor, for code that never holds that tensor whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.compiler import draws_eagers_numbers
from fxfuse.internals.symbols import Symbols, expression_of
from fxfuse.ir.sizes import Size
from fxfuse.passes.edit.editor import Editor
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.layout import memory_order


def draws_as_eager(editor: Editor) -> bool:
    return not editor.for_inductor or draws_eagers_numbers()


def can_be_drawn_apart(editor: Editor, symbols: Symbols, p: Any, dropped: Tensor) -> bool:
    """Eager's own mask can be only on a CPU."""
    chance = symbols.example(expression_of(p)) if isinstance(p, (float, torch.SymFloat)) else None
    is_in_order = dropped.is_cpu and memory_order(dropped, symbols) == list(range(dropped.ndim))
    return (
        chance is not None
        and 0 < chance < 1
        and dropped.ndim > 0
        and (is_in_order or not draws_as_eager(editor))
    )


def drawn(editor: Editor, emit: Emitter, shape: Sequence[Size], p: float, device: torch.device) -> Tensor:
    """Eager's mask of the survivors, or two seeds to hash with each element's position."""
    if draws_as_eager(editor):
        return torch.empty([emit.size(size) for size in shape], dtype=torch.bool, device=device).bernoulli_(
            1 - p
        )
    return drawn_seeds(device)


def drawn_seeds(device: torch.device, *batch: int) -> Tensor:
    return torch.randint(2**31 - 1, (*batch, 2), device=device)

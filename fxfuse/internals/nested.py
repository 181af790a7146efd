"""The structure of jagged nested tensors."""

from __future__ import annotations

from typing import Any

import torch


def ragged_axis(nested: Any) -> int:
    return nested._ragged_idx


def with_values(nested: Any, values: torch.Tensor) -> torch.Tensor:
    """A nested tensor over `values` whose ragged size is the same symbol as that of `nested`."""
    return torch.nested.nested_tensor_from_jagged(
        values,
        nested.offsets(),
        nested.lengths(),
        jagged_dim=nested._ragged_idx,
        min_seqlen=nested._maybe_min_seqlen,
        max_seqlen=nested._maybe_max_seqlen,
    )

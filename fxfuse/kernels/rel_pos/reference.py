"""The definitions of `rel_pos_bias` and `rel_pos_attention`. The second builds all scores."""

from __future__ import annotations

from torch import Tensor

from fxfuse.kernels.attention.reference import all_scores, weighted_values
from fxfuse.kernels.dtypes import wide_dtype


def rel_pos_bias_reference(scores: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    grid = scores.to(wide_dtype(scores.dtype)).unflatten(-1, (rows.shape[-1], columns.shape[-1]))
    return (grid + rows[..., None] + columns[..., None, :]).flatten(-2).to(scores.dtype)


def rel_pos_attention_reference(
    q: Tensor, k: Tensor, v: Tensor, rows: Tensor, columns: Tensor, *, scale: float | None = None
) -> Tensor:
    return weighted_values(rel_pos_bias_reference(all_scores(q, k, scale), rows, columns).softmax(-1), v)

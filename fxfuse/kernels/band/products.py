"""Computes the three band products, handing each part of the band to the code that suits it."""

from __future__ import annotations

import math
from types import ModuleType

from torch import Tensor

from fxfuse.kernels.band import diagonals, skewed
from fxfuse.kernels.band.edges import Edge, add_rows
from fxfuse.kernels.band.parts import Offsets, Part, split_band, width_of
from fxfuse.kernels.band.trial import BandTrial
from fxfuse.kernels.dispatch import use_triton
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.memory import with_huge_pages


def scores(x: Tensor, y: Tensor, band: Offsets, edge: Edge, kernels: str) -> Tensor:
    """`out[i, w] = x[i] · y[i + offset[w]]`."""
    parts = split_band(band, x.shape[-2], y.shape[-2])
    triton = _use_triton("scores", parts, y, edge, kernels)
    out = with_huge_pages(x.new_empty((*x.shape[:-1], width_of(band.runs))))
    if out.numel():
        for part in parts:
            operands = _heads(x, part), _heads(y, part), _columns(out, part)
            _method(part, triton).scores(*operands, part.offsets, edge)
    return out


def apply(p: Tensor, v: Tensor, band: Offsets, edge: Edge, kernels: str) -> Tensor:
    """`out[i] = sum over w of p[i, w] * v[i + offset[w]]`."""
    # A tile multiplies every row by zeros too, which would turn infinite padding into NaN.
    parts = split_band(band, p.shape[-2], v.shape[-2], tiles=math.isfinite(edge.value))
    triton, shape = _use_triton("apply", parts, v, edge, kernels), (*p.shape[:-1], v.shape[-1])
    if 0 in shape or not p.numel():
        return p.new_zeros(shape)
    accumulate = _share_rows(parts)
    out = p.new_zeros(shape, dtype=wide_dtype(p.dtype)) if accumulate else p.new_empty(shape)
    for part in parts:
        operands = _columns(p, part), _heads(v, part), _heads(out, part)
        _method(part, triton).apply(*operands, part.offsets, edge, accumulate)
    return out.to(p.dtype) if accumulate else out


def spread(p: Tensor, x: Tensor, keys: int, band: Offsets, edge: Edge, kernels: str) -> Tensor:
    """`out[i + offset[w]] += p[i, w] * x[i]`, for an `out` of `keys` rows."""
    parts = split_band(band, x.shape[-2], keys)
    triton, shape = _use_triton("spread", parts, x, edge, kernels), (*x.shape[:-2], keys, x.shape[-1])
    if 0 in shape or not p.numel():
        return x.new_zeros(shape)
    accumulate = _share_rows(parts) or edge.reads_rows or not triton
    out = x.new_zeros(shape, dtype=wide_dtype(x.dtype)) if accumulate else x.new_empty(shape)
    for part in parts:
        method, operands = _method(part, triton), (_columns(p, part), _heads(x, part))
        if not triton:
            method.spread(*operands, _heads(out, part), part.offsets, edge)
        elif not edge.reads_rows:
            method.spread(*operands, _heads(out, part), 0, part.offsets, accumulate)
        else:  # the kernels gather, so they cannot add the rows off the ends to those inside
            total, start = _heads(out, part), min(part.offsets)
            count = x.shape[-2] + max(part.offsets) - start
            rows = total.new_empty((*total.shape[:-2], count, total.shape[-1]))
            method.spread(*operands, rows, start, part.offsets, False)
            add_rows(total, start, rows, edge)
    return out.to(x.dtype) if accumulate else out


def _use_triton(product: str, parts: tuple[Part, ...], rows: Tensor, edge: Edge, kernels: str) -> bool:
    def trial() -> BandTrial | None:
        tiled = {isinstance(part.offsets, range) for part in parts}
        methods = True in tiled, False in tiled, _share_rows(parts)
        return (
            BandTrial(rows.dtype, product, rows.shape[-1], edge.kind, *methods)
            if parts and rows.numel()
            else None
        )

    return use_triton(kernels, rows, trial) and rows.numel() > 0


def _method(part: Part, triton: bool) -> ModuleType:
    tiled = isinstance(part.offsets, range)
    if not triton:
        return skewed if tiled else diagonals
    from fxfuse.kernels.band import triton_diagonals, triton_tiles

    return triton_tiles if tiled else triton_diagonals


def _share_rows(parts: tuple[Part, ...]) -> bool:
    return any(part.columns.start for part in parts)


def _heads(operand: Tensor, part: Part) -> Tensor:
    return operand if part.heads is None else operand[..., part.heads, :, :]


def _columns(banded: Tensor, part: Part) -> Tensor:
    banded = _heads(banded, part)
    return banded if len(part.offsets) == banded.shape[-1] else banded[..., part.columns]

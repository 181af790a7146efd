"""Evenly spaced offsets without Triton.

The C++ matmul reads and writes a band where it lies. Where it cannot run, `torch_path` makes tiles.
"""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from fxfuse.kernels.band import torch_path
from fxfuse.kernels.band.edges import Edge
from fxfuse.kernels.batched_matmul import Band, multiply, suits_band, takes


def _is_direct(band: Tensor, queries: Tensor, keys: Tensor, offsets: range, edge: Edge) -> bool:
    """The matmul skips keys that do not exist, which is right only where nothing lies off the ends."""
    overhangs = offsets[0] < 0 or band.shape[-2] + offsets[-1] > keys.shape[-2]
    if offsets.step < 0 or (overhangs and edge.kind != "fill") or not takes(band, keys):
        return False
    is_suited = suits_band(queries[..., :: offsets.step, :], keys, len(offsets))
    return is_suited and all(x.stride(-1) == 1 for x in (band, queries, keys))


def _residues(
    band: Tensor, queries: Tensor, keys: Tensor, offsets: range
) -> Iterator[tuple[Band, Tensor, Tensor]]:
    """The undilated problems, as views."""
    step = offsets.step
    for start in range(min(step, band.shape[-2])):
        first, residue = divmod(start + offsets.start, step)
        own_keys = keys[..., residue::step, :]
        yield (
            Band(band[..., start::step, :], first, own_keys.shape[-2]),
            queries[..., start::step, :],
            own_keys,
        )


def scores(x: Tensor, y: Tensor, out: Tensor, offsets: range, edge: Edge) -> None:
    if not _is_direct(out, x, y, offsets, edge):
        torch_path.scores(x, y, out, offsets, edge)
        return
    for band, queries, keys in _residues(out, x, y, offsets):
        band.fill_cut_rows(edge.value)
        multiply(queries, keys.mT, band)


def apply(p: Tensor, v: Tensor, out: Tensor, offsets: range, edge: Edge, accumulate: bool) -> None:
    if not _is_direct(p, out, v, offsets, edge):
        torch_path.apply(p, v, out, offsets, edge, accumulate)
        return
    for band, results, values in _residues(p, out, v, offsets):
        multiply(band, values, results, accumulates=accumulate)


def spread(p: Tensor, x: Tensor, total: Tensor, offsets: range, edge: Edge) -> None:
    if not _is_direct(p, x, total, offsets, edge):
        torch_path.spread(p, x, total, offsets, edge)
        return
    for band, queries, sums in _residues(p, x, total, offsets):
        multiply(band.mT, queries, sums, accumulates=True)

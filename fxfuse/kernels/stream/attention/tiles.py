"""Finds the tiles of queries by keys that can have weight, from bounds on the logits of each tile.

A tile is skipped only where `exp` of all its logits would be exactly zero beside a logit that each of its
rows is sure to have. So a mask needs no proof, and a finite fill is skipped only where nothing shows through.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.ir.program import Ref
from fxfuse.kernels.registry import custom_op
from fxfuse.kernels.stream.attention.intervals import Interval, Typed, of_step
from fxfuse.kernels.stream.attention.pairs import Pairs
from fxfuse.planner.blocks import count_of

_UNDERFLOW, _UNDERFLOW_IN_FP64 = 110, 760  # `exp` gives zero this far below zero
_ROUNDING = 2**-5  # compiled code may round a 16-bit value otherwise


def _by_tile(x: Tensor, dim: int, tile: int, extreme: Callable[[Tensor, int], Tensor]) -> Tensor:
    size = x.shape[dim]
    if isinstance(size, torch.SymInt):  # Inductor fuses this gather, and one graph serves all sizes
        places = torch.arange(count_of(size, tile) * tile, device=x.device).clamp(max=size - 1)
        x = x.index_select(dim, places)
        return extreme(x.unflatten(dim, (count_of(size, tile), tile)), dim)
    whole = size // tile * tile
    found = extreme(x.narrow(dim, 0, whole).unflatten(dim, (whole // tile, tile)), dim)
    if whole == size:
        return found
    return torch.cat([found, extreme(x.narrow(dim, whole, size - whole), dim).unsqueeze(dim)], dim)


def _extremes(x: Tensor, tile: int) -> list[Tensor]:
    x = x.byte() if x.dtype == torch.bool else x  # torch 2.11's Inductor cannot view booleans as bytes
    return [_by_tile(_by_tile(x, -2, tile, f), -1, tile, f) for f in (torch.amin, torch.amax)]


@custom_op("tile_bounds")
def tile_bounds(pairs: Tensor, tile: int) -> Tensor:
    """The least and the greatest value of each tile. Layers that share a mask share this pass over it."""
    numbers = pairs.view(torch.uint8) if pairs.dtype == torch.bool else pairs
    return torch.stack(_extremes(numbers, tile)).to(pairs.dtype).contiguous()


@tile_bounds.register_fake
def _(pairs: Tensor, tile: int) -> Tensor:
    return pairs.new_empty(2, *pairs.shape[:-2], *(count_of(size, tile) for size in pairs.shape[-2:]))


def _lists(tiles: Tensor) -> list[Tensor]:
    found = []
    for rows in (x.contiguous() for x in (tiles, tiles.mT)):
        found += [rows.sum(-1, dtype=torch.int32), rows.byte().argsort(descending=True, stable=True).int()]
    return found


@custom_op("tile_lists")
def tile_lists(tiles: Tensor) -> list[Tensor]:
    """As FlexAttention takes them. Inductor fails on the strides of this sort where sizes are symbolic."""
    return _lists(tiles)


tile_lists.register_fake(_lists)


class _Bounds:
    def __init__(self, pairs: Pairs) -> None:
        self._pairs, self._tile, self._attention = pairs, pairs.attention.tile, pairs.attention
        # A cached method would be a cycle, and keep the operands alive until Python collects it.
        self._products: dict[Ref, Typed] = {}

    def of_tiles(self) -> Interval:
        return self._of_logits(self._tiles_of, self._tiles_by_distance)

    def of_diagonal(self) -> Interval:
        """For each query, its own key: the last query goes with the last key."""
        queries, keys = self._pairs.queries, self._pairs.keys
        own = (torch.arange(queries, device=self._pairs.device) + (keys - queries)).clamp(min=0)

        def exactly(x: Tensor, columns: Tensor) -> Interval:
            if x.ndim and x.shape[-1] > 1:
                x = x.expand(*x.shape[:-2], queries, -1).gather(
                    -1, columns[:, None].expand(*x.shape[:-2], -1, 1)
                )
            return Interval.of(x, x)

        distances = own + (queries - 1) - torch.arange(queries, device=own.device)
        return self._of_logits(lambda ref: exactly(self._pairs[ref], own), lambda x: exactly(x, distances))

    def _of_logits(
        self, of_value: Callable[[Ref], Interval], by_distance: Callable[[Tensor], Interval]
    ) -> Interval:
        pairs = self._pairs
        tables = pairs.tables()

        def leaf(ref: Ref) -> Typed:
            source = skew.args["x"] if (skew := pairs.skew_of(ref)) else ref
            if pairs.is_product(source):
                if source not in self._products:
                    self._products[source] = self._product(source)
                return self._products[source]
            if skew:
                return Typed(by_distance(pairs[source]), pairs[source].dtype)
            x = pairs[ref]
            return Typed(Interval.of(x.amin(), x.amax()) if ref in tables else of_value(ref), x.dtype)

        return pairs.folded(
            self._attention.logits, leaf, functools.partial(of_step, device=pairs.device)
        ).interval

    def _product(self, ref: Ref) -> Typed:
        """By the Cauchy-Schwarz inequality."""
        step = self._pairs.step_of(ref)
        assert step is not None
        q, k = (torch.linalg.vector_norm(self._pairs[step.args[x]], dim=-1).amax().double() for x in "qk")
        most = q * k * (1 + _ROUNDING)
        return Typed(Interval(-most, most).held_by(step.args["dtype"]), step.args["dtype"])

    def _tiles_of(self, ref: Ref) -> Interval:
        x, given = self._pairs[ref], dict(self._attention.bounds).get(ref.number)
        if given is not None:
            return Interval.of(*self._pairs.inputs[given])
        return Interval.of(*_extremes(x, self._tile)) if x.ndim else Interval.of(x, x)

    def _tiles_by_distance(self, x: Tensor) -> Interval:
        tile, queries = self._tile, self._pairs.queries
        rows, columns = (
            torch.arange(count_of(size, tile), device=x.device) for size in (queries, self._pairs.keys)
        )
        middles = torch.arange(1 - len(rows), len(columns), device=x.device) * tile + (queries - 1)
        spans = (middles[:, None] + torch.arange(1 - tile, tile, device=x.device)).clamp(0, x.shape[-1] - 1)
        values, diagonals = x[..., 0, spans], columns - rows[:, None] + (len(rows) - 1)
        return Interval.of(values.amin(-1)[..., diagonals], values.amax(-1)[..., diagonals])


def needed_tiles(pairs: Pairs) -> Tensor:
    """`[*batch, tiles of queries, tiles of keys]`, in which a batch dim may broadcast."""
    attention, bounds = pairs.attention, _Bounds(pairs)
    counts = [count_of(size, attention.tile) for size in (pairs.queries, pairs.keys)]
    low, high = (
        x.expand(torch.broadcast_shapes(x.shape, [*[1] * attention.queries, *counts]))
        for x in bounds.of_tiles()
    )
    sure = bounds.of_diagonal().low
    if attention.sink is not None:
        sure = torch.maximum(sure, pairs[attention.sink].amax(-1, keepdim=True).double())
    sure = _by_tile(sure.reshape(*[1] * (low.ndim - sure.ndim), *sure.shape), -2, attention.tile, torch.amin)
    sure = torch.maximum(sure, low.amax(-1, keepdim=True))
    gap = _UNDERFLOW_IN_FP64 if attention.dtype == torch.float64 else _UNDERFLOW
    raised = high * (1 + _ROUNDING * high.sign())
    is_idle = raised + gap < sure * (1 - _ROUNDING * sure.sign())
    return ~(is_idle | (high == -math.inf) if attention.is_safe else is_idle)


def merged_rows(needed: Tensor, count: int) -> Tensor:
    """What each run of that many tiles of queries needs."""
    padded = F.pad(needed, (0, 0, 0, -needed.shape[-2] % count))
    return padded.unflatten(-2, (-1, count)).any(-2)

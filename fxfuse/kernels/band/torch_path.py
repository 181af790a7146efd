"""The PyTorch path for evenly spaced offsets: batched matmuls on dense tiles, seen through a skewed view.

A tile pairs a block of B queries with the B + W - 1 keys that any of them reaches, and the band is the
W diagonals in the middle of it. With a step s between offsets, rows s apart form an undilated problem
of their own: a residue. Blocks and windows are views, `[..., residue, block, row, column]`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels import batched_matmul
from fxfuse.kernels.band.design import block_rows, step_elements
from fxfuse.kernels.band.edges import Edge, add_rows, overhang, read_rows
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.planner.blocks import Box, boxes

SUM_LENGTH = 64  # a matmul adds in sequence, so longer sums would round worse than `torch.sum` does
LONG_LANE = 16  # with fewer blocks to a residue, copying their windows costs less than a matmul for each


class Stretch(NamedTuple):
    """Consecutive blocks of queries, whose keys are read, and padded if need be, together."""

    batch: Box
    start: int
    residues: int
    blocks: int
    block: int
    offsets: range  # ascending

    @property
    def window(self) -> int:
        return self.block + len(self.offsets) - 1

    @property
    def first_key(self) -> int:
        return self.start + self.offsets.start

    @property
    def key_count(self) -> int:
        return ((self.blocks - 1) * self.block + self.window - 1) * self.offsets.step + self.residues

    def _view(self, rows: Tensor, start: int, height: int) -> Tensor:
        *batch, row, column = rows.stride()
        apart = row * self.offsets.step
        return rows.as_strided(
            (*rows.shape[:-2], self.residues, self.blocks, height, rows.shape[-1]),
            (*batch, row, apart * self.block, apart, column),
            rows.storage_offset() + start * row,
        )

    def blocks_of(self, operand: Tensor) -> Tensor:
        return self._view(operand[self.batch], self.start, self.block)

    def windows_of(self, key_rows: Tensor) -> Tensor:
        return self._view(key_rows, 0, self.window)

    def read_windows(self, operand: Tensor, edge: Edge) -> Tensor:
        rows = read_rows(operand[self.batch], self.first_key, self.key_count, edge)
        rows = rows.to(wide_dtype(rows.dtype))
        return self.windows_of(rows if rows.stride(-1) == 1 else rows.contiguous())

    def band_of(self, tiles: Tensor) -> Tensor:
        return tiles.as_strided(
            (*tiles.shape[:-1], len(self.offsets)), (*tiles.stride()[:-2], self.window + 1, 1)
        )

    def steps(self, blocks: Tensor, depth: int) -> Iterator[Box]:
        """Boxes of `blocks`, none larger than the first."""
        copied_rows = self.window if self.blocks < LONG_LANE else self.block
        cost = self.block * self.window + copied_rows * depth
        return boxes(blocks.shape[:-2], step_elements(blocks) // cost)

    def tiles_for(self, blocks: Tensor, scratch: Tensor) -> Tensor:
        return scratch.resize_(*blocks.shape[:-1], self.window)

    def fill_off_end(self, band: Tensor, box: Box, keys: int, value: float) -> None:
        """Sets the elements of a box of the band whose keys do not exist."""
        step, apart = self.offsets.step, self.offsets.step * self.block
        start = self.first_key + box[-2].start + box[-1].start * apart
        count = (band.shape[-3] - 1) * apart + (self.window - 1) * step + band.shape[-4]
        before, after = overhang(start, count, keys)
        if not before and not after:
            return
        off_end = band.new_ones(count, dtype=torch.bool)
        off_end[before : count - after] = False
        off_end = off_end.as_strided(band.shape[-4:], (1, apart, step, step))
        if before:
            blocks, columns = slice(math.ceil(before / apart)), slice(math.ceil(before / step))
            band[..., blocks, :, columns].masked_fill_(off_end[:, blocks, :, columns], value)
        if after:
            blocks, columns = slice(-math.ceil(after / apart), None), slice(-math.ceil(after / step), None)
            band[..., blocks, :, columns].masked_fill_(off_end[:, blocks, :, columns], value)


def _stretches(queries: Tensor, depth: int, offsets: range, block: int) -> Iterator[Stretch]:
    """Covers the rows with whole blocks, then one shorter block, then a last row of some residues."""
    *batch, length, _ = queries.shape
    offsets = offsets if offsets.step > 0 else offsets[::-1]
    step, reach = offsets.step, offsets[-1] - offsets[0]
    rows, last_residues = divmod(length, step)
    blocks, last_block = divmod(rows, block)
    budget = max(step_elements(queries) // max(depth, 4), 2 * reach)
    start = 0
    for residues, count, height in ((step, blocks, block), (step, 1, last_block), (last_residues, 1, 1)):
        if residues * count * height:
            for entries in boxes(batch, budget // (count * height * step + reach)):
                for (cut,) in boxes((count,), budget // (height * step)):
                    first = start + cut.start * height * step
                    yield Stretch(entries, first, residues, cut.stop - cut.start, height, offsets)
            start += residues * count * height


def _in_order(band: Tensor, offsets: range) -> Tensor:
    return band if offsets.step > 0 else band.flip(-1)


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out = a @ b`, for a contiguous `out`."""
    if b.shape[-1] == 1:  # a matmul is slow with one column
        torch.linalg.vecdot(a, b.mT, out=out.squeeze(-1))
        return
    if batched_matmul.suits(a, b):
        batched_matmul.multiply(a, b, out)
        return
    if out.ndim > 3 and out.shape[-3] >= LONG_LANE:
        for lane in itertools.product(*map(range, out.shape[:-3])):
            _multiply(a[lane], b[lane], out[lane])
        return
    a, out = a.flatten(0, -3), out.flatten(0, -3)
    b = b.flatten(0, -3) if b.stride(-1) == 1 else b.mT.flatten(0, -3).mT  # a copy should not transpose
    pieces = round(a.shape[-1] / SUM_LENGTH)
    if pieces <= 1 or not out.is_cpu:
        torch.bmm(a, b, out=out)
        return
    for index, pair in enumerate(zip(a.chunk(pieces, -1), b.chunk(pieces, -2))):
        out.baddbmm_(*pair, beta=min(index, 1))


def scores(x: Tensor, y: Tensor, out: Tensor, offsets: range, edge: Edge) -> None:
    depth, scratch = x.shape[-1], x.new_empty(0, dtype=wide_dtype(x.dtype))
    for stretch in _stretches(x, depth, offsets, block_rows(len(offsets))):
        queries, windows, results = (
            stretch.blocks_of(x),
            stretch.read_windows(y, edge),
            stretch.blocks_of(out),
        )
        for box in stretch.steps(queries, depth):
            blocks, result = queries[box].to(scratch.dtype), results[box]
            if depth == 1:
                band = result if offsets.step > 0 else scratch.resize_(result.shape)
                torch.mul(blocks, windows[box].squeeze(-1).unfold(-1, len(offsets), 1), out=band)
            else:
                tiles = stretch.tiles_for(blocks, scratch)
                _multiply(blocks, windows[box].mT, tiles)
                band = stretch.band_of(tiles)
            if edge.kind == "fill":
                stretch.fill_off_end(band, box, y.shape[-2], edge.value)
            result.copy_(_in_order(band, offsets))


def _weight_tiles(
    stretch: Stretch, p: Tensor, depth: int, offsets: range, scratch: Tensor
) -> Iterator[tuple[Box, Tensor]]:
    """The steps of a stretch, with `p` laid out in tiles that are zero off the band."""
    weights = stretch.blocks_of(p)
    for index, box in enumerate(stretch.steps(weights, depth)):
        blocks = weights[box]
        tiles = stretch.tiles_for(blocks, scratch)
        if index == 0:
            tiles[..., : stretch.block].zero_()
            tiles[..., -stretch.block :].zero_()
        stretch.band_of(tiles).copy_(_in_order(blocks, offsets))
        yield box, tiles


def apply(p: Tensor, v: Tensor, out: Tensor, offsets: range, edge: Edge, accumulate: bool) -> None:
    depth = v.shape[-1]
    scratch, products = (p.new_empty(0, dtype=wide_dtype(p.dtype)) for _ in range(2))
    for stretch in _stretches(p, depth, offsets, block_rows(len(offsets))):
        windows, results = stretch.read_windows(v, edge), stretch.blocks_of(out)
        for box, tiles in _weight_tiles(stretch, p, depth, offsets, scratch):
            if edge.kind == "fill":
                stretch.fill_off_end(stretch.band_of(tiles), box, v.shape[-2], 0)
            result = results[box]
            in_place = not accumulate and result.dtype == tiles.dtype and result.is_contiguous()
            product = result if in_place else products.resize_(result.shape)
            _multiply(tiles, windows[box], product)
            if accumulate:
                result.add_(product)
            elif not in_place:
                result.copy_(product)


def spread(p: Tensor, x: Tensor, total: Tensor, offsets: range, edge: Edge) -> None:
    depth = x.shape[-1]
    scratch, products, key_rows = (total.new_empty(0) for _ in range(3))
    for stretch in _stretches(p, depth, offsets, block_rows(len(offsets))):
        queries = stretch.blocks_of(x)
        key_rows.resize_(*queries.shape[:-4], stretch.key_count, depth).zero_()
        windows = stretch.windows_of(key_rows)
        for box, tiles in _weight_tiles(stretch, p, depth, offsets, scratch):
            blocks, sums = queries[box].to(total.dtype), windows[box]
            # Windows overlap, but their pieces of one block's height do not.
            height = stretch.block if sums.shape[-3] > 1 else stretch.window
            for piece, weights in zip(sums.split(height, -2), tiles.mT.split(height, -2)):
                if batched_matmul.suits(weights, blocks):
                    batched_matmul.multiply(weights, blocks, piece, accumulates=True)
                else:
                    _multiply(weights, blocks, products.resize_(piece.shape))
                    piece.add_(products)
        add_rows(total[stretch.batch], stretch.first_key, key_rows, edge)

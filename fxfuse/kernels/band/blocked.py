"""The PyTorch path for evenly spaced offsets: batched matmuls on dense tiles, seen through a skewed view.

A tile pairs a block of B queries with the B + W - 1 keys that any of them reaches, and the band is the
W diagonals in the middle of it. With a step s between offsets, rows s apart form an undilated problem
of their own: a residue. Blocks and windows are views, `[..., residue, block, row, column]`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.band.design import STEPS_PER_PANEL, block_rows
from fxfuse.kernels.band.edges import Edge, add_rows, overhang, read_rows
from fxfuse.kernels.band.steps import Box, boxes, step_elements, working_dtype

SUM_LENGTH = 64  # a matmul adds in sequence, so longer sums would round worse than `torch.sum` does


class Panel(NamedTuple):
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
        rows = rows.to(working_dtype(rows))
        return self.windows_of(rows if rows.stride(-1) == 1 else rows.contiguous())

    def band_of(self, tiles: Tensor) -> Tensor:
        return tiles.as_strided(
            (*tiles.shape[:-1], len(self.offsets)), (*tiles.stride()[:-2], self.window + 1, 1)
        )

    def steps(self, blocks: Tensor, depth: int, scratch: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """Boxes of `blocks`, each with room for its tiles. Only what the caller writes there changes."""
        cost = self.block * (self.window + depth)
        if self.blocks * cost * 8 < step_elements(scratch):  # windows of several residues are copied
            cost += self.window * depth
            capacity = step_elements(scratch) // cost
        else:
            capacity = min(step_elements(scratch) // cost, self.blocks)
        for box in boxes(blocks.shape[:-2], capacity):
            yield box, scratch.resize_(*(cut.stop - cut.start for cut in box), self.block, self.window)

    def fill_off_end(self, tiles: Tensor, box: Box, keys: int, value: float) -> None:
        """Sets the columns of `tiles` whose keys do not exist."""
        *_, residues, blocks = box
        step, apart = self.offsets.step, self.offsets.step * self.block
        start = self.first_key + residues.start + blocks.start * apart
        count = (tiles.shape[-3] - 1) * apart + (self.window - 1) * step + tiles.shape[-4]
        before, after = overhang(start, count, keys)
        if not before and not after:
            return
        off_end = tiles.new_ones(count, dtype=torch.bool)
        off_end[before : count - after] = False
        off_end = off_end.as_strided((*tiles.shape[-4:-2], 1, self.window), (1, apart, 0, step))
        if before:
            near = slice(math.ceil(before / apart))
            tiles[..., near, :, :before].masked_fill_(off_end[:, near, :, :before], value)
        if after:
            near = slice(-math.ceil(after / apart), None)
            tiles[..., near, :, -after:].masked_fill_(off_end[:, near, :, -after:], value)


def _panels(queries: Tensor, depth: int, offsets: range, block: int) -> Iterator[Panel]:
    """Covers the rows with whole blocks, then one shorter block, then a last row of some residues."""
    *batch, length, _ = queries.shape
    offsets = offsets if offsets.step > 0 else offsets[::-1]
    step, reach = offsets.step, offsets[-1] - offsets[0]
    rows, last_residues = divmod(length, step)
    blocks, last_block = divmod(rows, block)
    budget = max(STEPS_PER_PANEL * step_elements(queries) // max(depth, 16) // 2, 2 * reach)
    start = 0
    for residues, count, height in ((step, blocks, block), (step, 1, last_block), (last_residues, 1, 1)):
        if residues * count * height:
            for entries in boxes(batch, budget // (count * height * step + reach)):
                for (cut,) in boxes((count,), budget // (height * step)):
                    first = start + cut.start * height * step
                    yield Panel(entries, first, residues, cut.stop - cut.start, height, offsets)
            start += residues * count * height


def _in_order(band: Tensor, offsets: range) -> Tensor:
    return band if offsets.step > 0 else band.flip(-1)


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    """`out = a @ b`, for operands with one batch axis and a contiguous `out`."""
    pieces = round(a.shape[-1] / SUM_LENGTH)
    if pieces <= 1 or not a.is_cpu:
        torch.bmm(a, b, out=out)
        return
    for index, pair in enumerate(zip(a.chunk(pieces, -1), b.chunk(pieces, -2))):
        out.baddbmm_(*pair, beta=min(index, 1))


def _stack(blocks: Tensor, like: Tensor) -> Tensor:
    return blocks.flatten(0, -3).to(like.dtype)


def scores(x: Tensor, y: Tensor, out: Tensor, offsets: range, edge: Edge) -> None:
    depth, scratch = x.shape[-1], x.new_empty(0, dtype=working_dtype(x))
    for panel in _panels(x, depth, offsets, block_rows(len(offsets))):
        queries, windows, results = panel.blocks_of(x), panel.read_windows(y, edge), panel.blocks_of(out)
        for box, tiles in panel.steps(queries, depth, scratch):
            if depth == 1:
                torch.mul(queries[box], windows[box].mT, out=tiles)
            else:
                _multiply(_stack(queries[box], tiles), windows[box].flatten(0, -3).mT, tiles.flatten(0, -3))
            if edge.kind == "fill":
                panel.fill_off_end(tiles, box, y.shape[-2], edge.value)
            results[box].copy_(_in_order(panel.band_of(tiles), offsets))


def _weight_tiles(
    panel: Panel, p: Tensor, depth: int, offsets: range, scratch: Tensor
) -> Iterator[tuple[Box, Tensor]]:
    """The steps of a panel, with `p` laid out in tiles that are zero off the band."""
    weights, zeroed = panel.blocks_of(p), False
    for box, tiles in panel.steps(weights, depth, scratch):
        if not zeroed:  # no later step is larger
            tiles.zero_()
            zeroed = True
        panel.band_of(tiles).copy_(_in_order(weights[box], offsets))
        yield box, tiles


def apply(p: Tensor, v: Tensor, out: Tensor, offsets: range, edge: Edge, accumulate: bool) -> None:
    depth = v.shape[-1]
    scratch, products = (p.new_empty(0, dtype=working_dtype(p)) for _ in range(2))
    for panel in _panels(p, depth, offsets, block_rows(len(offsets))):
        windows, results = panel.read_windows(v, edge), panel.blocks_of(out)
        for box, tiles in _weight_tiles(panel, p, depth, offsets, scratch):
            if edge.kind == "fill":
                panel.fill_off_end(tiles, box, v.shape[-2], 0)
            result = results[box]
            in_place = not accumulate and result.dtype == tiles.dtype and result.is_contiguous()
            product = result if in_place else products.resize_(result.shape)
            _multiply(tiles.flatten(0, -3), windows[box].flatten(0, -3), product.flatten(0, -3))
            if accumulate:
                result.add_(product)
            elif not in_place:
                result.copy_(product)


def spread(p: Tensor, x: Tensor, total: Tensor, offsets: range, edge: Edge) -> None:
    depth = x.shape[-1]
    scratch, products, key_rows = (total.new_empty(0) for _ in range(3))
    for panel in _panels(p, depth, offsets, 2 * block_rows(len(offsets))):
        queries = panel.blocks_of(x)
        key_rows.resize_(*queries.shape[:-4], panel.key_count, depth).zero_()
        windows = panel.windows_of(key_rows)
        for box, tiles in _weight_tiles(panel, p, depth, offsets, scratch):
            sums = windows[box]
            products.resize_(sums.shape)
            torch.bmm(tiles.flatten(0, -3).mT, _stack(queries[box], tiles), out=products.flatten(0, -3))
            # Windows overlap, but their pieces of one block's height do not.
            height = panel.block if sums.shape[-3] > 1 else panel.window
            for piece, product in zip(sums.split(height, -2), products.split(height, -2)):
                piece.add_(product)
        add_rows(total[panel.batch], panel.first_key, key_rows, edge)

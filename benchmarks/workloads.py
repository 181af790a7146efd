"""Each computation in the clear spelling that builds a huge temporary, with its inputs and least FLOPs.

A builder takes sizes, and makes its tensors on the default device in the default dtype.
"""

from __future__ import annotations

from functools import partial
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.case import Subject


def _normal(count: int, *shape: int, scale: float = 1.0) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape).mul_(scale) for _ in range(count))


def outer(length: int, depth: int, channels: int, features: int) -> Subject:
    def project_pairs(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(torch.einsum("bimc,bjme->bijce", a, b).flatten(3), weight, bias)

    weight = torch.randn(features, channels**2) / channels
    pairs_first = length**2 * channels**2 * (depth + features)
    weight_first = length * depth * channels * features * (channels + length)
    inputs = *_normal(2, 1, length, depth, channels), weight, torch.randn(features)
    return Subject(project_pairs, inputs, 2 * min(pairs_first, weight_first))


def band_loop(length: int, depth: int, radius: int) -> Subject:
    def diagonal_by_diagonal(x: Tensor, y: Tensor) -> Tensor:
        below = [F.pad((x[gap:] * y[:-gap]).sum(1), (gap, 0)) for gap in range(radius, 0, -1)]
        above = [F.pad((x[:-gap] * y[gap:]).sum(1), (0, gap)) for gap in range(1, radius + 1)]
        return torch.stack([*below, (x * y).sum(1), *above], 1)

    return Subject(diagonal_by_diagonal, _normal(2, length, depth), 2 * length * depth * (2 * radius + 1))


def band_strided(length: int, depth: int, width: int) -> Subject:
    count = length - width + 1

    def overlapping_rows(x: Tensor, y: Tensor) -> Tensor:
        return (x[:count].unsqueeze(1) * y.as_strided((count, width, depth), (depth, depth, 1))).sum(2)

    return Subject(overlapping_rows, _normal(2, length, depth), 2 * count * depth * width)


def band_gather(length: int, depth: int, radius: int) -> Subject:
    def from_all_pairs(x: Tensor, y: Tensor) -> Tensor:
        steps = partial(torch.arange, device=x.device)
        near = steps(length).unsqueeze(1) + steps(-radius, radius + 1)
        return torch.gather(x @ y.mT, 1, near.clamp(0, length - 1))

    return Subject(from_all_pairs, _normal(2, length, depth), 2 * length * depth * (2 * radius + 1))


def band_unfold(batch: int, length: int, depth: int, radius: int, dilation: int = 1) -> Subject:
    reach = radius * dilation

    def with_neighbours(x: Tensor, y: Tensor) -> Tensor:
        spans = F.pad(y, (0, 0, reach, reach)).unfold(1, 2 * reach + 1, 1)
        return torch.einsum("bnd,bndw->bnw", x, spans[..., ::dilation])

    flops = 2 * batch * length * depth * (2 * radius + 1)
    return Subject(with_neighbours, _normal(2, batch, length, depth), flops)


def band_apply(batch: int, length: int, depth: int, radius: int) -> Subject:
    width = 2 * radius + 1

    def mix_neighbours(weights: Tensor, values: Tensor) -> Tensor:
        spans = F.pad(values, (0, 0, radius, radius)).unfold(1, width, 1)
        return torch.matmul(spans, weights.unsqueeze(3)).squeeze(3)

    inputs = torch.randn(batch, length, width), torch.randn(batch, length, depth)
    return Subject(mix_neighbours, inputs, 2 * batch * length * depth * width)


def window_attention(heads: int, length: int, depth: int, radius: int) -> Subject:
    def masked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        index = torch.arange(length, device=q.device)
        hidden = (index.unsqueeze(1) - index).abs() > radius
        return torch.softmax((q @ k.mT / depth**0.5).masked_fill(hidden, -torch.inf), 3) @ v

    flops = 4 * heads * length * depth * min(2 * radius + 1, length)
    return Subject(masked, _normal(3, 1, heads, length, depth), flops)


def position_terms(q: Tensor, row_table: Tensor, column_table: Tensor) -> tuple[Tensor, Tensor]:
    """Each is `[batch, side, side, side]`: by the query's row and column, then the key's row or column."""
    grid = q.unflatten(1, row_table.shape[:2])
    return torch.einsum("nyxd,yad->nyxa", grid, row_table), torch.einsum("nyxd,xbd->nyxb", grid, column_table)


def _add_positions(scores: Tensor, q: Tensor, row_table: Tensor, column_table: Tensor) -> Tensor:
    rows, columns = position_terms(q, row_table, column_table)
    return (scores.view(*rows.shape, -1) + rows.unsqueeze(4) + columns.unsqueeze(3)).view(scores.shape)


def rel_pos_bias(batch: int, side: int, depth: int) -> Subject:
    tables = _normal(2, side, side, depth, scale=1 / depth)
    inputs = torch.randn(batch, side**2, side**2), torch.randn(batch, side**2, depth), *tables
    return Subject(_add_positions, inputs, 4 * batch * side**3 * depth)


def rel_pos_attention(batch: int, side: int, depth: int) -> Subject:
    def biased(q: Tensor, k: Tensor, v: Tensor, row_table: Tensor, column_table: Tensor) -> Tensor:
        return torch.softmax(_add_positions((q * depth**-0.5) @ k.mT, q, row_table, column_table), 2) @ v

    inputs = *_normal(3, batch, side**2, depth), *_normal(2, side, side, depth, scale=1 / depth)
    return Subject(biased, inputs, 4 * batch * side**3 * (side + 1) * depth)


def _uneven_lengths(count: int, longest: int) -> list[int]:
    """From half the longest up, in a scrambled order."""
    return [longest - 7919 * index % (longest // 2 + 1) for index in range(count)]


def segments(count: int, longest: int, width: int | None = None) -> Subject:
    def scale_each(packed: Tensor, weights: Tensor, lengths: Tensor) -> Tensor:
        spread = weights.repeat_interleave(lengths)
        return packed * (spread.unsqueeze(1) if width else spread)

    lengths = _uneven_lengths(count, longest)
    packed = torch.randn((sum(lengths), width) if width else (sum(lengths),))
    return Subject(scale_each, (packed, torch.randn(count), torch.tensor(lengths)), packed.numel())


def segments_in_place(count: int, longest: int, width: int) -> Subject:
    bounds = list(pairwise(accumulate(_uneven_lengths(count, longest), initial=0)))

    def scale_slices(packed: Tensor, weights: Tensor) -> Tensor:
        for index, (start, stop) in enumerate(bounds):
            packed[start:stop] *= weights[index]
        return packed

    packed = torch.randn(bounds[-1][1], width)
    signs = torch.randn(count).sign()  # the values keep their size over any number of calls
    return Subject(scale_slices, (packed, signs), packed.numel(), writes_inputs=True)


def matmul_chain(batch: int, length: int, depth: int) -> Subject:
    def left_to_right(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return (q @ k.mT / length) @ v

    return Subject(
        left_to_right, _normal(3, batch, length, depth), 4 * batch * length * min(depth, length) * depth
    )


def tensor_train(rows: int, mode: int, rank: int) -> Subject:
    def through_dense_weight(x: Tensor, first: Tensor, middle: Tensor, last: Tensor) -> Tensor:
        two = torch.einsum("upr,rvqs->uvpqs", first, middle)
        return F.linear(x, torch.einsum("uvpqs,swt->uvwpqt", two, last).reshape(mode**3, mode**3))

    shapes = (mode, mode, rank), (rank, mode, mode, rank), (rank, mode, mode)
    cores = (torch.randn(shape) * (mode * rank) ** -0.5 for shape in shapes)
    flops = 2 * rows * mode**4 * rank * (rank + 2)
    return Subject(through_dense_weight, (torch.randn(rows, mode**3), *cores), flops)


def broadcast_sum(batch: int, length: int, heads: int, depth: int) -> Subject:
    def multiply_and_sum(x: Tensor, y: Tensor) -> Tensor:
        return (x.unsqueeze(2) * y.unsqueeze(1)).sum(4)

    flops = 2 * batch * length**2 * heads * depth
    return Subject(multiply_and_sum, _normal(2, batch, length, heads, depth), flops)

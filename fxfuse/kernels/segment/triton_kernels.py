"""The Triton kernels. A program owns one tile of the packed tensor, whichever segments cross it.

An operand is a pointer and the strides of `[*batch, rows, columns]`. A partition is the offsets, and the
scales by which segment `s` starts at the first row with `row * row_scale >= offsets[s] * offset_scale`.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

FEW_SEGMENTS = tl.constexpr(4)  # in one tile; up to here a masked sum for each is cheaper than a scan


@triton.jit(do_not_specialize=["count", "size"])
def check_partition(
    bounds, stride, count, size, offsets, valid, ARE_LENGTHS: tl.constexpr, BLOCK: tl.constexpr
):
    """One program writes the offsets of `count` segments, and whether they rise from 0 to `size`."""
    segment = tl.arange(0, BLOCK).to(tl.int64)
    present = segment < count
    given = tl.load(bounds + segment * stride, present, other=0).to(tl.int64)
    if ARE_LENGTHS:
        stop = tl.cumsum(given, 0)
        start = stop - given
    else:
        stop = tl.load(bounds + (segment + 1) * stride, present, other=0).to(tl.int64)
        start = given
    wrong = (start > stop) | ((segment == 0) & (start != 0)) | ((segment == count - 1) & (stop != size))
    tl.store(valid, tl.max(wrong.to(tl.int32), 0) == 0)
    tl.store(offsets, 0)
    tl.store(offsets + segment + 1, stop, present)


@triton.jit(do_not_specialize=["count", "row_scale", "row_count"])
def scale_and_sum(
    source,
    weights,
    out,
    factor,
    sums,
    carries,
    offsets,
    count,
    offset_scale,
    row_scale,
    batch_shape,
    row_count,
    column_count,
    DIVIDE: tl.constexpr,
    SUM_COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Scales `source` by `weights` into `out`, and sums `source * factor` by segment; both are optional.

    A tile's share of its first segment goes to `carries`, unless no other tile is above or below it. Its
    other shares are added to `sums`, of which no element therefore has two writers.
    """
    partition = (offsets, offset_scale, row_scale)
    column_tiles = tl.cdiv(column_count, COLUMNS)
    row_tiles = tl.cdiv(row_count.to(tl.int64), ROWS).to(tl.int32)
    strip = tl.program_id(0) // column_tiles
    batch = (strip // row_tiles, batch_shape)
    row_tile = (strip % row_tiles).to(tl.int64)
    column_tile = (tl.program_id(0) % column_tiles).to(tl.int64)
    row = row_tile * ROWS + tl.arange(0, ROWS)[:, None]
    last_row = tl.minimum((row_tile + 1) * ROWS, row_count) - 1
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_columns = column < column_count if COLUMNS > 1 else tl.full((1, 1), 1, tl.int1)

    # Whole tiles get their own code: a mask on the rows keeps accesses along them from being wide.
    for CUT_SHORT in tl.static_range(2):
        if ((row_tile + 1) * ROWS > row_count).to(tl.int32) == CUT_SHORT:
            inside = in_columns & (row <= last_row) if CUT_SHORT else in_columns
            # The loads come first, to be in flight during the search.
            values = tl.load(_at(source, batch, row, column), inside, other=0).to(tl.float32)
            terms = values
            if factor is not None:
                terms *= tl.load(_at(factor, batch, row, column), inside, other=0).to(tl.float32)
            first, last = _segments_between(partition, count, row_tile * ROWS, last_row)

            if out is not None:
                if first == last:
                    weight = tl.load(_at(weights, batch, first, column), in_columns)
                    tl.store(_at(out, batch, row, column), _scaled(values, weight, DIVIDE), inside)
                else:
                    segment = _segment_of_each(partition, row, first, last)
                    gathered = tl.load(_at(weights, batch, segment, column), in_columns)
                    tl.store(_at(out, batch, row, column), _scaled(values, gathered, DIVIDE), inside)
            if sums is not None:
                if SUM_COLUMNS:
                    by_row = tl.sum(terms, 1, keep_dims=True)
                    place = (batch, column_tile + tl.zeros((1, 1), tl.int64), tl.full((1, 1), 1, tl.int1))
                else:
                    by_row = terms
                    place = (batch, column, in_columns)
                carry = (carries, row_tile, tl.where(row_tiles > 1, first, -1))
                _sum_segments(by_row, partition, row, last_row, first, last, sums, carry, place)


@triton.jit
def _at(operand, batch, row, column):
    pointer, strides = operand
    index, shape = batch
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        pointer += (index % shape[axis]).to(tl.int64) * strides[axis]
        index //= shape[axis]
    return pointer + row.to(tl.int64) * strides[len(shape)] + column * strides[len(shape) + 1]


@triton.jit
def _has_started(partition, segment, row):
    offsets, offset_scale, row_scale = partition
    return tl.load(offsets + segment) * offset_scale <= row * row_scale


@triton.jit
def _search(partition, row, segment, count):
    """Which of the `count` segments from `segment` on holds `row`. It stays among them for any offsets."""
    while count > 1:
        half = count // 2
        segment = tl.where(_has_started(partition, segment + half, row), segment + half, segment)
        count -= half
    return segment


@triton.jit
def _segments_between(partition, count, first_row, last_row):
    first = _search(partition, first_row, count * 0, count)
    last = first
    if _has_started(partition, first + 1, last_row):
        last = _search(partition, last_row, first, count - first)
    return first, last


@triton.jit
def _segment_of_each(partition, row, first, last):
    return _search(partition, row, first + tl.zeros(row.shape, tl.int32), last - first + 1)


@triton.jit
def _scaled(values, weight, DIVIDE: tl.constexpr):
    values, weight = tl.broadcast(values, weight.to(tl.float32))
    return tl.div_rn(values, weight) if DIVIDE else values * weight


@triton.jit
def _sum_segments(terms, partition, row, last_row, first, last, sums, carry, place):
    if last - first < FEW_SEGMENTS:
        each = first
        while each <= last:
            member = _has_started(partition, each, row) & ~_has_started(partition, each + 1, row)
            share = tl.sum(tl.where(member, terms, 0.0), 0, keep_dims=True)
            _deposit(share, each, each >= 0, sums, carry, place)
            each += 1
    else:
        segment = _segment_of_each(partition, row, first, last)
        _, running = tl.associative_scan((tl.broadcast_to(segment, terms.shape), terms), 0, _add_if_same)
        closes = (row == last_row) | ((row < last_row) & _has_started(partition, segment + 1, row + 1))
        _deposit(running, segment, closes, sums, carry, place)


@triton.jit
def _add_if_same(segment_before, sum_before, segment, term):
    return segment, tl.where(segment_before == segment, sum_before + term, term)


@triton.jit
def _deposit(share, segment, complete, sums, carry, place):
    batch, column, in_columns = place
    carries, row_tile, carried = carry
    to_carry = complete & (segment == carried) & in_columns
    tl.store(_at(carries, batch, row_tile + segment * 0, column), share, to_carry)
    to_sum = complete & (segment != carried) & in_columns
    total = _at(sums, batch, segment, column)
    tl.store(total, tl.load(total, to_sum) + share, to_sum)

"""The Triton kernels. A program owns one tile of the packed tensor, whichever segments cross it.

An operand is a pointer and the strides of `[*batch, rows, columns]`. A partition is the offsets, and the
scales by which segment `s` starts at the first row with `row * row_scale >= offsets[s] * offset_scale`.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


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
    STEP_ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Scales `source` by `weights` into `out`, and sums `source * factor` by segment; both are optional.

    A tile adds its share of its first segment to its own row of `carries`, unless no other tile is above or
    below it. It adds its other shares to `sums`, of which no element therefore has two writers.
    """
    partition = (offsets, offset_scale, row_scale)
    column_tiles = tl.cdiv(column_count, COLUMNS)
    row_tiles = tl.cdiv(row_count.to(tl.int64), ROWS).to(tl.int32)
    strip = tl.program_id(0) // column_tiles
    batch = (strip // row_tiles, batch_shape)
    row_tile = (strip % row_tiles).to(tl.int64)
    column_tile = (tl.program_id(0) % column_tiles).to(tl.int64)
    start = row_tile * ROWS
    stop = tl.minimum(start + ROWS, row_count)
    column = column_tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_columns = column < column_count if COLUMNS > 1 else tl.full((1, 1), 1, tl.int1)

    # Loaded before the search to hide its latency; if the tile is not uniform, this only warms the cache.
    whole = stop == start + ROWS
    rows = start + tl.arange(0, ROWS)[:, None]
    in_tile = tl.where(whole, in_columns, False)  # with `&`, the interpreter gives integers
    values = _load(source, batch, rows, column, in_tile)
    factors = _load(factor, batch, rows, column, in_tile)
    first, last = _segments_between(partition, count, start, stop - 1)
    if sums is not None:
        slot = (column_tile + tl.zeros((1, 1), tl.int64)) if SUM_COLUMNS else column
        in_slots = tl.full((1, 1), 1, tl.int1) if SUM_COLUMNS else in_columns
        carry = (_at(carries, batch, row_tile, slot), tl.where(row_tiles > 1, first, -1))

    if whole & (first == last):
        if out is not None:
            weight = _load(weights, batch, first, column, in_columns)
            tl.store(_at(out, batch, rows, column), _scaled(values, weight, DIVIDE), in_columns)
        if sums is not None:
            share = tl.sum(_terms(values, factors, SUM_COLUMNS), 0, keep_dims=True)
            _deposit(share, first, _at(sums, batch, first, slot), carry, in_slots)
    else:
        # Searching for each row takes many registers, so a few rows at a time.
        while start < stop:
            row = start + tl.arange(0, STEP_ROWS)[:, None]
            inside = (row < stop) & in_columns
            some_values = _load(source, batch, row, column, inside)
            some_factors = _load(factor, batch, row, column, inside)
            segment = _search(partition, row, first + tl.zeros(row.shape, tl.int32), last - first + 1)
            start = tl.minimum(start + STEP_ROWS, stop)
            if out is not None:
                gathered = _load(weights, batch, segment, column, in_columns)
                tl.store(_at(out, batch, row, column), _scaled(some_values, gathered, DIVIDE), inside)
            if sums is not None:
                terms = _terms(some_values, some_factors, SUM_COLUMNS)
                _, running = tl.associative_scan(
                    (tl.broadcast_to(segment, terms.shape), terms), 0, _add_if_same
                )
                closes = (row == start - 1) | ((row < stop) & _has_started(partition, segment + 1, row + 1))
                _deposit(running, segment, _at(sums, batch, segment, slot), carry, closes & in_slots)
                tl.debug_barrier()  # another thread may add to the same sum in the next step


@triton.jit
def _at(operand, batch, row, column):
    pointer, strides = operand
    index, shape = batch
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        pointer += (index % shape[axis]).to(tl.int64) * strides[axis]
        index //= shape[axis]
    return pointer + row.to(tl.int64) * strides[len(shape)] + column * strides[len(shape) + 1]


@triton.jit
def _load(operand, batch, row, column, mask):
    """An operand that was left out is all ones."""
    if operand is None:
        values = tl.full((1, 1), 1, tl.float32)
    else:
        values = tl.load(_at(operand, batch, row, column), mask, other=0)
    return values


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
def _scaled(values, weight, DIVIDE: tl.constexpr):
    values, weight = tl.broadcast(values.to(tl.float32), weight.to(tl.float32))
    return tl.div_rn(values, weight) if DIVIDE else values * weight


@triton.jit
def _terms(values, factors, SUM_COLUMNS: tl.constexpr):
    terms = values.to(tl.float32) * factors.to(tl.float32)
    return tl.sum(terms, 1, keep_dims=True) if SUM_COLUMNS else terms


@triton.jit
def _add_if_same(segment_before, sum_before, segment, term):
    return segment, tl.where(segment_before == segment, sum_before + term, term)


@triton.jit
def _deposit(share, segment, segment_sum, carry, mask):
    carried_sum, carried_segment = carry
    total = tl.where(segment == carried_segment, carried_sum, segment_sum)
    tl.store(total, tl.load(total, mask) + share, mask)

"""Moves and multiplies tiles inside the Triton kernels.

An operand is a pointer and its strides along batch, heads and rows. `head` is a batch entry and a head, and
`rows` are indices and whether each exists. A tile is a tuple of one or two pieces side by side, so that a
head of size 80 costs 64 + 16 columns and not 128.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def, assignment"

import math

import triton
import triton.language as tl


@triton.constexpr_function
def _columns_of(depth, piece):
    """The width of a piece, or 0 if there is no second one."""
    whole = max(1 << (depth - 1).bit_length(), 16)
    rest = max(1 << (depth - whole // 2 - 1).bit_length(), 16)
    return ((whole // 2, rest) if rest < whole // 2 else (whole, 0))[piece]


@triton.constexpr_function
def _alignment_of(depth):
    """What `as_operand` makes every stride a multiple of."""
    return math.gcd(depth, 8)


@triton.jit
def row_starts(operand, head, rows, DEPTH: tl.constexpr):
    pointer, batch_stride, head_stride, row_stride = operand
    offset = head[0].to(tl.int64) * batch_stride + head[1].to(tl.int64) * head_stride
    offset += rows[0].to(tl.int64) * row_stride
    if _alignment_of(DEPTH) > 1:
        offset = tl.multiple_of(offset, _alignment_of(DEPTH))
    return pointer + offset


@triton.jit
def _piece(operand, head, rows, DEPTH: tl.constexpr, PIECE: tl.constexpr):
    """Its addresses and mask."""
    columns = PIECE * _columns_of(DEPTH, 0) + tl.arange(0, _columns_of(DEPTH, PIECE))[None, :]
    return row_starts(operand, head, rows, DEPTH)[:, None] + columns, rows[1][:, None] & (columns < DEPTH)


@triton.jit
def load(operand, head, rows, DEPTH: tl.constexpr):
    tile = ()
    for piece in tl.static_range(2):
        if _columns_of(DEPTH, piece):
            addresses, inside = _piece(operand, head, rows, DEPTH, piece)
            tile += (tl.load(addresses, inside, other=0),)
    return tile


@triton.jit
def store(operand, head, rows, tile, factor, DEPTH: tl.constexpr):
    for piece in tl.static_range(len(tile)):
        addresses, inside = _piece(operand, head, rows, DEPTH, piece)
        tl.store(addresses, tile[piece] * factor, inside)


@triton.jit
def zeros(ROWS: tl.constexpr, DEPTH: tl.constexpr):
    tile = ()
    for piece in tl.static_range(2):
        if _columns_of(DEPTH, piece):
            tile += (tl.zeros((ROWS, _columns_of(DEPTH, piece)), tl.float32),)
    return tile


@triton.jit
def scaled(tile, factor):
    result = ()
    for piece in tl.static_range(len(tile)):
        result += (tile[piece] * factor,)
    return result


@triton.jit
def all_products(x, y, PRECISION: tl.constexpr):
    """`x @ y.T`."""
    total = tl.dot(x[0], tl.trans(y[0]), input_precision=PRECISION)
    if len(x) > 1:
        total = tl.dot(x[1], tl.trans(y[1]), total, input_precision=PRECISION)
    return total


@triton.jit
def plus_weighted(total, weights, tile, PRECISION: tl.constexpr):
    """`total + weights @ tile`."""
    weights = weights.to(tile[0].dtype)
    result = ()
    for piece in tl.static_range(len(tile)):
        result += (tl.dot(weights, tile[piece], total[piece], input_precision=PRECISION),)
    return result

"""The Triton kernels of `rel_pos_bias`. A tile is QUERIES by DOWN rows of the grid by all its columns.

An operand is a pointer and the strides of `[B, H, N, last axis]`.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _at(operand, query, last):
    pointer, strides = operand
    start = query[0] * strides[0] + query[1] * strides[1] + query[2] * strides[2]
    return pointer + start + last.to(tl.int64) * strides[3]


@triton.jit
def _queries(block, heads, queries, QUERIES: tl.constexpr):
    """Batch entry, head and position; and which of them exist."""
    blocks = tl.cdiv(queries, QUERIES)
    flat_head = (block // blocks).to(tl.int64)
    position = (block % blocks).to(tl.int64) * QUERIES + tl.arange(0, QUERIES)[:, None, None]
    return (flat_head // heads, flat_head % heads, position), position < queries


@triton.jit(do_not_specialize=["queries", "height"])
def add_terms(
    scores,
    rows,
    columns,
    out,
    heads,
    queries,
    height,
    width,
    QUERIES: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
):
    patches = tl.cdiv(height, DOWN)
    query, present = _queries(tl.program_id(0) // patches, heads, queries, QUERIES)
    row = tl.program_id(0) % patches * DOWN + tl.arange(0, DOWN)[None, :, None]
    column = tl.arange(0, ACROSS)[None, None, :]
    in_rows, in_columns = present & (row < height), present & (column < width)
    total = tl.load(_at(scores, query, row * width + column), in_rows & in_columns).to(tl.float32)
    total += tl.load(_at(rows, query, row), in_rows).to(tl.float32)
    total += tl.load(_at(columns, query, column), in_columns).to(tl.float32)
    tl.store(_at(out, query, row * width + column), total, in_rows & in_columns)


@triton.jit(do_not_specialize=["queries", "height"])
def sum_terms(
    grad,
    grad_rows,
    grad_columns,
    heads,
    queries,
    height,
    width,
    QUERIES: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
):
    query, present = _queries(tl.program_id(0), heads, queries, QUERIES)
    column = tl.arange(0, ACROSS)[None, None, :]
    in_columns = present & (column < width)
    by_column = tl.zeros((QUERIES, DOWN, ACROSS), tl.float32)
    for top in range(0, height, DOWN):
        row = top + tl.arange(0, DOWN)[None, :, None]
        in_rows = present & (row < height)
        tile = tl.load(_at(grad, query, row * width + column), in_rows & in_columns, other=0).to(tl.float32)
        tl.store(_at(grad_rows, query, row), tl.sum(tile, 2, keep_dims=True), in_rows)
        by_column += tile
    tl.store(_at(grad_columns, query, column), tl.sum(by_column, 1, keep_dims=True), in_columns)

"""The Triton kernels of `rel_pos_attention`. A program owns OWN rows, and meets STEP others at a time.

A tile of keys is a patch of the grid, ACROSS columns wide. On the way down a strip of patches the column term
stays the same, and the row term is one number for each query and row.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from fxfuse.kernels.attention import triton_flash as flash
from fxfuse.kernels.attention import triton_tiles as tiles
from fxfuse.kernels.attention.triton_flash import INFINITY

VARY_WITH_LENGTH = ["height", "queries"]


@triton.jit
def _queries(start, queries, SIZE: tl.constexpr):
    index = start + tl.arange(0, SIZE)
    return index, index < queries


@triton.jit
def _patch(top, left, height, width, SIZE: tl.constexpr, ACROSS: tl.constexpr):
    row, column = top + tl.arange(0, SIZE) // ACROSS, left + tl.arange(0, SIZE) % ACROSS
    return row * width + column, (row < height) & (column < width)


@triton.jit
def _term_tile(term, head, own, start, size, COUNT: tl.constexpr):
    """The addresses and mask of COUNT terms for each query."""
    index = start + tl.arange(0, COUNT)[None, :]
    return tiles.row_starts(term, head, own, 1)[:, None] + index, own[1][:, None] & (index < size)


@triton.jit
def _terms(term, head, own, start, size, COUNT: tl.constexpr):
    """They are -inf off the grid, so that the logits need no mask."""
    addresses, inside = _term_tile(term, head, own, start, size, COUNT)
    return tl.load(addresses, inside, other=-INFINITY).to(tl.float32)


@triton.jit
def _column_bias(columns, head, own, left, width, SIZE: tl.constexpr, ACROSS: tl.constexpr):
    terms = _terms(columns, head, own, left, width, ACROSS)[:, None, :]
    return tl.broadcast_to(terms, (terms.shape[0], SIZE // ACROSS, ACROSS)).reshape(terms.shape[0], SIZE)


@triton.jit
def _with_rows(bias, rows, head, own, top, height, ACROSS: tl.constexpr):
    if bias.shape[1] == ACROSS:  # the patch is one row
        term = tl.load(tiles.row_starts(rows, head, own, 1) + top, own[1], other=0).to(tl.float32)
        bias += term[:, None]
    else:
        terms = _terms(rows, head, own, top, height, bias.shape[1] // ACROSS)[:, :, None]
        bias += tl.broadcast_to(terms, (terms.shape[0], terms.shape[1], ACROSS)).reshape(bias.shape)
    return bias


@triton.jit(do_not_specialize=VARY_WITH_LENGTH)
def rel_pos_forward(
    q,
    k,
    v,
    rows,
    columns,
    out,
    log_sum,
    height,
    width,
    heads,
    queries,
    scale,
    ACROSS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    block, head = flash.own_block(tl.cdiv(queries, OWN), heads)
    own, key_head = _queries(block * OWN, queries, OWN), (head[0], head[1] // GROUP)
    query_tile = tiles.load(q, head, own, DEPTH)
    state = flash.start_softmax(OWN, VALUE_DEPTH)
    for left in range(0, width, ACROSS):
        column_bias = _column_bias(columns, head, own, left, width, STEP, ACROSS)
        for top in range(0, height, STEP // ACROSS):
            met = _patch(top, left, height, width, STEP, ACROSS)
            bias = _with_rows(column_bias, rows, head, own, top, height, ACROSS)
            key_tile, values = tiles.load(k, key_head, met, DEPTH), tiles.load(v, key_head, met, VALUE_DEPTH)
            logits = flash.logits_of(query_tile, key_tile, scale, bias, PRECISION)
            state = flash.softmax_step(state, logits, values, PRECISION)
    flash.finish_softmax(
        state, out, log_sum, head, flash.line_of(head, heads, queries), own, VALUE_DEPTH, True
    )


@triton.jit(do_not_specialize=VARY_WITH_LENGTH)
def rel_pos_query_gradients(
    q,
    k,
    v,
    rows,
    columns,
    saved,
    grad_q,
    grad_rows,
    grad_columns,
    MANY_STRIPS: tl.constexpr,
    height,
    width,
    heads,
    queries,
    scale,
    ACROSS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """With MANY_STRIPS, `grad_rows` starts as fp32 zeros. Only one thread ever adds to an element of it."""
    DOWN: tl.constexpr = STEP // ACROSS
    block, head = flash.own_block(tl.cdiv(queries, OWN), heads)
    own, key_head = _queries(block * OWN, queries, OWN), (head[0], head[1] // GROUP)
    query_tile = tiles.load(q, head, own, DEPTH)
    state = flash.start_query_gradient(
        saved, head, flash.line_of(head, heads, queries), own, VALUE_DEPTH, True
    )
    total = tiles.zeros(OWN, DEPTH)
    for left in range(0, width, ACROSS):
        column_bias = _column_bias(columns, head, own, left, width, STEP, ACROSS)
        by_column = tl.zeros((OWN, STEP), tl.float32)
        for top in range(0, height, DOWN):
            met = _patch(top, left, height, width, STEP, ACROSS)
            bias = _with_rows(column_bias, rows, head, own, top, height, ACROSS)
            key_tile, values = tiles.load(k, key_head, met, DEPTH), tiles.load(v, key_head, met, VALUE_DEPTH)
            logits = flash.logits_of(query_tile, key_tile, scale, bias, PRECISION)
            grad_logits = flash.logit_gradients(state, logits, values, PRECISION)
            total = tiles.plus_weighted(total, grad_logits, key_tile, PRECISION)
            by_column += grad_logits
            by_row = tl.sum(grad_logits.reshape(OWN, DOWN, ACROSS), 2)
            addresses, inside = _term_tile(grad_rows, head, own, top, height, DOWN)
            if MANY_STRIPS:
                tl.atomic_add(addresses, by_row, inside, sem="relaxed")
            else:
                tl.store(addresses, by_row, inside)
        column_addresses, in_strip = _term_tile(grad_columns, head, own, left, width, ACROSS)
        tl.store(column_addresses, tl.sum(by_column.reshape(OWN, DOWN, ACROSS), 1), in_strip)
    tiles.store(grad_q, head, own, total, scale, DEPTH)


@triton.jit(do_not_specialize=VARY_WITH_LENGTH)
def rel_pos_key_gradients(
    q,
    k,
    v,
    rows,
    columns,
    saved,
    grad_k,
    grad_v,
    height,
    width,
    heads,
    queries,
    scale,
    ACROSS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    strips = tl.cdiv(width, ACROSS)
    block, key_head = flash.own_block(strips * tl.cdiv(height, OWN // ACROSS), heads // GROUP)
    top, left = block // strips * (OWN // ACROSS), block % strips * ACROSS
    own = _patch(top, left, height, width, OWN, ACROSS)
    key_tile, values = tiles.load(k, key_head, own, DEPTH), tiles.load(v, key_head, own, VALUE_DEPTH)
    sums = (tiles.zeros(OWN, DEPTH), tiles.zeros(OWN, VALUE_DEPTH))
    for turn in range(tl.cdiv(queries, STEP) * GROUP):
        head = flash.query_head(key_head, turn, GROUP)
        met, line = _queries(turn // GROUP * STEP, queries, STEP), flash.line_of(head, heads, queries)
        column_bias = _column_bias(columns, head, met, left, width, OWN, ACROSS)
        bias = _with_rows(column_bias, rows, head, met, top, height, ACROSS)
        query_tile = tiles.load(q, head, met, DEPTH)
        logits = flash.logits_of(key_tile, query_tile, scale, tl.trans(bias), PRECISION)
        sums = flash.key_gradient_step(
            sums, logits, query_tile, values, saved, head, line, met, VALUE_DEPTH, True, PRECISION
        )
    tiles.store(grad_k, key_head, own, sums[0], scale, DEPTH)
    tiles.store(grad_v, key_head, own, sums[1], 1.0, VALUE_DEPTH)

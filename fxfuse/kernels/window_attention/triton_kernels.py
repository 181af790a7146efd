"""The Triton kernels. A program owns OWN queries or keys, and walks the other side's reach STEP at a time.

Positions that are equal modulo the dilation form a strand, and one strand of queries meets one of keys in an
undilated window. Position p meets `p + first + dilation * w` for w below `width`. `padding` holds what to
add to the logits of each key.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from fxfuse.kernels.attention import triton_flash as flash
from fxfuse.kernels.attention import triton_tiles as tiles
from fxfuse.kernels.attention.triton_flash import INFINITY

VARY_WITH_LENGTH = ["padding_batch_stride", "padding_head_stride", "first", "width", "queries", "keys"]


@triton.jit
def _place(length, other_length, first, width, dilation, heads, OWN: tl.constexpr):
    """This program's head and rows, and the range of the other side's strand that they reach."""
    blocks = tl.cdiv(tl.cdiv(length, dilation), OWN)
    block, head = flash.own_block(blocks * tl.minimum(dilation, length), heads)
    strand, start = block // blocks, block % blocks * OWN
    count = tl.cdiv(length - strand, dilation)
    rows = _rows((strand, dilation, count), start, OWN)

    met = strand + first
    lead = tl.where(met >= 0, tl.abs(met) // dilation, -tl.cdiv(tl.abs(met), dilation))  # rounds down
    other_strand = met - lead * dilation
    other_count = tl.cdiv(other_length - other_strand, dilation)
    stop = tl.minimum(tl.minimum(start + OWN, count) + lead + width - 1, other_count)
    return head, rows, (other_strand, dilation, other_count), start + lead, stop


@triton.jit
def _rows(strand, start, SIZE: tl.constexpr):
    origin, dilation, count = strand
    along = start + tl.arange(0, SIZE)
    return origin + along * dilation, along < count


@triton.jit
def _padding_term(padding, batch_stride, head_stride, head, keys):
    return tl.load(tiles.row_starts((padding, batch_stride, head_stride, 1), head, keys, 1), keys[1], other=0)


@triton.jit
def _hidden(logits, term):
    """A padded key may be NaN, which adding its term of -inf would not hide."""
    return tl.where(term < 0, term, logits)


@triton.jit
def _in_window(logits, start, low, width, strand):
    """Masks a tile, but only if it lies on an edge. The first row's window starts at `low`."""
    stop = tl.minimum(low + width, strand[2])
    on_edge = (start < low + logits.shape[0] - 1) | (start + logits.shape[1] > stop)
    masked = logits
    if on_edge:
        lows = low + tl.arange(0, logits.shape[0])[:, None]
        counts = tl.maximum(tl.minimum(width, strand[2] - lows), 0).to(tl.uint32)
        steps = (start - lows + tl.arange(0, logits.shape[1])[None, :]).to(tl.uint32)  # huge if negative
        masked = tl.where(steps < counts, logits, -INFINITY)
    # This is free, and shows the compiler that one dot feeds the next, so the tile stays in registers.
    return tl.where(on_edge, masked, logits)


@triton.jit(do_not_specialize=VARY_WITH_LENGTH)
def window_forward(
    q,
    k,
    v,
    out,
    log_sum,
    padding,
    padding_batch_stride,
    padding_head_stride,
    first,
    width,
    dilation,
    heads,
    queries,
    keys,
    scale,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head, rows, strand, low, stop = _place(queries, keys, first, width, dilation, heads, OWN)
    key_head = (head[0], head[1] // GROUP)
    query_tile = tiles.load(q, head, rows, DEPTH)
    state = flash.start_softmax(OWN, VALUE_DEPTH)
    for start in range(tl.maximum(low, 0), stop, STEP):
        met = _rows(strand, start, STEP)
        logits = flash.logits_of(query_tile, tiles.load(k, key_head, met, DEPTH), scale, 0.0, PRECISION)
        if padding is not None:
            term = _padding_term(padding, padding_batch_stride, padding_head_stride, head, met)[None, :]
            logits = _hidden(logits, term)
        logits = _in_window(logits, start, low, width, strand)
        state = flash.softmax_step(state, logits, tiles.load(v, key_head, met, VALUE_DEPTH), PRECISION)
    flash.finish_softmax(
        state, out, log_sum, head, flash.line_of(head, heads, queries), rows, VALUE_DEPTH, False
    )


@triton.jit(do_not_specialize=VARY_WITH_LENGTH)
def window_query_gradient(
    q,
    k,
    v,
    saved,
    grad_q,
    padding,
    padding_batch_stride,
    padding_head_stride,
    first,
    width,
    dilation,
    heads,
    queries,
    keys,
    scale,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    head, rows, strand, low, stop = _place(queries, keys, first, width, dilation, heads, OWN)
    key_head = (head[0], head[1] // GROUP)
    query_tile = tiles.load(q, head, rows, DEPTH)
    state = flash.start_query_gradient(
        saved, head, flash.line_of(head, heads, queries), rows, VALUE_DEPTH, False
    )
    total = tiles.zeros(OWN, DEPTH)
    for start in range(tl.maximum(low, 0), stop, STEP):
        met = _rows(strand, start, STEP)
        key_tile, values = tiles.load(k, key_head, met, DEPTH), tiles.load(v, key_head, met, VALUE_DEPTH)
        logits = flash.logits_of(query_tile, key_tile, scale, 0.0, PRECISION)
        if padding is not None:
            term = _padding_term(padding, padding_batch_stride, padding_head_stride, head, met)[None, :]
            logits = _hidden(logits, term)
        logits = _in_window(logits, start, low, width, strand)
        grad_logits = flash.logit_gradients(state, logits, values, PRECISION)
        total = tiles.plus_weighted(total, grad_logits, key_tile, PRECISION)
    tiles.store(grad_q, head, rows, total, scale, DEPTH)


@triton.jit(do_not_specialize=VARY_WITH_LENGTH)
def window_key_gradients(
    q,
    k,
    v,
    saved,
    grad_k,
    grad_v,
    padding,
    padding_batch_stride,
    padding_head_stride,
    first,
    width,
    dilation,
    heads,
    queries,
    keys,
    scale,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
    VALUE_DEPTH: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
    PRECISION: tl.constexpr,
):
    last = first + dilation * (width - 1)
    key_head, rows, strand, low, stop = _place(keys, queries, -last, width, dilation, heads // GROUP, OWN)
    key_tile, values = tiles.load(k, key_head, rows, DEPTH), tiles.load(v, key_head, rows, VALUE_DEPTH)
    sums = (tiles.zeros(OWN, DEPTH), tiles.zeros(OWN, VALUE_DEPTH))
    for turn in range(tl.cdiv(stop - tl.maximum(low, 0), STEP) * GROUP):
        start, head = tl.maximum(low, 0) + turn // GROUP * STEP, flash.query_head(key_head, turn, GROUP)
        met, line = _rows(strand, start, STEP), flash.line_of(head, heads, queries)
        query_tile = tiles.load(q, head, met, DEPTH)
        logits = flash.logits_of(key_tile, query_tile, scale, 0.0, PRECISION)
        if padding is not None:
            term = _padding_term(padding, padding_batch_stride, padding_head_stride, head, rows)[:, None]
            logits = _hidden(logits, term)
        logits = _in_window(logits, start, low, width, strand)
        sums = flash.key_gradient_step(
            sums, logits, query_tile, values, saved, head, line, met, VALUE_DEPTH, False, PRECISION
        )
    tiles.store(grad_k, key_head, rows, sums[0], scale, DEPTH)
    tiles.store(grad_v, key_head, rows, sums[1], 1.0, VALUE_DEPTH)

"""The steps of flash attention, for kernels that bring their own tiles of keys and their own logits.

The backward pass is two kernels, one by queries and then one by keys, so that no gradient has two writers.
`line` is the offset of a head in a contiguous tensor with one number to a query.

A logit is rounded once, as in eager, and its row's maximum is subtracted before anything else is done to it.
Beside a mask of -1e10, any other order leaves a residue of hundreds in the exponent. With SPLIT, `log_sum`
holds the maximum and the log of the sum under it apart, since adding them would lose the second.
"""

# ruff: noqa: ANN001, ANN201, ANN202
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from fxfuse.kernels.attention import triton_tiles as tiles

INFINITY = tl.constexpr(float("inf"))


@triton.jit
def own_block(blocks, heads):
    """Which of a head's `blocks` this program owns, and of which head."""
    flat_head = tl.program_id(0) // blocks
    return tl.program_id(0) % blocks, (flat_head // heads, flat_head % heads)


@triton.jit
def query_head(key_head, turn, GROUP: tl.constexpr):
    """The query heads that read a key head take turns."""
    return key_head[0], key_head[1] * GROUP + turn % GROUP


@triton.jit
def line_of(head, heads, queries):
    return (head[0].to(tl.int64) * heads + head[1]) * queries


@triton.jit
def start_softmax(ROWS: tl.constexpr, VALUE_DEPTH: tl.constexpr):
    """The largest logit so far, the sum of the weights under it, and that of the weighted values."""
    top = tl.full((ROWS,), -INFINITY, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tiles.zeros(ROWS, VALUE_DEPTH)


@triton.jit
def logits_of(x, y, scale, bias, PRECISION: tl.constexpr):
    """An explicit multiply-add, so that the compiler fuses none into a later subtraction."""
    products = tiles.all_products(x, y, PRECISION)
    return tl.fma(products, tl.full(products.shape, scale, tl.float32), bias + tl.zeros_like(products))


@triton.jit
def softmax_step(state, logits, values, PRECISION: tl.constexpr):
    old_top, mass, total = state
    top = tl.maximum(old_top, tl.max(logits, 1))
    finite_top = tl.where(top == -INFINITY, 0.0, top)
    weights, decay = tl.exp(logits - finite_top[:, None]), tl.exp(old_top - finite_top)
    total = tiles.plus_weighted(tiles.scaled(total, decay[:, None]), weights, values, PRECISION)
    return top, mass * decay + tl.sum(weights, 1), total


@triton.jit
def finish_softmax(state, out, log_sum, head, line, rows, VALUE_DEPTH: tl.constexpr, SPLIT: tl.constexpr):
    """A query that saw no key gets zeros, and a log-sum-exp of +inf."""
    top, mass, total = state
    blind = mass == 0
    top, mass = tl.where(blind, INFINITY, top), tl.where(blind, 1.0, mass)
    tiles.store(out, head, rows, total, (1 / mass)[:, None], VALUE_DEPTH)
    if SPLIT:
        tl.store(log_sum + 2 * (line + rows[0]), top, rows[1])
        tl.store(log_sum + 2 * (line + rows[0]) + 1, tl.log(mass), rows[1])
    else:
        tl.store(log_sum + line + rows[0], top + tl.log(mass), rows[1])


@triton.jit
def _load_log_sum(log_sum, line, rows, SPLIT: tl.constexpr):
    """In two parts."""
    first = log_sum + (2 if SPLIT else 1) * (line + rows[0])
    rest = tl.load(first + 1, rows[1], other=0) if SPLIT else tl.zeros(rows[0].shape, tl.float32)
    return tl.load(first, rows[1], other=0), rest


@triton.jit
def _weights(logits, top, rest):
    """A huge logit may round otherwise than in the forward pass, but no weight is above 1."""
    return tl.exp(tl.minimum(logits - top, 0.0, tl.PropagateNan.ALL) - rest)


@triton.jit
def start_query_gradient(saved, head, line, rows, VALUE_DEPTH: tl.constexpr, SPLIT: tl.constexpr):
    """What `logit_gradients` needs of its queries. It leaves `grad . out` for the keys' kernel."""
    grad, out, log_sum, deltas = saved
    grad_tile = tiles.load(grad, head, rows, VALUE_DEPTH)
    out_tile = tiles.load(out, head, rows, VALUE_DEPTH)
    delta = tl.zeros(rows[0].shape, tl.float32)
    for piece in tl.static_range(len(grad_tile)):
        delta += tl.sum(grad_tile[piece].to(tl.float32) * out_tile[piece].to(tl.float32), 1)
    tl.store(deltas + line + rows[0], delta, rows[1])
    return grad_tile, _load_log_sum(log_sum, line, rows, SPLIT), delta


@triton.jit
def logit_gradients(state, logits, values, PRECISION: tl.constexpr):
    grad_tile, log_sum, delta = state
    weights = _weights(logits, log_sum[0][:, None], log_sum[1][:, None])
    return weights * (tiles.all_products(grad_tile, values, PRECISION) - delta[:, None])


@triton.jit
def key_gradient_step(
    sums,
    logits,
    query_tile,
    values,
    saved,
    head,
    line,
    rows,
    VALUE_DEPTH: tl.constexpr,
    SPLIT: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Adds the share of some queries to the gradients of k and v. These logits are keys by queries."""
    grad, _, log_sum, deltas = saved
    grad_tile = tiles.load(grad, head, rows, VALUE_DEPTH)
    top, rest = _load_log_sum(log_sum, line, rows, SPLIT)
    weights = _weights(logits, top[None, :], rest[None, :])
    sum_v = tiles.plus_weighted(sums[1], weights, grad_tile, PRECISION)
    delta = tl.load(deltas + line + rows[0], rows[1], other=0)
    grad_logits = weights * (tiles.all_products(values, grad_tile, PRECISION) - delta[None, :])
    return tiles.plus_weighted(sums[0], grad_logits, query_tile, PRECISION), sum_v

"""Turns `band_scores`, a softmax over the band and `band_apply` into one `window_attention`."""

from __future__ import annotations

from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.sizes import Size
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.kernels.attention.design import head_obstacle
from fxfuse.kernels.window_attention.design import implementation
from fxfuse.kernels.window_attention.op import window_attention
from fxfuse.passes.algebra.paths import paths_of
from fxfuse.passes.algebra.readers import keepers_of
from fxfuse.passes.algebra.sources import holds
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.labeled import Labeled
from fxfuse.passes.lift.reader import producer
from fxfuse.passes.rules.band.logits import Logits, logits_of, offsets_of
from fxfuse.passes.site import Decline, Proposal, Site, describe
from fxfuse.planner.cost import Cost, holding

_SOFTMAXES = ("softmax", "_softmax", "special_softmax")


def band_attention(site: Site) -> Proposal | None:
    apply = site.ops[-1]
    if (
        apply.name != "fxfuse::band_apply"
        or 0 in site.value.shape
        or not (offsets := offsets_of(site, apply))
    ):
        return None
    root = site.root()
    *batch, row, value_depth = root.index
    column = Index.over(len(offsets))
    found = _before_softmax(site, Element(apply["p"], (*batch, row, column), apply.time))
    if found is None:
        return None
    softmax, scores = found
    length = apply["v"].shape[-2]
    key = row + column * offsets.step + offsets.start
    logits = logits_of(site, scores, row, column, key, length, offsets)
    if logits is None:
        return None
    _require_exact(site, softmax, logits, offsets, root.value.shape[-2], length)
    depth, keys = Index.over(logits.op["x"].shape[-1]), Index.over(length)
    q = Element(logits.op["x"], (*logits.batch, row, depth), logits.op.time)
    k = Element(logits.op["y"], (*logits.batch, keys, depth), logits.op.time)
    v = Element(apply["v"], (*batch, keys, value_depth), apply.time)
    step, first = abs(offsets.step), min(offsets)
    shift = 0 if 0 in offsets else first
    left = (shift - first) // step
    right, kernels = len(offsets) - 1 - left, apply["kernels"]
    sizes = [site.count(index.axes) for index in (row, keys, depth, value_depth)]
    if kernels == "triton" and (obstacle := head_obstacle(*sizes[2:])):
        raise Decline(obstacle, softmax)

    def build(emit: Emitter) -> Labeled:
        outer: list[tuple[Axis, ...]] = [(axis,) for axis in axes_in(batch)] or [()]
        rows, columns = axes_in([row]), axes_in([keys])
        result = window_attention(
            emit.grouped(q, [*outer, rows, depth.axes]),
            emit.grouped(k, [*outer, columns, depth.axes]),
            emit.grouped(v, [*outer, columns, value_depth.axes]),
            left,
            right,
            dilation=step,
            shift=shift,
            key_padding=logits.padding.tensor(emit, outer, keys) if logits.padding else None,
            scale=logits.scale,
            blind="nan" if logits.padding else "zero",
            kernels=kernels,
        )
        return emit.ungrouped(result, [*outer, rows, value_depth.axes])

    queries, count, width, value_width = sizes
    design = implementation(
        queries, count, width, value_width, left, right, root.dtype, site.machine, site.planned_kernels,
        dilation=step, shift=shift, padded=bool(logits.padding),
    )  # fmt: skip
    weights = site.count(axes_in([*batch, row, column]))
    after = Cost(flops=2 * weights * (width + value_width))
    before = after + holding(2 * weights * root.dtype.itemsize)
    summary = f"a softmax over {len(offsets)} diagonals"
    return Proposal(root, build, summary, design, before, after, softmax)


def _before_softmax(site: Site, weights: Element) -> tuple[Op, Element] | None:
    """The softmax over the columns that gives the weights, and its argument."""
    path, *others = paths_of(site.reader, weights)
    end, column = path.end, weights.index[-1]
    op = producer(end.value, end.time) if isinstance(end, Element) else None
    if others or not (op and isinstance(end, Element) and op.name in _SOFTMAXES and end.is_plain):
        return None
    dim = op["dim"] % len(end.index)
    is_whole = end.index[dim] == column and site.facts.equal(end.value.shape[dim], weights.value.shape[-1])
    dtypes = [end.dtype, *(step.dtype for step in path.steps)]
    keeps_values = all(step.name == "cast" for step in path.steps) and all(
        holds(x, weights.dtype) for x in dtypes
    )
    if not (is_whole and keeps_values and site.reader.may_look_through(op, end)):
        return None
    site.reader.passed.add(op)
    return op, Element(op.first, end.index, op.time)


def _require_exact(
    site: Site, softmax: Op, logits: Logits, offsets: range, queries: Size, keys: Size
) -> None:
    if reader := keepers_of(site, {*site.reader.passed, logits.op}, site.ops)[logits.op]:
        raise Decline(
            f"{describe(reader)} also reads the scores or the weights, so the band ops stay", softmax
        )
    ahead = [offset for offset in offsets if offset >= 0]
    if not (ahead and site.facts.not_negative(keys - queries - min(ahead))):
        raise Decline("the band of some query lies wholly off the ends, so the band ops stay", softmax)

"""Lets Inductor turn attention into SDPA only where that keeps the result.

Its patterns match the names of ops and ignore their axes, shapes and dtypes. So they also take a softmax
over the queries for attention, or keys in any order of axes.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._inductor import pattern_matcher
from torch._inductor.fx_passes import fuse_attention, joint_graph
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

aten = torch.ops.aten
_HEADS_FIRST = [0, 2, 1, 3]
_SCALES = ("inv_scale", "inv_scale_factor", "scale_factor")
_REGROUPS = (aten.view.default, aten.expand.default)
_REDUCTIONS = (aten.amax.default, aten.sum.dim_IntList)
_SCALINGS = (aten.mul.Tensor, aten.div.Tensor)
# `where` is missing on purpose: a row that it hides entirely gives zeros in SDPA, and a mean or NaN in eager.
_WITHOUT_AXES = (
    aten.bmm.default, aten.clone.default, aten.add.Tensor, aten.sub.Tensor, aten.exp.default, aten.gt.Scalar,
    aten.rand.default, torch.ops.prims.convert_element_type.default,
)  # fmt: skip


@contextmanager
def sound_attention_patterns() -> Iterator[None]:
    """Inductor's other patterns stay as they are, and so do these for any other compile."""
    registry, apply = joint_graph.patterns, joint_graph.patterns.apply

    def apply_sound(graph: Any) -> int:  # by now Inductor has registered its patterns
        listed_patterns: Any = pattern_matcher._known_precompiled_patterns  # dataclasses from torch 2.14 on
        known = (x if isinstance(x, tuple) else (x.search_fn, x.search_fn_pattern) for x in listed_patterns)
        attention = {id(pattern) for search, *_, pattern in known if search.__name__.startswith("_sfdp")}
        entries: Any = defaultdict(list)
        for key, listed in registry.patterns.items():
            entries[key] = [_vetted(each) if id(each.pattern) in attention else each for each in listed]
        with (
            mock.patch.object(registry, "patterns", entries),
            mock.patch.object(fuse_attention, "_scaled_dot_product_attention", _attend_like_softmax),
        ):
            return apply(graph)

    with compile_lock, mock.patch.object(registry, "apply", apply_sound):
        yield


def _vetted(entry: Any) -> Any:
    def check(match: Any) -> bool:
        if not _is_sdpa(match):
            return False
        # In training an int would be traced as a size, whose guard Dynamo then fails to build.
        match.kwargs.update({name: float(match.kwargs[name]) for name in _SCALES if name in match.kwargs})
        return entry.extra_check(match)

    return dataclasses.replace(entry, extra_check=check)


def _is_sdpa(match: Any) -> bool:
    """Whether the matched ops have the arguments that the pattern's replacement takes for granted."""
    given, matched = match.kwargs, set(match.nodes)
    forward = _ancestors(match.output_nodes()[0], matched)
    products = sorted(node for node in forward if node.target is aten.bmm.default)
    scale, dropout = next((given[name] for name in _SCALES if name in given), 1), given.get("dropout_p", 0)
    if len(products) != 2 or not all(isinstance(x, (int, float)) for x in (scale, dropout)):
        return False
    if scale <= 0 or not 0 <= dropout < 1:
        return False
    queries, keys, values = (_ancestors(x, matched) for x in (*products[0].args, products[1].args[1]))
    permutes = [
        sorted(x for x in each if x.target is aten.permute.default) for each in (queries, keys, values)
    ]
    if not permutes[1] or not _swaps_the_last_two(permutes[1].pop()):
        return False
    if any(_dims(node) != _HEADS_FIRST for each in permutes for node in each):
        return False
    q, k, v = (_fake(each[-1] if each else given[x]) for each, x in zip(permutes, ("query", "key", "value")))
    if q.ndim < 3 or not (_same(q.shape[:-2], k.shape[:-2]) and _same(q.shape[:-2], v.shape[:-2])):
        return False
    scores = (*q.shape[:-1], k.shape[-2])
    masks = [given[name] for name in ("attn_mask", "attention_mask") if name in given]
    if not all(isinstance(_fake(x), Tensor) and _fake(x).dtype == q.dtype for x in masks):
        return False  # the replacement would round it, or read it as booleans
    if given.keys().isdisjoint(_SCALES) and isinstance(q.shape[-1], int):
        scale = math.sqrt(q.shape[-1])  # in torch 2.11 some patterns take any divisor for SDPA's default
    factors = (node.args[1] for node in forward if node.target in _SCALINGS)
    if any(isinstance(x, Node) and x not in forward for x in factors):
        return False  # those patterns would drop a tensor too
    logits = _ancestors(next((node for node in forward if node.target is aten.amax.default), None), matched)
    return _fake(match.output_nodes()[0]).dtype == q.dtype and all(
        _is_as_assumed(node, scores, q.dtype, scale if node in logits else 1 / (1 - dropout))
        for node in forward
    )


def _is_as_assumed(node: Node, scores: Sequence[Any], dtype: torch.dtype, number: float) -> bool:
    """`number` is the one that it may multiply or divide by."""
    result, batches = _fake(node), (scores[:-2], (math.prod(scores[:-2]),))
    if result.dtype not in (dtype, torch.promote_types(dtype, torch.float32), torch.bool):
        return False
    if node.target is aten.permute.default:
        return True
    if not any(_same(result.shape[:-2], batch) for batch in batches) or "alpha" in node.kwargs:
        return False
    if node.target in _REGROUPS:
        return _same(result.shape[-2:], _fake(node.args[0]).shape[-2:])
    if node.target in _REDUCTIONS:
        return _dims(node) == [result.ndim - 1]
    if node.target in _SCALINGS and not isinstance(factor := node.args[1], Node):
        return isinstance(factor, (int, float)) and math.isclose(factor, number)
    if node.target in (aten.add.Tensor, aten.rand.default):  # neither broadcasts the scores, or is shared
        return _same(result.shape[-2:], scores[-2:])
    return node.target in (*_SCALINGS, *_WITHOUT_AXES)


def _attend_like_softmax(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **rest: Any
) -> Tensor:
    """SDPA, mended for a row whose added mask hides every key."""
    if attn_mask is None:
        return aten.scaled_dot_product_attention(q, k, v, **rest)
    mask = attn_mask[(None,) * (q.ndim - attn_mask.ndim)].expand(*[-1] * (q.ndim - 1), k.shape[-2])
    out = aten.scaled_dot_product_attention(q, k, v, mask, **rest)
    wide = mask.detach().to(torch.promote_types(mask.dtype, torch.float32))
    top = wide.amax(-1, keepdim=True)
    if out.grad_fn is not None and "ScaledDotProduct" in out.grad_fn.name():
        # A fused backward divides by exp(log-sum-exp). Beside a mask of -1e9 the log of the number of keys
        # is lost in rounding, which would make the row's gradients that many times too large.
        count = (wide == top).sum(-1, keepdim=True).to(wide.dtype)
        share = torch.where(top + count.log() == top, 1 / count, 1)
        out = (out.detach() + (out - out.detach()) * share).to(out.dtype)
    return out.masked_fill(top == -math.inf, math.nan)


def _ancestors(node: Any, among: set[Node]) -> set[Node]:
    """With the node itself."""
    found, pending = set(), [node]
    while pending:
        if (node := pending.pop()) in among and node not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _fake(node: Any) -> Any:
    return node.meta.get("val") if isinstance(node, Node) else None


def _dims(node: Node) -> list[int]:
    dims: Any = node.args[1]
    return [dim % _fake(node).ndim for dim in dims or ()]


def _swaps_the_last_two(permute: Node) -> bool:
    rank = _fake(permute).ndim
    return _dims(permute) == [*range(rank - 2), rank - 1, rank - 2]


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))

"""Whether SDPA or FlexAttention can compute what an attention's program does."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fxfuse.ir.program import Program, Ref, Step, refs_in
from fxfuse.kernels.attention.design import AttentionSizes, head_obstacle
from fxfuse.kernels.dtypes import TRITON_DTYPES, holds
from fxfuse.kernels.stream.attention.design import BLOCKS, FLEX, SDPA
from fxfuse.kernels.stream.attention.pairs import Layout
from fxfuse.planner.machine import Machine

_LEAST_FLEX_HEAD, _SDPA_ALIGNMENT = 16, 8
_WITHOUT_JUMPS = (
    "add",
    "sub",
    "mul",
    "div",
    "neg",
    "cast",
    "where",
    "maximum",
    "minimum",
    "aten::tanh.default",
)


class PlainLogits(NamedTuple):
    """Logits that SDPA can make itself."""

    scale: float = 1.0
    hides: Ref | None = None  # the same for all queries
    hides_where: bool = True


def kernel_for(program: Program, sizes: AttentionSizes, machine: Machine) -> str:
    layout, last = Layout(program), program.steps[-1]
    products = layout.products()
    if last.function != "weighted" or len(products) != 1:
        return BLOCKS
    if not (_is_by_row(layout, last.args["weights"], sizes.dtype) and _follow_scores(layout)):
        return BLOCKS
    heads = sizes.depth, sizes.value_depth
    fits_gpu = machine.on_gpu and sizes.dtype in TRITON_DTYPES and not head_obstacle(*heads)
    is_aligned = not any(x % _SDPA_ALIGNMENT for x in heads)
    fits_sdpa = fits_gpu and is_aligned if machine.on_gpu else sizes.depth == sizes.value_depth
    if fits_sdpa and layout.attention.sink is None and plain_logits(layout, layout.attention.logits):
        return SDPA
    return FLEX if fits_gpu and machine.runs_triton and min(heads) >= _LEAST_FLEX_HEAD else BLOCKS


def _is_by_row(layout: Layout, weights: Ref, dtype: torch.dtype) -> bool:
    """Whether the steps after the softmax treat all keys alike, so that they can follow the sum."""
    step = layout.step_of(weights)
    if step is None or layout.is_small(weights):
        return layout.attention.keys not in layout.axes_of(weights)
    if step.function == "softmax":
        return True
    operands = list(refs_in(step.args))
    takes_weights_once = sum(not layout.is_small(x) for x in operands) == 1
    if step.function == "pointwise":
        is_linear = layout.attention.may_skip and takes_weights_once and holds(step.args["dtype"], dtype)
    else:
        is_linear = step.function == "aten::nan_to_num.default" and not step.args["nan"]
    return is_linear and all(_is_by_row(layout, x, dtype) for x in operands)


def _follow_scores(layout: Layout) -> bool:
    """Whether the logits stay near what they would be for scores of zero, which `_row_tops` relies on."""
    of_scores = set[Ref]()
    for ref, step in layout.behind(layout.attention.logits):
        if step and not of_scores.isdisjoint(refs_in(step.args)):
            name = step.args["name"] if step.function == "pointwise" else step.function
            if name not in _WITHOUT_JUMPS or (name == "div" and step.args["operands"][1] in of_scores):
                return False
            if name == "cast" and not step.args["dtype"].is_floating_point:
                return False
            of_scores.add(ref)
        elif layout.is_product(ref):
            of_scores.add(ref)
    return True


def plain_logits(layout: Layout, logits: Ref) -> PlainLogits | None:
    step = layout.step_of(logits)
    if step is None or step.function != "pointwise":
        return PlainLogits() if step and step.function == "scores" else None
    name, (first, *rest) = step.args["name"], step.args["operands"]
    if name == "where" and layout.attention.queries not in layout.axes_of(first):
        fills = [_is_minus_infinity(layout.step_of(x)) for x in rest]
        found = plain_logits(layout, rest[fills[0]]) if any(fills) else None
        return found._replace(hides=first, hides_where=fills[0]) if found and not found.hides else None
    found = plain_logits(layout, first) if isinstance(first, Ref) else None
    if not found or not holds(step.args["dtype"], layout.products()[0].args["dtype"]):
        return None
    if name == "cast":
        return found
    if name not in ("mul", "div") or len(rest) != 1 or not isinstance(rest[0], (int, float)) or rest[0] <= 0:
        return None
    return found._replace(scale=found.scale * rest[0] if name == "mul" else found.scale / rest[0])


def _is_minus_infinity(step: Step | None) -> bool:
    return step is not None and step.function == "full" and step.args["value"] == -math.inf

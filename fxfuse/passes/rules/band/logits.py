"""Reads the argument of a softmax as scaled band scores, in which only real keys are visible."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.conditions import Flag, all_of, conjuncts, has_flags, in_range, negation
from fxfuse.ir.index import Axis, Index
from fxfuse.ir.sizes import Size
from fxfuse.ir.terms import Choice, Element
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.paths import Path, paths_of
from fxfuse.passes.algebra.sources import holds
from fxfuse.passes.algebra.steps import folded
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.lift.integers import deciding
from fxfuse.passes.lift.reader import producer
from fxfuse.passes.lift.request import replaced
from fxfuse.passes.prove.prover import never
from fxfuse.passes.rules.band.operands import is_always
from fxfuse.passes.site import Decline, Site


@dataclass(frozen=True)
class Padding:
    """A key is visible where the element, whose `dim` is the key, is `wanted`."""

    element: Element
    dim: int
    wanted: bool

    def tensor(self, emit: Emitter, batch: Sequence[Sequence[Axis]], keys: Index) -> torch.Tensor:
        element = replace(self.element, index=replaced(self.element.index, self.dim, keys))
        flags = emit.grouped(element, [*batch, keys.axes]).bool()
        return flags if self.wanted else ~flags


@dataclass(frozen=True)
class Logits:
    op: Op  # band_scores
    batch: tuple[Index, ...]  # where its operands are read
    scale: float
    padding: Padding | None


def offsets_of(site: Site, op: Op) -> range | None:
    """Of a band op, if they are evenly spaced and the same for all heads."""
    if len(op["runs"]) != 3 or len(set(map(size_of, op["dilations"]))) != 1:
        return None
    first, step, count, dilation = (site.facts.pin(size_of(x)) for x in (*op["runs"], op["dilations"][0]))
    return range(first * dilation, (first + step * count) * dilation, step * dilation) if count > 1 else None


def logits_of(
    site: Site, scores: Element, row: Index, column: Index, key: Index, length: Size, offsets: range
) -> Logits | None:
    paths, flag = _without_padding(site, paths_of(site.reader, scores))
    visible = [path for path in paths if path.constant(site.reader) is None]
    end = visible[0].end if len(visible) == 1 else None
    op = producer(end.value, end.time) if isinstance(end, Element) else None
    if not (op and isinstance(end, Element) and op.name == "fxfuse::band_scores"):
        return None
    steps, dtype = visible[0].steps, site.value.dtype
    is_aligned = end.index[-2:] == (row, column) and end.is_plain and offsets_of(site, op) == offsets
    is_scaled = all((step.is_scaling or step.name == "cast") and holds(step.dtype, dtype) for step in steps)
    scale = folded(1, tuple(replace(step, dtype=torch.float64) for step in steps))
    if not (is_aligned and is_scaled and scale and math.isfinite(scale) and end.dtype == dtype):
        return None
    if not site.reader.may_look_through(op, end) or not site.facts.equal(op["y"].shape[-2], length):
        return None
    is_real, fills = in_range(key, length), []
    for path in paths:
        if path is not visible[0] and not never(site.facts, is_real, *path.conditions):
            return None
        if not never(site.facts, negation(is_real), *path.conditions):
            own = folded(op["fill"], steps) if op["edge"] == "fill" and type(op["fill"]) is float else None
            fills.append(own if path is visible[0] else path.constant(site.reader))
    lowest = -math.inf if flag else torch.finfo(scores.dtype).min
    if not all(fill is not None and fill <= lowest for fill in fills):
        raise Decline("keys off the ends take part in the softmax, so the band ops stay", op)
    padding = _padding(site, flag, key, length) if flag else None
    return None if flag and not padding else Logits(op, end.index[:-2], scale, padding)


def _without_padding(site: Site, paths: list[Path]) -> tuple[list[Path], Flag | None]:
    """The paths as they are where a boolean tensor hides nothing, and the element that must say so."""
    masked = [path for path in paths if isinstance(path.end, Choice)]
    if len(masked) != 1 or not isinstance(choice := masked[0].end, Choice):
        return paths, None
    decides, outer = deciding(site.reader, choice), masked[0]
    for kept, then, otherwise in (
        (decides, choice.then, choice.otherwise),
        (negation(decides), choice.otherwise, choice.then),
    ):
        flags = [part for part in conjuncts(kept) if has_flags(part)]
        hidden = replace(paths_of(site.reader, otherwise)[0], conditions=())
        hidden = replace(hidden, steps=hidden.steps + outer.steps)
        is_constant = len(paths_of(site.reader, otherwise)) == 1 and hidden.constant(site.reader) == -math.inf
        if is_constant and len(flags) == 1 and isinstance(flags[0], Flag):
            rest = all_of(part for part in conjuncts(kept) if part is not flags[0])
            inner = [
                replace(
                    path,
                    conditions=(*outer.conditions, rest, *path.conditions),
                    steps=path.steps + outer.steps,
                )
                for path in paths_of(site.reader, then)
            ]
            hidden = replace(hidden, conditions=(*outer.conditions, negation(rest)))
            return [*(path for path in paths if path is not outer), *inner, hidden], flags[0]
    return paths, None


def _padding(site: Site, flag: Flag, key: Index, length: Size) -> Padding | None:
    element = flag.element
    assert isinstance(element, Element)
    dims = [dim for dim, entry in enumerate(element.index) if set(entry.axes) & set(key.axes)]
    if len(dims) != 1 or element.value.fake.device != site.value.fake.device:
        return None
    is_plain = replace(element, index=replaced(element.index, dims[0], Index())).is_plain
    is_by_key = is_always(site.facts, (in_range(key, length),), element.index[dims[0]], key)
    fits = is_plain and is_by_key and site.facts.not_negative(element.value.shape[dims[0]] - length)
    return Padding(element, dims[0], flag.wanted) if fits else None

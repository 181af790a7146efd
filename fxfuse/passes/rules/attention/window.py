"""Proves that the mask of an attention is a window, and says what a query with no visible key gives."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.ir.conditions import FALSE, TRUE, Flag, all_of, leaves_of, negation
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import axes_in
from fxfuse.ir.sizes import Size, product, tidy
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.edit.tables import Tables
from fxfuse.passes.prove.distances import Band, Distances, NoBand, relates
from fxfuse.passes.rules.attention.endings import Attention
from fxfuse.passes.rules.attention.logits import UNMASKED, Level
from fxfuse.passes.rules.attention.operands import AttentionOperands, require_views
from fxfuse.passes.site import Site

_ABSORBS = -1e30  # a score is lost in rounding when it is added to this
_HALF_MINIMUM = torch.finfo(torch.float16).min


@dataclass(frozen=True)
class WindowMask:
    band: Band
    hidden: tuple[Level, ...]
    blind: str | None  # as `window_attention` names it; None if every query sees a key

    @property
    def is_padded(self) -> bool:
        return self.band.padding != TRUE

    def reach(self, site: Site, operands: AttentionOperands) -> tuple[Size, Size, Size]:
        """`left`, `right` and `shift`. An open end reaches past every key, wherever the other end is."""
        band = self.band
        queries, keys = (product(axis.size for axis in axes) for axes in (operands.queries, operands.keys))
        if band.first is not None and band.last is not None:
            return (
                0,
                tidy(band.last - band.first) if band.step == 1 else (band.last - band.first) // band.step,
                band.first,
            )
        overhang = band.last if band.first is None else -band.first
        width = tidy(queries + keys + (overhang if site.facts.not_negative(overhang) else 0))
        return (width, 0, band.last) if band.first is None else (0, width, band.first)

    def describe(self, site: Site) -> str:
        first, last = (
            None if x is None else site.facts.example(x) for x in (self.band.first, self.band.last)
        )
        ends = [
            f"{word} i{end:+d}"
            for word, end in (("from", first), ("up to" if first is None else "to", last))
            if end is not None
        ]
        spacing = f", {self.band.step} apart" * (self.band.step > 1)
        return f"the keys {' '.join(ends).replace('i+0', 'i')}{spacing}{', less padding' * self.is_padded}"

    def padding(self, emit: Emitter, operands: AttentionOperands, device: torch.device) -> Tensor | None:
        """`[batch, heads, keys]`, true for a visible key."""
        if not self.is_padded:
            return None
        return emit.grouped(
            Tables(emit, device).condition(self.band.padding), [*operands.rows[:2], operands.keys]
        )


def hides(offset: float, dtype: torch.dtype) -> bool:
    """Whether a mask of this value leaves a key no weight beside any visible one."""
    return offset <= _ABSORBS or (offset == _HALF_MINIMUM and dtype == torch.float16)


def has_positions(attention: Attention) -> bool:
    """Whether the mask compares the positions of queries and keys."""
    conditions = attention.logits.cases.values()
    return any(relates(leaf, attention.key) for when in conditions for leaf in leaves_of(when))


def window_of(site: Site, attention: Attention, dtype: torch.dtype) -> WindowMask:
    """Comes after the last lifting step. `dtype` is that of the scores."""
    cases = attention.logits.cases
    try:
        distances = Distances(site.facts, attention.key, [*cases.values(), attention.zeroed])
        hidden = tuple(
            level for level, when in cases.items() if level != UNMASKED and distances.is_possible(when)
        )
        for offset, _ in hidden:
            if not hides(offset, dtype):
                raise NoBand(f"a mask of {offset:g} may not hide a key: use -inf or the dtype's minimum")
        band = distances.band(cases.get(UNMASKED, FALSE))
        if band.first is None and band.last is None:
            raise NoBand("the mask hides no range of distances")
        may_be_blind = _may_be_blind(site, attention, band)
        zeroes_hidden = distances.are_equal(attention.zeroed, negation(cases[UNMASKED]))
        weighted = TRUE if may_be_blind else cases[UNMASKED]
        if not zeroes_hidden and distances.is_possible(all_of([attention.zeroed, weighted])):
            raise NoBand("the weights are masked otherwise than the scores")
        blind = _blind_rule(site, attention, hidden, zeroes_hidden) if may_be_blind else None
    except NoBand as error:
        raise Decline(str(error), attention.op) from None
    require_views(site, attention, [x.element for x in leaves_of(band.padding) if isinstance(x, Flag)])
    return WindowMask(band, hidden, blind)


def _may_be_blind(site: Site, attention: Attention, band: Band) -> bool:
    queries, keys = (product(axis.size for axis in axes) for axes in (band.queries, axes_in([attention.key])))
    margins = [keys - band.step]
    if band.last is not None:
        margins.append(band.last)
    if band.first is not None:
        margins.append(keys - queries - band.first)
    return band.padding != TRUE or not all(map(site.facts.not_negative, margins))


def _blind_rule(site: Site, attention: Attention, hidden: tuple[Level, ...], zeroes_hidden: bool) -> str:
    gives_nan = all(offset == -math.inf for offset, _ in hidden)
    if attention.is_sdpa and gives_nan:
        return "zero"
    if zeroes_hidden or (attention.clears_nan and gives_nan):
        if Level(-math.inf, True) in hidden and site.may_train(site.value):
            raise NoBand("a query with no visible key would give zeros, but NaN gradients")
        return "zero"
    if len(hidden) != 1:
        raise NoBand("keys are hidden in several ways, which a query with no visible key would tell apart")
    offset, is_added = hidden[0]
    if is_added and offset > _ABSORBS:
        raise NoBand(
            "a query with no visible key would attend to all keys, as fp16's minimum leaves scores apart"
        )
    if attention.is_sdpa and (site.may_train(site.value) or not site.value.fake.is_cpu):
        raise NoBand(
            "SDPA's kernels differ on a query with no visible key under a finite mask: use a boolean mask"
        )
    return "additive_" * is_added + ("nan" if offset == -math.inf else "mean")

"""What an attention costs as written and when rewritten, given how much of it the mask is likely to hide."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fxfuse.ir.conditions import TRUE, all_of, any_of, without_flags
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Axis, axes_in
from fxfuse.ir.terms import Element, Gathered, applies
from fxfuse.kernels.attention.design import AttentionSizes, flash_cost, softmax_cost
from fxfuse.kernels.stream.attention.design import rewritten_cost
from fxfuse.passes.algebra.as_written import cost_as_written
from fxfuse.passes.lift.masks import COMPARISONS
from fxfuse.passes.prove.sample import Sample, point_at
from fxfuse.passes.rules.attention.general.inlining import contains, indices_in, terms_in
from fxfuse.passes.rules.attention.general.match import Match, keeps_zero
from fxfuse.passes.rules.attention.logits import LogitReader, Logits
from fxfuse.passes.site import Site
from fxfuse.planner.cost import Cost, holding, loop_cost

_HIDES = -1e3
_SAMPLES, _GOLDEN = 1024, (math.sqrt(5) - 1) / 2
_SHOWN_BY_DATA = 0.5  # the share of the keys under a mask that only the data tells: most are causal at least
_STORED_BY_SDPA = 3  # tensors of scores, where it has no fused kernel


class Estimate:
    def __init__(self, site: Site, match: Match) -> None:
        self._site, self._match, inliner = site, match, match.inliner
        self._mask = self._proved_mask()
        parts = list(terms_in(match.logits))
        self._pairs = [x for x in parts if isinstance(x, Element) and inliner.is_pairwise(x.index)]
        gathers = any(isinstance(x, Gathered) for x in parts)
        self._is_looked_up = gathers or any(map(inliner.depends_on_distance_alone, self._pairs))
        self.share = self._visible_share() if keeps_zero(match.weights) else 1.0
        dims = match.batch, [inliner.query], [inliner.key], match.products[0].loops, [match.value_depth]
        counts = (site.count(axes_in(x)) for x in dims)
        self.sizes = AttentionSizes._make((*counts, match.root.dtype, site.needs_grad(site.value)))
        self._scores = math.prod(self.sizes[:3])

    @property
    def is_dense(self) -> bool:
        """Whether there is nothing to skip, and nothing that is cheaper to make by distance."""
        return self.share == 1 and not self._is_looked_up and len(self._match.products) == 1

    @property
    def needs_sdpas_kernel(self) -> bool:
        """Where a finite fill hides a whole row, each of its kernels has its own idea of the gradients."""
        match, site = self._match, self._site
        if not (match.is_sdpa and match.masked and match.masked.value.is_inexact) or match.dropout:
            return False
        levels = self._mask.cases if self._mask and not self._mask.addends else [(None, None)]
        may_be_finite = any(offset not in (0, -math.inf) for offset, _ in levels)
        may_differ = site.may_train(site.value) or site.machine.on_gpu
        return may_be_finite and may_differ and not site.needs_grad(match.masked.value)

    def why_sdpa_stays(self) -> str | None:
        match = self._match
        if not match.is_sdpa or self._sdpa_stores_scores():
            return None
        if match.masked is None:
            return "SDPA stores no scores here, and it has no mask tensor"
        if match.inliner.is_pairwise(match.masked.index) and 0 not in match.masked.value.fake.stride()[-2:]:
            return None
        return "SDPA stores no scores here, and its mask is no tensor of queries by keys"

    def describe(self) -> str:
        match = self._match
        traits = {
            "a mask": self.share < 1,
            "a bias by lookup": self._is_looked_up and len(match.products) == 1,
            "a second product": len(match.products) > 1,
            "sinks": match.sinks,
            "dropout": match.dropout,
        }
        listed = " and ".join(name for name, has in traits.items() if has)
        summary = f"attention of {self.sizes.queries} queries to {self.sizes.keys} keys"
        return f"{summary}, with {listed}" if listed else summary

    def as_written(self) -> Cost:
        site, match, itemsize = self._site, self._match, self.sizes.dtype.itemsize
        if match.within_band != TRUE:  # the band ops do the same products
            in_band = self.sizes._replace(keys=round(self.share * self.sizes.keys))
            return cost_as_written(site, match.ops) + flash_cost(site.machine, in_band)
        if not match.is_sdpa:
            softmax = softmax_cost(site.machine, self._scores)
            return cost_as_written(site, match.ops) + softmax + self._making_biases()
        cost, scores = flash_cost(site.machine, self.sizes), self._scores * itemsize
        if self._sdpa_stores_scores():
            one_pass = loop_cost(site.machine, scores, scores).with_gradients(self.sizes.trains)
            held = replace(holding(_STORED_BY_SDPA * scores), saved_bytes=scores * self.sizes.trains)
            cost += one_pass.repeated(_STORED_BY_SDPA) + held
        if match.masked:  # booleans become numbers
            size = site.count(match.masked.axes) * itemsize
            is_made = match.masked.dtype == torch.bool or not _is_given(match.masked)
            held = replace(holding(size), saved_bytes=size * self.sizes.trains) if is_made else Cost()
            cost += loop_cost(site.machine, scores, size * is_made) + held
        return cost + self._making_biases()

    def rewritten(self, kernel: str) -> Cost:
        site, match = self._site, self._match
        sizes = self.sizes._replace(depth=sum(site.count(x.axes) for x in match.products))
        return rewritten_cost(
            sizes, self.share, kernel, site.machine, site.options.memory_budget, self.needs_sdpas_kernel
        )

    def _making_biases(self) -> Cost:
        """A mask is often shared by many layers, so only other products count."""
        match, site = self._match, self._site
        others = {
            op for op, term in match.inliner.opened if any(contains(term, x) for x in match.products[1:])
        }
        return cost_as_written(site, others - set(match.ops))

    def _sdpa_stores_scores(self) -> bool:
        match, site = self._match, self._site
        trains_mask = match.masked is not None and site.needs_grad(match.masked.value)
        is_unfused = bool(match.dropout) or self.sizes.depth != self.sizes.value_depth or site.value.ndim != 4
        return trains_mask or (is_unfused and not site.machine.on_gpu)

    def _proved_mask(self) -> Logits | None:
        match, site = self._match, self._site
        reader = LogitReader(site, match.inliner.key)
        try:
            return reader.read_mask(match.masked) if match.masked else None
        except Decline:
            return None

    def _visible_share(self) -> float:
        """A guess for the choice of a design. Which tiles are skipped is decided as the attention runs."""
        site, match, inliner = self._site, self._match, self._match.inliner
        cases = self._mask.cases.items() if self._mask else ()
        shown = [when for level, when in cases if level.offset > _HIDES]
        visible = without_flags(any_of(shown)) if cases else TRUE
        places = np.arange(_SAMPLES) / _SAMPLES, np.arange(_SAMPLES) * _GOLDEN % 1
        points: dict[Axis, Any] = {}
        for loop, place in zip((inliner.query, inliner.key), places):
            points |= point_at(site.facts, axes_in([loop]), (place * site.count(loop.axes)).astype(int))
        share = float(np.mean(Sample(site.facts, points).holds(all_of([visible, match.within_band]))))
        return share * _SHOWN_BY_DATA if share > _SHOWN_BY_DATA and self._is_masked_by_data() else share

    def _is_masked_by_data(self) -> bool:
        """Whether a tensor that is given, or a comparison of two, may hide single pairs."""
        if any(
            not x.value.is_inexact or (_is_given(x) and not x.value.fake.requires_grad) for x in self._pairs
        ):
            return not self._is_looked_up
        comparisons = (x for x in terms_in(self._match.logits) if applies(x, *COMPARISONS))
        of_pairs = (x for x in comparisons if self._match.inliner.is_pairwise(indices_in(x)))
        return any(isinstance(part, Element) for x in of_pairs for part in terms_in(x))


def _is_given(element: Element) -> bool:
    return element.value.storage.values[0].op is None

"""Reads a softmax between `band_scores` and `band_apply` as attention to all keys, under a band mask.

Column w of row i stands for the key `j = i + offsets[w]`. Putting `j - offsets[w]` for i turns all that
depends on the key alone, such as a padding mask, into a function of j.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fxfuse.ir.conditions import axes_of, in_range, is_among, negation, substitute
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Index, bind
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op
from fxfuse.passes.lift.band_scores import BAND_SCORES, offsets_of
from fxfuse.passes.lift.masks import merged
from fxfuse.passes.prove.prover import never
from fxfuse.passes.rules.attention.endings import Attention, back_to_softmax
from fxfuse.passes.rules.attention.logits import HIDDEN, UNMASKED
from fxfuse.passes.rules.attention.scores import Scores, scores_and_biases
from fxfuse.passes.rules.attention.window import hides
from fxfuse.passes.site import Site


def has_band_scores(attention: Attention) -> bool:
    return any(op.name == BAND_SCORES for op in attention.logits.ops)


def attention_over_band(site: Site, apply: Op) -> tuple[Attention, Scores] | None:
    """None unless one call of `window_attention` could compute it: the band ops serve the rest."""
    if 0 in site.value.shape or (offsets := offsets_of(site.facts, apply)) is None:
        return None
    root, column = site.root(), Index.over(len(offsets))
    *batch, row, depth = root.index
    weights = Element(apply["p"], (*batch, row, column), apply.time)
    banded = back_to_softmax(site, root, weights)
    found = scores_and_biases(site, banded) if banded and banded.key == column else None
    if not (banded and found) or banded.drops or found[0].cap or found[1] or not row.axes:
        return None
    scores, key, offset = found[0], Index.over(apply["v"].shape[-2]), column * offsets.step + offsets.start
    by_key = bind([row], [key - offset])
    k, zeroed = scores.k.substitute(by_key), substitute(banded.zeroed, by_key)
    cases = merged((level, substitute(when, by_key)) for level, when in banded.logits.cases.items())
    axes = set(k.axes).union(*map(axes_of, (zeroed, *cases.values())))
    if not (key.axes and axes.isdisjoint(column.axes)):
        return None
    _require_real_keys(
        site, banded, scores, apply, row + offset, offsets, is_padded=list(cases) != [UNMASKED]
    )
    attention = replace(
        banded,
        key=key,
        logits=replace(banded.logits, cases=cases).filled(negation(is_among(key - row, offsets)), HIDDEN),
        values=Element(apply["v"], (*batch, key, depth), apply.time),
        weights=weights,
        after=(*banded.after, apply),
        zeroed=zeroed,
        band_apply=apply,
    )
    return attention, replace(scores, k=k)


def _require_real_keys(
    site: Site, banded: Attention, scores: Scores, apply: Op, key: Index, offsets: range, is_padded: bool
) -> None:
    """A column off the ends must get no weight. A finite mask gives it some if padding hides the rest."""
    queries, keys = site.value.shape[-2], apply["v"].shape[-2]
    for (offset, _), when in banded.logits.cases.items():
        is_hidden = offset == -math.inf if is_padded else hides(offset, scores.dtype)
        if not is_hidden and not never(site.facts, negation(in_range(key, keys)), when):
            raise Decline("keys off the ends take part in the softmax, so the band ops stay", banded.op)
    ahead = [offset for offset in offsets if offset >= 0]
    if not (ahead and site.facts.not_negative(keys - queries - min(ahead))):
        raise Decline("the band of some query lies wholly off the ends, so the band ops stay", banded.op)

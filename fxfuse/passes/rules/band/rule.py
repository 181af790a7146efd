"""The `band` rewrite."""

from __future__ import annotations

from collections.abc import Callable

from fxfuse.ir.findings import Decline
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Gathered
from fxfuse.ir.values import Op
from fxfuse.kernels.dtypes import DTYPES
from fxfuse.passes.algebra.branches import depends_on_data
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.lift.views import DIAGONALS
from fxfuse.passes.rules.band import candidates
from fxfuse.passes.rules.band.cost import proposal_for
from fxfuse.passes.rules.band.forms import gathered_band, masked_apply, one_of_the_diagonals
from fxfuse.passes.rules.band.match import Code, Matcher
from fxfuse.passes.rules.band.reading import Reading
from fxfuse.passes.rules.band.summands import summed_apply
from fxfuse.passes.site import Proposal, Site

Form = Callable[[Matcher, Element], Code | None]
_LONG_CHAIN, _RETRIES = 16, 3


def band(site: Site) -> Proposal | None:
    if site.value.dtype not in DTYPES or (site.value.fake.requires_grad and not site.mode.grad):
        return None
    last = site.ops[-1]
    if not (forms := _forms(last)):
        return None
    if last.written and product(site.value.shape) != product(site.value.storage.values[0].shape):
        site.widen()  # a write to a part completes the whole
    if site.value.is_view and not site.can_replace():
        return None
    try:
        return _first_proved(site, forms, last)
    finally:
        _spare_the_chain(site)


def _forms(last: Op) -> list[Form]:
    forms: list[Form] = []
    if last.name in TOTALS:
        forms += [_scores, _apply] * candidates.reads_windows(last)
        return forms + [masked_apply] * candidates.reads_masked(last)
    forms += [_scores] * candidates.picks_from_totals(last)
    forms += [one_of_the_diagonals] * (bool(forms) and last.name in DIAGONALS)
    forms += [gathered_band] * (last.name in GATHERS and candidates.mixes_a_total(last))
    return forms + [summed_apply] * candidates.adds_up_products(last)


def _first_proved(site: Site, forms: list[Form], last: Op) -> Proposal | None:
    matcher = Matcher(site)
    for form in forms:
        root = site.root()
        if code := form(matcher, root):
            return None if code.matches[-1].is_lookup else proposal_for(site, root, code)
    if last.name not in (*TOTALS, *GATHERS, *JOINS):
        return None  # an earlier site may yet be a band
    if matcher.reads_data:
        raise Decline("the indices or the mask arrive as data, which proves nothing about a band")
    if matcher.came_close:
        raise Decline("it reads like a band, but its indices or its edge values are not those of one")
    return None


def _scores(matcher: Matcher, root: Element) -> Code | None:
    reading = Reading(matcher.site.reader)
    code = matcher.match(reading, root, is_apply=False) if reading.add_totals(root) else None
    matcher.reads_data |= not code and _gathers_by_data(reading, root)
    return code


def _apply(matcher: Matcher, root: Element) -> Code | None:
    reading = Reading(matcher.site.reader)
    is_one_sum = reading.add_totals(root) and len(reading.totals) == 1
    return matcher.match(reading, root, is_apply=True) if is_one_sum else None


def _gathers_by_data(reading: Reading, root: Element) -> bool:
    """Whether a product's rows, or its columns, are picked for each row by a tensor's values."""
    if reading.gather:
        indices = depends_on_data(reading.reader, reading.gather)
        is_product = candidates.is_scaled_product(reading.gather.value, reading.gather.time)
        return is_product and any(len(index.axes) > 1 for index in indices)
    ends = [paths[0] for each in reading.products[:1] for paths in each.factors]
    for keyed, other in zip(ends, ends[::-1]):
        indices = depends_on_data(reading.reader, keyed.end) if isinstance(keyed.end, Gathered) else []
        rows = set(root.axes).intersection(other.trail[-1].element.axes if other.trail else ())
        if any(len(index.axes) > 1 and rows & set(index.axes) for index in indices):
            return True
    return False


def _spare_the_chain(site: Site) -> None:
    """Each link of a long chain of sums or writes is a site, and reading it takes time in its length."""
    links = [op for op in site.reader.passed if op.written or op.name == "add"]
    if len(links) > _LONG_CHAIN:
        for link in sorted(links, key=lambda op: op.time)[: -_RETRIES - 1]:
            site.sweep.considered.update(site.flow.ops_of(link.node))

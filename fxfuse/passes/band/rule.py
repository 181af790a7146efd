"""The `band` rewrite."""

from __future__ import annotations

from collections.abc import Callable

from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Gathered
from fxfuse.ir.values import Op
from fxfuse.kernels.band.arguments import DTYPES
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.band import candidates
from fxfuse.passes.band.masked import masked_apply
from fxfuse.passes.band.match import Match, Matcher
from fxfuse.passes.band.positions import depends_on_data
from fxfuse.passes.band.reading import Reading
from fxfuse.passes.band.summands import read_sum
from fxfuse.passes.band.worth import proposal_for
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.site import Decline, Proposal, Site

Form = Callable[[Matcher, Element], Match | None]
_LONG_CHAIN, _RETRIES = 16, 3


def band(site: Site) -> Proposal | None:
    if site.value.dtype not in DTYPES or (site.value.fake.requires_grad and not site.mode.grad):
        return None
    last = site.ops[-1]
    if last.name in TOTALS:
        forms = [_scores, _apply] * candidates.reads_windows(last) + [masked_apply] * candidates.reads_masked(
            last
        )
    else:
        forms = [_scores] * candidates.picks_from_totals(last) + [_summed] * candidates.adds_up_products(last)
    if not forms:
        return None
    if last.written and product(site.value.shape) != product(site.value.storage.values[0].shape):
        site.widen()  # a write to a part completes the whole
    if site.value.is_view and not site.can_replace():
        return None
    try:
        return _first_proved(site, forms, last)
    finally:
        _spare_the_chain(site)


def _first_proved(site: Site, forms: list[Form], last: Op) -> Proposal | None:
    matcher = Matcher(site)
    for form in forms:
        root = site.root()
        if match := form(matcher, root):
            return None if match.is_lookup else proposal_for(site, root, match)
    if last.name not in (*TOTALS, *GATHERS, *JOINS):
        return None  # an earlier site may yet be a band
    if matcher.reads_data:
        raise Decline("the indices or the mask arrive as data, which proves nothing about a band")
    if matcher.came_close:
        raise Decline("it reads like a band, but its indices or its edge values are not those of one")
    return None


def _scores(matcher: Matcher, root: Element) -> Match | None:
    reading = Reading(matcher.site.reader)
    match = matcher.match(reading, root.axes, is_apply=False) if reading.add_totals(root) else None
    matcher.reads_data |= not match and _gathers_by_data(reading, root)
    return match


def _apply(matcher: Matcher, root: Element) -> Match | None:
    reading = Reading(matcher.site.reader)
    is_one_sum = reading.add_totals(root) and len(reading.totals) == 1
    return matcher.match(reading, root.axes, is_apply=True) if is_one_sum else None


def _summed(matcher: Matcher, root: Element) -> Match | None:
    reading = read_sum(matcher.site.reader, root)
    return reading and matcher.match(reading, root.axes, is_apply=True)


def _gathers_by_data(reading: Reading, root: Element) -> bool:
    """Whether a product's rows, or its columns, are picked for each row by a tensor's values."""
    if reading.gather:
        indices = depends_on_data(reading.reader, reading.gather)
        is_product = candidates.is_scaled_product(reading.gather.value, reading.gather.time)
        return is_product and any(len(index.axes) > 1 for index in indices)
    for factors in (
        (reading.products[0].factors, reading.products[0].factors[::-1]) if reading.products else ()
    ):
        gather, others = (
            factors[0][0].end,
            {axis for stop in factors[1][0].trail[-1:] for axis in stop.element.axes},
        )
        for index in depends_on_data(reading.reader, gather) if isinstance(gather, Gathered) else ():
            if len(index.axes) > 1 and others & set(index.axes) & set(root.axes):
                return True
    return False


def _spare_the_chain(site: Site) -> None:
    """Each link of a long chain of sums or writes is a site, and reading it takes time in its length."""
    links = sorted(
        (op for op in site.reader.passed if op.written or op.name == "add"), key=lambda op: op.time
    )
    if len(links) > _LONG_CHAIN:
        site.sweep.considered.update(
            op for link in links[: -_RETRIES - 1] for op in site.flow.ops_of(link.node)
        )

"""A matmul whose one operand is zero outside a band, by a mask or by a pad-and-view skew."""

from __future__ import annotations

from fxfuse.ir.conditions import in_range, negation
from fxfuse.ir.index import Index, bind
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element
from fxfuse.passes.band.match import Code, Matcher
from fxfuse.passes.band.paths import paths_of
from fxfuse.passes.band.reading import Product, Reading
from fxfuse.passes.band.support import axes_of, diagonals_of, flat, has_flag_over, support_of, without_flags
from fxfuse.passes.band.weights import Weights


def masked_apply(matcher: Matcher, root: Element) -> Code | None:
    reader = matcher.site.reader
    dense = Reading(reader)
    if not dense.add_totals(root) or len(dense.products) != 1 or dense.constants or len(dense.loops) != 1:
        return None
    starts = [paths[0].trail[0].element for paths in dense.products[0].factors if paths[0].trail]
    for weights, values in (starts, starts[::-1]) if len(starts) == 2 else ():
        if code := _sheared(matcher, root, dense, weights, values):
            return code
    return None


def _sheared(
    matcher: Matcher, root: Element, dense: Reading, weights: Element, values: Element
) -> Code | None:
    """Sums over the band's columns in place of the matrix's."""
    site, (loop,) = matcher.site, dense.loops
    flagged = support_of(site.reader, weights)
    support, own = without_flags(flagged), [axis for axis in weights.axes if axis not in values.axes]
    rows = tuple(axis for axis in root.axes if axis in own and axis in axes_of(support))
    band = diagonals_of(site.facts, support, rows, loop) if rows else None
    if band is None:
        matcher.reads_data |= not rows and has_flag_over(flagged, own, loop.axes)
        return None
    columns = Index.over(len(band))
    place = flat(rows) + columns * band.step + band.start
    exists, moved = in_range(place, product(axis.size for axis in loop.axes)), bind([loop], [place])
    keyed = paths_of(site.reader, values.substitute(moved))
    banded = Weights(site, exists).code(weights.substitute(moved))
    reading = Reading(site.reader, [Product((exists,), ([], keyed))], [((negation(exists),), 0)], (columns,))
    reading.dtype, reading.steps, reading.totals = dense.dtype, dense.steps, dense.totals
    return matcher.match(reading, root, is_apply=True, rows=banded)

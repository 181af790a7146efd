"""Bands within a dense matrix: a masked operand of a matmul, or entries picked from a product."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.conditions import TRUE, Flag, axes_of, in_range, leaves_of, negation, without_flags
from fxfuse.ir.index import Index, axes_in, bind
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element, Gathered
from fxfuse.ir.values import Op, Value
from fxfuse.passes.algebra.branches import gathered
from fxfuse.passes.algebra.paths import paths_of
from fxfuse.passes.algebra.support import Support
from fxfuse.passes.lift.views import DIAGONALS
from fxfuse.passes.prove.diagonals import diagonals_of, flat
from fxfuse.passes.rules.band.keys import Keys
from fxfuse.passes.rules.band.match import BandProduct, Code, Matcher, code_of, leaves
from fxfuse.passes.rules.band.operands import row_operand
from fxfuse.passes.rules.band.reading import Case, Reading
from fxfuse.passes.rules.band.weights import Weights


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
    flagged = Support(site.reader).of(weights)
    support, own = without_flags(flagged), [axis for axis in weights.axes if axis not in values.axes]
    rows = tuple(axis for axis in root.axes if axis in own and axis in axes_of(support))
    band = diagonals_of(site.facts, support, rows, loop) if rows else None
    if band is None:
        flags = (axes_of(leaf) for leaf in leaves_of(flagged) if isinstance(leaf, Flag))
        matcher.reads_data |= not rows and any(axes & set(own) and axes & set(loop.axes) for axes in flags)
        return None
    columns = Index.over(len(band))
    place = flat(rows) + columns * band.step + band.start
    exists, moved = in_range(place, product(axis.size for axis in loop.axes)), bind([loop], [place])
    keyed = paths_of(site.reader, values.substitute(moved))
    banded = Weights(site, exists).code(weights.substitute(moved))
    reading = Reading(site.reader, [Case((exists,), ([], keyed))], [((negation(exists),), 0)], (columns,))
    reading.dtype, reading.steps, reading.totals = dense.dtype, dense.steps, dense.totals
    return matcher.match(reading, root, is_apply=True, rows=banded)


def gathered_band(matcher: Matcher, root: Element) -> Code | None:
    """For a band gathered from more than a product, as in `(x @ y.mT + bias).gather(...)`."""
    term = matcher.site.reader.define(root)
    branches = gathered(matcher.site.reader, term, ()) if isinstance(term, Gathered) else None
    if not (branches and len(branches) == 1 and isinstance(element := branches[0][1], Element)):
        return None
    code = Weights(matcher.site, TRUE).code(element)
    return code if code.matches else None


def one_of_the_diagonals(matcher: Matcher, root: Element) -> Code | None:
    """Where nothing else is read of the product, each of its diagonals is a band of its own."""
    site, last = matcher.site, matcher.site.ops[-1]
    storage = site.value.storage
    diagonals = [value for value in storage.values if value.op and value.op.name in DIAGONALS]
    readers = [(op, value) for value in storage.values for op in value.readers if not op.is_view]
    if len(diagonals) < 2 or not all(_is_on_a_diagonal(op, value) for op, value in readers):
        return None
    reading = Reading(site.reader)
    if not reading.add_totals(root) or reading.constants or len(reading.products) != 1:
        return None
    axes = leaves(root.axes)
    x, y = (row_operand(site, reading, side, (*axes, *axes_in(reading.loops)), False) for side in (0, 1))
    rows = axes_in([root.index[-1]])
    if not (x and y and rows and site.value.op is last):
        return None
    match = BandProduct(
        site, reading, code_of(x), Keys(y, root.index[-1], rows, (), [0], "fill", None), axes, False
    )
    return replace(match.code(root), sharers=tuple(op for op, _ in readers), share=1 / len(diagonals))


def _is_on_a_diagonal(reader: Op, value: Value) -> bool:
    """Whether the value is a diagonal, which the reader neither writes nor hands on as a view."""
    return bool(
        value.op and value.op.name in DIAGONALS and not value.escapes and not reader.written.count(value)
    )

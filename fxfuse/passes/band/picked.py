"""A full product of which a gather, or some separate diagonals, pick a few entries."""

from __future__ import annotations

from dataclasses import replace

from fxfuse.ir.conditions import TRUE
from fxfuse.ir.index import axes_in
from fxfuse.ir.terms import Element, Gathered
from fxfuse.ir.values import Op, Value
from fxfuse.passes.band.keys import Keys
from fxfuse.passes.band.match import Code, Match, Matcher, code_of, leaves
from fxfuse.passes.band.operands import row_operand
from fxfuse.passes.band.positions import gathered
from fxfuse.passes.band.reading import Reading
from fxfuse.passes.band.weights import Weights
from fxfuse.passes.lift.views import DIAGONALS


def gathered_band(matcher: Matcher, root: Element) -> Code | None:
    """Where other tensors have a say between the product and the gather."""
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
    match = Match(
        site, reading, code_of(x), Keys(y, root.index[-1], rows, (), [0], "fill", None), axes, False
    )
    return replace(match.code(root), sharers=tuple(op for op, _ in readers), share=1 / len(diagonals))


def _is_on_a_diagonal(reader: Op, value: Value) -> bool:
    """And reads it in a way that a dense copy would serve as well."""
    return bool(
        value.op and value.op.name in DIAGONALS and not value.escapes and not reader.written.count(value)
    )

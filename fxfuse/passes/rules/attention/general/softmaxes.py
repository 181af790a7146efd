"""Recognises a softmax, whether it is one op or is spelled with `exp`."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fxfuse.ir.index import Index, bind
from fxfuse.ir.terms import AlongAxis, Element, Reduce, Term, applies
from fxfuse.ir.values import Op
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.reader import Reader
from fxfuse.passes.rules.attention.logits import before_shift
from fxfuse.passes.site import Site

Row = tuple[Element, Index, Index]  # the logits, their loop and the position


class Softmax(NamedTuple):
    """The entry at `position` of the softmax of `logits`, as `loop` runs."""

    logits: Element
    loop: Index
    position: Index
    dtype: torch.dtype
    ops: tuple[Op, ...]  # the last gives the weights

    def logit(self, position: Index) -> Element:
        return self.logits.substitute(bind([self.loop], [position]))


def softmax_of(site: Site, element: Element) -> Softmax | None:
    reader = Reader(site.mode, site.facts, site.value)
    term, last = reader.define(element), producer(element.value, element.time)
    found: Row | None = None
    if isinstance(term, AlongAxis) and term.name == "softmax":
        found = term.operands[0], term.loops[0], term.position[0]
    elif applies(term, "div"):
        found = _normalised(reader, *term.operands)
    elif applies(term, "exp"):
        found = _from_log(reader, _defined(reader, term.operands[0]))
    if found is None or last is None:
        return None
    return _unshifted(site, Softmax(*found, element.dtype, (*reader.passed - {last}, last)))


def softmax_divided_later(site: Site, numerator: Element, divisor: Element) -> Softmax | None:
    """As in `(e @ v) / e.sum(-1, keepdim=True)`."""
    reader = Reader(site.mode, site.facts, site.value)
    found = _normalised(reader, numerator, divisor)
    return found and _unshifted(site, Softmax(*found, numerator.dtype, (*reader.passed, site.ops[-1])))


def _defined(reader: Reader, term: Term) -> Term | None:
    return reader.define(reader.follow(term)) if isinstance(term, Element) else None


def _normalised(reader: Reader, numerator: Term, divisor: Term) -> Row | None:
    found = _within_reduction(reader, numerator, divisor, "sum")
    power = found and reader.define(found[0])
    if not (found and applies(power, "exp")):
        return None
    return (power.operands[0], *found[1:]) if isinstance(power.operands[0], Element) else None


def _from_log(reader: Reader, term: Term | None) -> Row | None:
    if isinstance(term, AlongAxis) and term.name == "log_softmax":
        return term.operands[0], term.loops[0], term.position[0]
    if applies(term, "sub"):
        return _within_reduction(reader, term.operands[0], term.operands[1], "logsumexp")
    return None


def _within_reduction(reader: Reader, entry: Term, reduced: Term, name: str) -> Row | None:
    """The row that is reduced, if it is the one that holds the entry."""
    total = _defined(reader, reduced)
    if not (isinstance(entry, Element) and isinstance(total, Reduce) and total.name == name):
        return None
    if len(total.loops) != 1 or not isinstance(total.body, Element):
        return None
    (loop,), row, entry = total.loops, reader.follow(total.body), reader.follow(entry)
    is_same = row.value is entry.value and producer(row.value, row.time) is producer(entry.value, entry.time)
    if not is_same or loop not in row.index:
        return None
    position = entry.index[row.index.index(loop)]
    return (row, loop, position) if row.substitute(bind([loop], [position])).index == entry.index else None


def _unshifted(site: Site, softmax: Softmax) -> Softmax:
    along = set(softmax.loop.axes)
    dims = [dim for dim, entry in enumerate(softmax.logits.index) if along & set(entry.axes)]
    if len(dims) != 1:
        return softmax
    logits, shift = before_shift(site, softmax.logits, dims[0])
    return softmax._replace(logits=logits, ops=(*shift, *softmax.ops))

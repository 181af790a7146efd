"""Factors that are zero but for one entry in each row: `diag`, `eye` and `one_hot`, in their spellings."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxfuse.ir.conditions import AllOf, Condition, NotNegative
from fxfuse.ir.index import Index, bind, radix_axes
from fxfuse.ir.sizes import never_negative
from fxfuse.ir.sizes import product as size_product
from fxfuse.ir.terms import Choice, Element, Gathered, Term, applies
from fxfuse.ir.values import Op
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.picks import Picks
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.algebra.sources import Source
from fxfuse.passes.lift.assembly import GATHERS
from fxfuse.passes.lift.integers import condition_of, constant_of, position_of
from fxfuse.passes.lift.origins import producer
from fxfuse.passes.lift.request import replaced

_DIAGONALS = ("diag", "diag_embed")
_INDEX_DTYPES = (torch.int64, torch.int32)


def may_be_index_map(source: Source) -> bool:
    if source.op and source.name in GATHERS:
        table = producer(source.op.first, source.op.time)
        return bool(table and table.name == "eye")
    return source.name in (*_DIAGONALS, "eye", "one_hot", "eq", "scatter")


def without_diagonals(expander: Expander, product: Product) -> Product | None:
    """`sum(k: diag(w)[i, k] * x[k, j])` is `w[i] * x[i, j]`. None if no factor goes."""
    simpler, place = product, 0
    while place < len(simpler.factors):
        found = _diagonal(expander, simpler.factors[place])
        solved = found and _solved(expander, simpler.times(found[1], place), found[0])
        simpler, place = (solved, place) if solved else (simpler, place + 1)
    return None if simpler is product else simpler


def _diagonal(expander: Expander, factor: Element) -> tuple[Condition, Product] | None:
    """Where the factor is not zero, and what it is there."""
    source, reader = expander.source(factor), expander.site.reader
    if source.name in _DIAGONALS:
        found = expander.opened(factor, _DIAGONALS, may_be_shared=True)
        if found and isinstance(term := found[0], Choice) and isinstance(term.then, Element):
            assert not isinstance(term.condition, Element)
            return term.condition, Product((term.then,), ops=found[1])
    elif source.op and source.name in ("eye", "eq"):
        made = expander.before_moves(factor, source.moves, is_exact=True)
        return (condition_of(reader, made), Product(ops=(*source.moves, source.op))) if made else None
    return None


def _solved(expander: Expander, product: Product, condition: Condition) -> Product | None:
    """The sum's one term for which an equality of two indices holds, if that always lies in range."""
    parts = condition.parts if isinstance(condition, AllOf) else ()
    sides = [part.index for part in parts if isinstance(part, NotNegative)]
    if len(parts) != 2 or len(sides) != 2 or sides[0] != -sides[1]:
        return None
    for difference in sides:
        loop = Index(0, {atom: times for atom, times in difference.terms.items() if never_negative(times)})
        axes, position = radix_axes(loop), loop - difference
        if not axes or loop.terms[axes[-1]] != 1 or not set(axes) <= set(product.summed):
            continue
        if expander.site.facts.within(position, size_product(axis.size for axis in axes)):
            loops = tuple(Index.of(axis) for axis in product.summed if axis not in axes)
            solved = replace(product.substitute(bind([loop], [position])), loops=loops)
            if solved.factors and solved.is_usable:
                return solved
    return None


def one_hot_of(expander: Expander, factor: Element) -> tuple[Picks, tuple[Op, ...]] | None:
    """With the ops that make it."""
    source = expander.source(factor)
    if not (source.op and may_be_index_map(source)):
        return None
    made = expander.before_moves(factor, source.moves, is_exact=True)
    if not (made and expander.site.reader.may_look_through(source.op, made)):
        return None
    picks = _picks(expander, source.op, made)
    if not picks or not (axes := radix_axes(picks.row)) or picks.row.terms[axes[-1]] != 1:
        return None
    is_usable = (
        picks.rows.is_plain and picks.rows.dtype in _INDEX_DTYPES and set(axes).isdisjoint(picks.rows.axes)
    )
    return (picks, (*source.moves, source.op)) if is_usable else None


def _picks(expander: Expander, op: Op, made: Element) -> Picks | None:
    reader = expander.site.reader
    if op.name == "one_hot":
        return _along(made, -1, Element(op.first, made.index[:-1], op.time))
    if op.name == "scatter":
        return _scattered(expander, op, made)
    term = reader.define(made)
    if isinstance(term, Gathered):
        return _rows_of_eye(expander, term)
    for rows, other in (term.operands, term.operands[::-1]) if applies(term, "eq") else ():
        if isinstance(rows, Element) and _is_index(other) and (row := position_of(reader, other)):
            return Picks(rows, row, may_miss=True)
    return None


def _is_index(term: Term) -> bool:
    return isinstance(term, Element) and term.dtype in _INDEX_DTYPES


def _along(matrix: Element, dim: int, rows: Element) -> Picks:
    row = matrix.index[dim]
    return Picks(rows, row, may_miss=size_product(x.size for x in row.axes) != matrix.value.shape[dim])


def _scattered(expander: Expander, op: Op, made: Element) -> Picks | None:
    """`zeros.scatter(dim, labels.unsqueeze(dim), 1)`."""
    zeros, indices, number = op.first, op["index"], op.args.get("value")
    if not (isinstance(number, (int, float)) and number == 1 and zeros.ndim and made.value is op.result):
        return None
    dim = op["dim"] % zeros.ndim
    if "reduce" in op.args or indices.shape != replaced(zeros.shape, dim, 1):
        return None
    if (
        zeros.fake.requires_grad
        or constant_of(expander.site.reader, Element(zeros, made.index, op.time)) != 0
    ):
        return None
    return _along(made, dim, Element(indices, replaced(made.index, dim, Index()), op.time))


def _rows_of_eye(expander: Expander, term: Gathered) -> Picks | None:
    """`torch.eye(classes)[labels]`."""
    eye, (rows, row) = producer(term.value, term.time), term.index
    if not (eye and isinstance(rows, Element) and isinstance(row, Index)) or term.value.fake.requires_grad:
        return None
    matrix = Element(term.value, (row, row), term.time)
    if term.value.shape[0] != term.value.shape[1] or not expander.site.reader.may_look_through(eye, matrix):
        return None
    picks = _along(matrix, 1, rows)
    return None if picks.may_miss else replace(picks, wraps_negative=term.wraps_negative)

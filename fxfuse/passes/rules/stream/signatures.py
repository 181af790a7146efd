"""Along which dims an op can run a block at a time, as its lifted term shows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from fxfuse.internals.aten import out_of_place
from fxfuse.internals.fakes import tree_leaves
from fxfuse.internals.symbols import SYMBOLIC, expression_of, size_of
from fxfuse.ir.conditions import axes_of
from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.program import encoded, mapped
from fxfuse.ir.sizes import Size, product, quotient
from fxfuse.ir.terms import (
    AlongAxis,
    Choice,
    Element,
    Gathered,
    Joined,
    Pointwise,
    Position,
    Reduce,
    Term,
    is_sum,
)
from fxfuse.ir.values import Op, Value
from fxfuse.passes.flow.recording import read_arguments
from fxfuse.passes.lift.batched import BATCHED
from fxfuse.passes.lift.integers import position_of
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.lift.reader import Reader, lifter_of, whole
from fxfuse.passes.lift.reductions import SUMMED
from fxfuse.passes.lift.request import Request, replaced
from fxfuse.passes.lift.views import EXPANDS, REPEATS, RESHAPES, SPLITS
from fxfuse.passes.prove.facts import DependsOnData, Facts
from fxfuse.passes.rules.stream.versions import Version

_FILLS = (
    "zeros", "zeros_like", "new_zeros", "zero", "ones", "ones_like", "new_ones", "full", "full_like",
    "new_full", "fill",
)  # fmt: skip
_MOVES = (*_FILLS, *CASTS, "copy", *EXPANDS)
BY_POSITION = ("tril", "triu", "eye", "fill_diagonal")
_SLICES = ("slice", "narrow", *SPLITS)
Labels = tuple[int | None, ...]


class Form(Enum):
    CALL = auto()  # the same op on blocks of its operands
    RESHAPE = auto()
    REPEAT = auto()  # a reshape, a broadcast and a reshape
    MOVE = auto()  # one operand or a number, cast and broadcast


@dataclass(frozen=True)
class Signature:
    """As for einsum, dims with one label go together. The result's dims are the first labels, in order."""

    form: Form
    sizes: tuple[Size, ...]  # of each label
    whole: frozenset[int] = frozenset()  # the labels that cannot be cut
    operands: tuple[Labels | None, ...] = ()  # None for one whose elements are not needed
    shift: tuple[int, Size] | None = None  # a slice's dim and start
    counters: tuple[tuple[int, int], ...] = ()  # an operand that only counts along a label, as `arange` does
    spread: tuple[tuple[Size, ...], ...] = ()  # a repeat's shapes before and after its broadcast
    is_sum: bool = False  # over the labels that the result lacks
    work: Size = 1  # the steps that computing it takes


def signature_of(version: Version, facts: Facts) -> Signature | None:
    """None for an op that is not known well enough."""
    op, value = version.op, version.value
    if op is None or not op.name or not is_plain(version):
        return None
    if op.name == "as_strided":  # its sizes and strides are those of the whole tensor, not of a block
        return None
    try:
        for size in value.shape:
            facts.example(size)
        if version.part:
            return _of_write(version, version.part, facts)
        return _of_call(op, value, facts)
    except DependsOnData:
        return None


def is_plain(version: Version) -> bool:
    op, value = version.op, version.value
    assert op is not None
    tensors = [value, *(operand.value for operand in version.operands)]
    if any(0 in x.shape or x.fake.is_conj() or x.fake.is_neg() or x.fake.is_meta for x in tensors):
        return False
    if any(x.fake.device != value.fake.device and x.ndim for x in tensors):
        return False
    if any(x.node is None and x.op and x.op.name == "literal" and x.ndim for x in tensors):
        return False
    if op.written and not version.is_view:
        # Other code may see the write, or it may keep a gradient that the new value does not have.
        keeps_gradient = not op.mode.grad and any(x.fake.requires_grad for x in value.storage.values)
        return not (value.storage.is_exposed(op.time + 1) or keeps_gradient or op.args.get("out") is not None)
    return True


def _of_write(version: Version, part: Value, facts: Facts) -> Signature | None:
    assert part.op is not None
    view, shape = _of_call(part.op, part, facts), version.value.shape
    if view is None or view.form is Form.MOVE or part.op.name == "detach":
        return None
    if view.form is Form.RESHAPE:
        return Signature(Form.RESHAPE, shape, operands=(None, ()), work=product(shape))
    labels = view.operands[0] or ()
    dims = {
        label: dim
        for dim, label in enumerate(labels)
        if label is not None and labels.count(label) == 1 and part.shape[label] == shape[dim]
        if label not in view.whole and (view.shift is None or view.shift[0] != dim)
    }
    operands = tuple(range(len(shape))), tuple(map(dims.get, range(part.ndim)))
    return Signature(
        Form.CALL, shape, frozenset(operands[0]) - set(dims.values()), operands, work=product(shape)
    )


def _of_call(op: Op, value: Value, facts: Facts) -> Signature | None:
    shape, same = value.shape, tuple(range(value.ndim))
    if op.name in RESHAPES:
        is_reshape = op.first.dtype == value.dtype and op.result is not op.first
        return Signature(Form.RESHAPE, shape, operands=((),), work=product(shape)) if is_reshape else None
    if op.name in REPEATS:
        return _of_repeat(op, value)
    for argument in tree_leaves(op.args):
        facts.example(expression_of(argument) if isinstance(argument, SYMBOLIC) else 0)
    if op.name in ("detach", "dropout", *BY_POSITION):
        if op.name == "fill_diagonal" and (value.ndim != 2 or op["wrap"]):
            return None
        if op.name == "dropout" and not (isinstance(op["p"], (float, torch.SymFloat)) and value.is_inexact):
            return None
        return Signature(Form.CALL, shape, operands=(same,) * len(op.reads), work=product(shape))
    if op.name == "gather" and (picks := _of_picks(op, value)):
        return picks
    lifters, is_move = list(filter(None, (lifter_of(op), BATCHED.get(op.name)))), op.name in _MOVES
    if op.is_view and len(op.reads) > 1:  # a version of a view has only its source as an operand
        return None
    if not lifters or not (is_move or (out_of_place(op.target) and can_be_stored(op))):
        return None
    # One tensor may be two of the operands, as in `einsum("id,jd->ij", x, x)`.
    slots: list[Value] = []

    def own_copy(argument: Any) -> Any:
        if isinstance(argument, Value):
            slots.append(argument := dataclasses.replace(argument))
        return argument

    args = op.args | mapped(own_copy, read_arguments(op))
    args |= {"reduction": SUMMED} if args.get("reduction") else {}
    root = whole(value, op.time)
    request = Request(dataclasses.replace(op, args=args), value, root.index, op.time, facts)
    term = next((term for lifter in lifters if (term := lifter(request)) is not None), None)
    if term is None:
        return None
    if op.name == "index" and isinstance(term, Gathered):
        return _labelled(op, root, *_with_counters(term, op, slots, facts))
    return _labelled(op, root, term, slots, ())


def _of_picks(op: Op, value: Value) -> Signature | None:
    """A `gather` from every row reduces the rows, as a sum of the blocks in which all else is zero."""
    source, same = op.first.shape, tuple(range(value.ndim))
    if op["sparse_grad"] or not 0 < value.ndim == len(source):
        return None
    dim = size_of(op["dim"]) % value.ndim
    if replaced(source, dim) != replaced(value.shape, dim):
        return None
    operands = replaced(same, dim, value.ndim), same
    return Signature(Form.CALL, (*value.shape, source[dim]), operands=operands, work=product(source))


def _of_repeat(op: Op, value: Value) -> Signature | None:
    old = op.first.shape
    if op.name != "repeat_interleave":
        pairs = list(zip(value.shape, (*[1] * (value.ndim - len(old)), *old)))
        before = tuple(x for _, size in pairs for x in (1, size))
        after = tuple(x for new, size in pairs for x in (quotient(new, size), size))
    elif "self" not in op.args or isinstance(op["repeats"], Value) or not old:
        return None
    else:
        end = len(old) if op["dim"] is None else size_of(op["dim"]) % len(old) + 1
        before, after = ((*old[:end], times, *old[end:]) for times in (1, size_of(op["repeats"])))
    return Signature(
        Form.REPEAT, value.shape, operands=((),), spread=(before, after), work=product(value.shape)
    )


def can_be_stored(op: Op) -> bool:
    try:
        encoded(mapped(lambda x: None if isinstance(x, (Value, *SYMBOLIC)) else x, op.args))
    except TypeError:
        return False
    return True


def _with_counters(
    term: Gathered, op: Op, slots: list[Value], facts: Facts
) -> tuple[Term, list[Value], tuple[tuple[int, Axis], ...]]:
    """`x[arange(n), labels]` takes from each row, so its rows can be cut."""
    entries, counters = list(term.index), []
    for dim, entry in enumerate(term.index):
        if isinstance(entry, Element) and len(entry.axes) == 1:
            slot = next(n for n, x in enumerate(slots) if x is entry.value)
            position = position_of(Reader(op.mode, facts), dataclasses.replace(entry, value=op.reads[slot]))
            if position == Index.of(entry.axes[0]) and entry.axes[0].size == term.value.shape[dim]:
                entries[dim] = position
                counters.append((slot, entry))
    picked = dataclasses.replace(term, index=tuple(entries))
    kept = Pointwise("", (picked, *(entry for _, entry in counters)), term.value.dtype)
    return kept, slots, tuple((slot, entry.axes[0]) for slot, entry in counters)


def _labelled(
    op: Op, root: Element, term: Term, slots: list[Value], counters: tuple[tuple[int, Axis], ...]
) -> Signature:
    mixed: set[Axis] = set()
    found = list(_reads(term, mixed))
    axes: list[Any] = [entry.lone_atom() or object() for entry in root.index]
    every = axes_in(entry for _, index in found for entry in index if isinstance(entry, Index))
    mixed.update(axis for entry in root.index if entry.lone_atom() is None for axis in entry.axes)
    axes += [axis for axis in every if axis not in root.axes]
    shift, operands = None, list[Labels | None]()
    for value in slots:
        indices = [index for x, index in found if x is value]
        labels: list[int | None] = []
        for dim, size in enumerate(value.shape):
            entries = {x for index in indices if isinstance(x := index[dim], Index)}
            entry = next(iter(entries), Index())
            if op.name in _SLICES and dim == size_of(op["dim"]) % value.ndim and entry.axes:
                shift, entry, size = (dim, entry.constant), entry - entry.constant, root.value.shape[dim]
            atom = entry.lone_atom() if len(entries) == 1 else None
            is_label = isinstance(atom, Axis) and atom.size == size and atom in axes
            labels.append(axes.index(atom) if is_label else None)
            mixed.update(() if is_label else axes_in(entries))
        if op.written and value is slots[0] and op.name in _MOVES and op.first.fake.requires_grad:
            labels, indices = (
                list(range(value.ndim)),
                [root.index],
            )  # what it overwrites gets a gradient of zero
        operands.append(tuple(labels) if indices or op.name not in _MOVES else None)
    present = {label for labels in operands for label in labels or ()}
    form = Form.MOVE if op.name in _MOVES else Form.CALL
    uncut = (
        label
        for label, axis in enumerate(axes)
        if not isinstance(axis, Axis) or axis in mixed or not (form is Form.MOVE or label in present)
    )
    sizes = (*root.value.shape, *(axis.size for axis in axes[root.value.ndim :]))
    numbered = tuple((slot, axes.index(axis)) for slot, axis in counters if axis in axes)
    work = _work(op, root, term)
    return Signature(form, sizes, frozenset(uncut), tuple(operands), shift, numbered, (), is_sum(term), work)


def _reads(term: Any, mixed: set[Axis]) -> Iterator[tuple[Value, tuple[Index | Element, ...]]]:
    """Adds to `mixed` the axes whose position matters to the op, and not only to its operands."""
    if isinstance(term, (Element, Gathered)):
        yield term.value, term.index
        parts: Any = [entry for entry in term.index if isinstance(entry, Element)]
    elif isinstance(term, Choice):
        mixed.update(() if isinstance(term.condition, Element) else axes_of(term.condition))
        parts = term.condition, term.then, term.otherwise
    elif isinstance(term, Joined):
        mixed.update(term.position.axes)
        parts = [piece.at(term.position) for piece in term.pieces]
    else:
        mixed.update(term.index.axes if isinstance(term, Position) else ())
        mixed.update(axes_in(term.position) if isinstance(term, AlongAxis) else ())
        parts = [term.body] if isinstance(term, Reduce) else getattr(term, "operands", ())
    for part in parts:
        yield from _reads(part, mixed)


def _work(op: Op, root: Element, term: Term) -> Size:
    while isinstance(term, Pointwise) and term.operands and not isinstance(term.operands[0], Element):
        term = term.operands[0]
    count = product(root.value.shape)
    if "conv" in op.name:
        return count * product(op["weight"].shape[1:])
    if "attention" in op.name:
        return 2 * count * op.reads[1].shape[-2]
    if isinstance(term, Reduce) or op.name in ("cdist", "cosine_similarity", "pairwise_distance"):
        depth = op.reads[0].shape[op.args.get("dim", -1) :][:1] if isinstance(term, AlongAxis) else ()
        loops = [axis.size for axis in term.axes] if isinstance(term, Reduce) else depth
        return count * product(loops)
    return count

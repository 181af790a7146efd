"""Tells from the names of ops alone whether a band may end at a site. This is cheap, unlike lifting."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from fxfuse.ir.values import Op, Storage, Value
from fxfuse.passes.algebra.sources import TOTALS
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.lift.origins import MOVES, is_boolean, producer, values_behind
from fxfuse.passes.lift.pointwise import CASTS, is_pointwise
from fxfuse.passes.lift.views import DIAGONALS

PADS = frozenset(("pad", "constant_pad_nd"))
_STRIDED = frozenset(("unfold", "as_strided", *DIAGONALS))
_CHOICES = frozenset(("where", "masked_fill", "index_put", "tril", "triu", "diag", "diag_embed"))
_ASSEMBLIES = frozenset((*JOINS, *GATHERS, "copy"))
_WINDOWS = _STRIDED | _ASSEMBLIES | {"im2col"}
_CARRIERS = _WINDOWS | _CHOICES | PADS | MOVES | {*CASTS, "roll", "flip", "fill", "zero"}
_PRODUCTS = frozenset(("mul", "multiply"))
_MOST_OPS = 32  # besides views


def _below(op: Op, passes: Callable[[Op], bool]) -> list[Op]:
    """The nearest ops that lead to its floating-point operands, through those that pass."""
    return _nearest(_floats(op), op.time, passes)


def _nearest(values: list[Value], time: int, passes: Callable[[Op], bool]) -> list[Op]:
    found, computing = list[Op](), 0
    for _, op in values_behind(values, time, lambda _, op: passes(op), _floats):
        if op:
            found.append(op)
            computing += not op.is_view
        if computing == _MOST_OPS:
            break
    return list(dict.fromkeys(found))


def _from(op: Op, passes: Callable[[Op], bool]) -> list[Op]:
    return [op, *_below(op, passes)] if passes(op) else [op]


def _floats(op: Op) -> list[Value]:
    """A few serve, since the pieces of a long `cat` are all made alike."""
    return [value for value in op.reads if value.dtype.is_floating_point][:4]


def _carries(op: Op) -> bool:
    if op.name in _CARRIERS or op.name in _PRODUCTS:
        return True
    return is_pointwise(op) and sum(set(value.shape) - {1} != set() for value in op.reads) == 1


def reads_windows(total: Op) -> bool:
    return any(op.name in _WINDOWS for op in _below(total, _carries))


def reads_masked(total: Op) -> bool:
    ops = _below(total, lambda op: _carries(op) or _combines_masks(op))
    return any(op.name in _CHOICES | PADS or any(is_boolean(x, op.time) for x in op.reads) for op in ops)


def _combines_masks(op: Op) -> bool:
    return op.name in ("add", "sub") and any(x.name in _CHOICES for x in _below(op, lambda _: False))


def picks_from_totals(last: Op) -> bool:
    """Whether the op assembles its result from sums of products, or views some diagonals of one."""
    is_masking = last.name in _PRODUCTS and any(is_boolean(value, last.time) for value in last.reads)
    if not (last.name in _CARRIERS or is_masking) or last.name in CASTS:
        return False
    ops = _from(last, _carries)
    names = {op.name for op in ops}
    if last.name in MOVES:  # a view of what is assembled already would only hide the assembly's own site
        moves = [op.name for op in _from(last, lambda op: op.name in MOVES and op.name not in _STRIDED)]
        return bool(names & TOTALS) and (moves[-1] in _STRIDED or moves[-1] in PADS)
    return bool(names & TOTALS) and (
        bool(names & _WINDOWS) or any(reads_windows(op) for op in ops if op.name in TOTALS)
    )


def mixes_a_total(gather: Op) -> bool:
    """Whether it picks from a pointwise function of a sum of products."""
    ops = _below(gather, lambda op: op.name in MOVES or op.name in _CHOICES or is_pointwise(op))
    return any(op.name in TOTALS for op in ops)


def adds_up_products(last: Op) -> bool:
    """Whether it ends a sum in which several products read the same two tensors."""
    if last.name not in ("add", "copy"):
        return False
    ops = _from(last, lambda op: op.name == "add" or op.name in _CARRIERS or _scales(op))
    products = [op for op in ops if op.name in _PRODUCTS and len(op.reads) == 2]
    pairs = Counter(frozenset(_origin(value, op.time) for value in op.reads) for op in products)
    return max(pairs.values(), default=0) > 1


def _scales(op: Op) -> bool:
    return is_pointwise(op) and len(op.reads) == 1


def _origin(value: Value, time: int) -> Storage:
    while (op := producer(value, time)) and not op.written and (op.name in _CARRIERS or _scales(op)):
        sources = [x for x in op.reads if x.dtype.is_floating_point]
        if not sources:
            break
        value, time = max(sources, key=lambda x: (x.is_view, x.ndim)), op.time
    return value.storage


def is_scaled_product(value: Value, time: int) -> bool:
    """Whether it comes straight from a product of two tensors that the call is given or computes."""
    ops = _nearest([value], time, lambda op: op.name in MOVES or _scales(op))
    return any(op.name in TOTALS and op.name != "linear" for op in ops)

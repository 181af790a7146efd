"""Tells from the names of ops alone whether a band may end at a site. This is cheap, unlike lifting."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator

import torch

from fxfuse.ir.values import Op, Storage, Value
from fxfuse.passes.algebra.sources import MOVES, TOTALS
from fxfuse.passes.algebra.steps import is_pointwise
from fxfuse.passes.lift.assembly import GATHERS, JOINS
from fxfuse.passes.lift.pointwise import CASTS
from fxfuse.passes.lift.reader import producer
from fxfuse.passes.lift.views import DIAGONALS

PADS = frozenset(("pad", "constant_pad_nd"))
_STRIDED = frozenset(("unfold", "as_strided", *DIAGONALS))
_CHOICES = frozenset(("where", "masked_fill", "index_put", "tril", "triu", "diag", "diag_embed"))
_ASSEMBLIES = frozenset((*JOINS, *GATHERS, "copy"))
_WINDOWS = _STRIDED | _ASSEMBLIES | {"im2col"}
_CARRIERS = _WINDOWS | _CHOICES | PADS | MOVES | {*CASTS, "roll", "flip", "fill", "zero"}
_PRODUCTS = frozenset(("mul", "multiply"))
_MOST_OPS = 48


def _behind(start: Iterable[Op | None], passes: Callable[[Op], bool]) -> Iterator[Op]:
    """The nearest ops first."""
    pending = deque(start)
    seen: set[Op] = set()
    while pending and len(seen) < _MOST_OPS:
        op = pending.popleft()
        if op is not None and op not in seen:
            seen.add(op)
            yield op
            if passes(op):
                pending += _feeding(op)


def _feeding(op: Op) -> list[Op | None]:
    sources = [value for value in op.reads if value.dtype.is_floating_point][:4]
    writes = [value.storage.writes[-1] for value in sources if value.storage.writes]
    return [*(producer(value, op.time) for value in sources), *writes]


def _carries(op: Op) -> bool:
    if op.name in _CARRIERS or op.name in _PRODUCTS:
        return True
    return is_pointwise(op) and sum(set(value.shape) - {1} != set() for value in op.reads) == 1


def is_boolean(value: Value, time: int) -> bool:
    """Whether it is a boolean tensor, perhaps moved and cast."""
    while value.dtype != torch.bool:
        op = producer(value, time)
        if op is None or op.written or not (op.name in MOVES or op.name in CASTS):
            return False
        value, time = op.first, op.time
    return True


def reads_windows(total: Op) -> bool:
    return any(op.name in _WINDOWS for op in _behind(_feeding(total), _carries))


def reads_masked(total: Op) -> bool:
    ops = _behind(_feeding(total), lambda op: _carries(op) or _combines_masks(op))
    return any(op.name in _CHOICES | PADS or any(is_boolean(x, op.time) for x in op.reads) for op in ops)


def _combines_masks(op: Op) -> bool:
    return op.name in ("add", "sub") and any(x and x.name in _CHOICES for x in _feeding(op))


def picks_from_totals(last: Op) -> bool:
    """Whether the op assembles its result from sums of products, or views some diagonals of one."""
    is_masking = last.name in _PRODUCTS and any(is_boolean(value, last.time) for value in last.reads)
    if not (last.name in _CARRIERS or is_masking) or last.name in CASTS:
        return False
    ops = list(_behind([last], _carries))
    names = {op.name for op in ops}
    if last.name in MOVES:  # a view of what is assembled already would only hide the assembly's own site
        moves = [op.name for op in _behind([last], lambda op: op.name in MOVES and op.name not in _STRIDED)]
        return bool(names & TOTALS) and (moves[-1] in _STRIDED or moves[-1] in PADS)
    return bool(names & TOTALS) and (
        bool(names & _WINDOWS) or any(reads_windows(op) for op in ops if op.name in TOTALS)
    )


def mixes_a_total(gather: Op) -> bool:
    """Whether it picks from a pointwise function of a sum of products."""
    ops = _behind(_feeding(gather), lambda op: op.name in MOVES or op.name in _CHOICES or is_pointwise(op))
    return any(op.name in TOTALS for op in ops)


def adds_up_products(last: Op) -> bool:
    """Whether it ends a sum in which several products read the same two tensors."""
    if last.name not in ("add", "copy"):
        return False
    ops = _behind([last], lambda op: op.name == "add" or op.name in _CARRIERS or _scales(op))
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
    ops = _behind([producer(value, time)], lambda op: op.name in MOVES or _scales(op))
    return any(op.name in TOTALS and op.name != "linear" for op in ops)

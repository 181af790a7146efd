"""A model may build a whole mask to keep one row. At a graph break, that row would keep it all alive."""

from __future__ import annotations

from collections.abc import Iterator

from fxfuse.internals.compiler import ends_at_a_break
from fxfuse.ir.sizes import product
from fxfuse.ir.values import Value
from fxfuse.passes.site import Applied, Site, Sweep
from fxfuse.planner.choice import WORTH_SAVING_AT_NO_COST
from fxfuse.planner.cost import holding, loop_cost

_LARGEST_SHARE = 64


def rows_of_masks(sweep: Sweep) -> Iterator[Applied]:
    """The copy is dense. Only the rest of the user's function gets it, as the graph ends before that does."""
    flow = sweep.editor.flow
    end = flow.ops[-1]
    for row in dict.fromkeys(end.reads) if ends_at_a_break(end.node.graph) else ():
        if row.op and row.node and _is_all_that_is_kept(sweep, row):
            site, whole = Site(sweep, row.node, row), row.storage.values[0]
            before, after = (
                loop_cost(site.machine, 0, size) + holding(size)
                for size in (_bytes(sweep, x) for x in (whole, row))
            )
            users = list(row.node.users)
            with sweep.editor.emitting(row.node.next, row.fake.device) as (emit, tracer):
                copy = tracer.node_of(emit.itself(row).clone())
            sweep.editor.redirect(row.node, copy, users)
            summary = (
                f"a part of a mask of {[sweep.symbols.example(x) for x in whole.shape]}, without the rest"
            )
            yield Applied(site, summary, "a copy of that part", before, after, (), ())


def _bytes(sweep: Sweep, value: Value) -> int:
    return (sweep.symbols.example(product(value.shape)) or 0) * value.dtype.itemsize


def _is_all_that_is_kept(sweep: Sweep, row: Value) -> bool:
    assert row.op is not None and row.node is not None
    flow, storage = sweep.editor.flow, row.storage
    whole, made = storage.values[0], flow.times[row.node].stop
    size = _bytes(sweep, whole)
    if size < WORTH_SAVING_AT_NO_COST or not 0 < _LARGEST_SHARE * _bytes(sweep, row) <= size:
        return False
    if storage.exposed_at != len(flow.ops) - 1 or any(x.fake.requires_grad for x in storage.values):
        return False
    later = (x for x in storage.values if any(op.time >= made for op in x.readers))
    return all(x is row for x in later) and 0 not in row.fake.stride()

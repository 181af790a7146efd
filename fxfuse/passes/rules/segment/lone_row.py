"""Lets a `repeat_interleave` that gives one row broadcast, as it does in eager.

Capture takes its size to be that of the tensor that it meets, and asserts so. Where the lengths sum to one,
they are multiplied by that size, which repeats the row just as broadcasting would.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from fxfuse.internals.fakes import tensors_in
from fxfuse.ir.sizes import product
from fxfuse.ir.values import Op, Value
from fxfuse.passes.driver import Driver
from fxfuse.passes.edit.editor import Editor
from fxfuse.passes.flow.flow import Flow
from fxfuse.passes.flow.targets import name_of
from fxfuse.passes.lift.assembly import GATHERS
from fxfuse.passes.lift.origins import is_move
from fxfuse.passes.lift.pointwise import is_pointwise
from fxfuse.passes.rules.segment.repeated import repeats_by_lengths
from fxfuse.passes.shape_prop import fake_of


def allow_lone_rows(driver: Driver) -> None:
    if not any(name_of(node) == "repeat_interleave" for node in driver.module.graph.nodes):
        return
    repeats = [
        op
        for op in driver.flow.ops
        if repeats_by_lengths(op)
        and op["output_size"] is None
        and name_of(op.node) == "repeat_interleave"
        and driver.symbols.example(product(op.result.shape))
    ]
    if repeats and _are_only_broadcast(driver.flow, repeats):
        with driver.editing() as editor:
            for op in repeats:
                _stretch(editor, op)


def _are_only_broadcast(flow: Flow, repeats: list[Op]) -> bool:
    """Whether no result can tell one row from many equal rows."""
    repeated = {op.result for op in repeats}
    for op in flow.ops:
        own = [value for value in op.reads if value in repeated]
        if not own or _needs_all_rows(op, [value for value in op.reads if value not in repeated]):
            continue
        if op.written or not _keeps_rows_apart(op, own):
            return False
        repeated.update(op.results)
    users = (user for value in repeated for node in flow.holders[value] for user in node.users)
    return all(_is_for_an_assertion(user) for user in users if not _reads(flow, user, repeated))


def _needs_all_rows(op: Op, others: list[Value]) -> bool:
    """Whether the result has all rows anyway, or one row would be an error."""
    if op.name in ("expand_as", "index_add"):
        return True
    if op.name == "einsum":
        return len(op.reads) == 2 and any(product(x.shape) == product(op.result.shape) for x in others)
    return is_pointwise(op) and any(x.shape == op.result.shape for x in others)


def _keeps_rows_apart(op: Op, own: list[Value]) -> bool:
    if op.name in GATHERS:
        return op.first not in own
    if is_move(op):
        return op.name == "expand" or product(op.result.shape) == product(op.first.shape)
    return is_pointwise(op)


def _reads(flow: Flow, node: Node, values: set[Value]) -> bool:
    return any(not values.isdisjoint(op.reads) for op in flow.ops_of(node))


def _is_for_an_assertion(node: Node) -> bool:
    return (
        node.op != "output" and not tensors_in(fake_of(node)) and all(map(_is_for_an_assertion, node.users))
    )


def _stretch(editor: Editor, op: Op) -> None:
    given, source, dim = op["repeats"], op.args.get("self"), op.args.get("dim")
    count = product((source or given).shape) if source is None or dim is None else source.shape[dim]
    with editor.emitting(op.node, given.fake.device) as (emit, tracer):
        lengths = emit.itself(given)
        is_lone = lengths.expand(emit.size(count)).sum() == 1
        stretched = torch.where(is_lone, lengths * emit.size(op.result.shape[dim or 0]), lengths)
    editor.set_argument(op.node, "repeats", 0 if source is None else 1, tracer.node_of(stretched))

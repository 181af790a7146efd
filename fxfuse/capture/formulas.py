"""Each node of a graph as the formula that the rules see in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress

import torch
from torch.fx import GraphModule, Node

from fxfuse.ir.conditions import Condition, has_flags
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Element, Term, with_elements
from fxfuse.ir.text import Printer
from fxfuse.ir.values import Op, Value
from fxfuse.passes.lift.integers import condition_of, position_of
from fxfuse.passes.lift.reader import Reader, whole
from fxfuse.passes.pipeline import drivers_for
from fxfuse.passes.prove.facts import DependsOnData, Facts
from fxfuse.passes.shape_prop import EfficientShapeProp


def formulas_of(gm: GraphModule, names: Mapping[Node, str]) -> dict[Node, tuple[str, ...]]:
    """A view has none, since it is folded into the indices of its readers. Nothing is guarded."""

    def name_of(value: Value) -> str:
        if value.node:
            return names[value.node]
        assert value.op is not None
        return f"{names[value.op.node]}.{value.op.name}"

    def lines(ops: list[Op], facts: Facts) -> Iterator[str]:
        for op in ops:
            for value in (x.storage.values[0] for x in op.written or op.results if not op.is_view):
                element = whole(value, op.time + 1)
                if (formula := _formula(Reader(op.mode, facts, value), element)) is not None:
                    printer = Printer(name_of, taken)
                    yield f"{printer.text(element)} = {printer.text(formula)}"

    EfficientShapeProp(gm).reuse()
    taken = set(names.values())
    return {
        node: tuple(lines(driver.flow.ops_of(node), Facts(driver.symbols)))
        for driver in drivers_for(gm, is_guarded=True)
        for node in driver.module.graph.nodes
    }


def _formula(reader: Reader, element: Element) -> Term | Condition | Index | None:
    """A mask or a position that the indices alone give is shown as that."""
    with suppress(DependsOnData):
        if element.dtype == torch.bool and not has_flags(condition := condition_of(reader, element)):
            return condition
        if not element.value.is_inexact and (position := position_of(reader, element)) is not None:
            return position
    term = reader.define(element)

    def earliest(operand: Element) -> Element:
        """A name stands for what the tensor holds now, so a copy of an older state keeps its own."""
        source = reader.follow(operand)
        storage = source.value.storage
        return source if storage.last_write(source.time) is storage.last_write(operand.time) else operand

    return term and with_elements(term, earliest)

"""Rewrites a copy of a graph for as many sizes as the rules allow."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxfuse.errors import MemoryBudgetError, ShapeError
from fxfuse.internals.aten import is_higher_order
from fxfuse.internals.fakes import tree_leaves
from fxfuse.internals.switches import current_mode
from fxfuse.internals.symbols import SYMBOLIC
from fxfuse.internals.tracing import einsum_paths_from_hints
from fxfuse.options import Options
from fxfuse.passes.pipeline import drivers_for, run_rules
from fxfuse.passes.shape_prop import EfficientShapeProp, fake_of, forget_fakes, was_traced_with
from fxfuse.passes.standalone.assertions import Assertions
from fxfuse.passes.standalone.copying import bodies_of, copy_of, layers_opened
from fxfuse.passes.standalone.inputs import Freedom, SymbolicInputs, plain_inputs
from fxfuse.passes.standalone.portable import make_portable
from fxfuse.passes.standalone.reliance import Reliance, depends_on_strides


def rewritten_copy(gm: GraphModule, args: Sequence[Any], options: Options, is_dynamic: bool) -> GraphModule:
    with einsum_paths_from_hints():
        if was_traced_with(gm, args) and _needs_dynamos_fakes(gm):
            result = _with_dynamos_fakes(copy_of(gm), options)
        else:
            result = _with_new_fakes(_without_fakes(copy_of(gm)), plain_inputs(gm, args), options, is_dynamic)
    result.recompile()
    return _without_fakes(result)


def _without_fakes(gm: GraphModule) -> GraphModule:
    forget_fakes(gm)
    for body in bodies_of(gm).values():
        _without_fakes(body)
    return gm


def _needs_dynamos_fakes(gm: GraphModule) -> bool:
    """Only they tie a size that is an input to its tensors, and only they reach into bodies."""
    return any(isinstance(fake_of(x), SYMBOLIC) or is_higher_order(x.target) for x in gm.graph.nodes)


def _with_dynamos_fakes(gm: GraphModule, options: Options) -> GraphModule:
    placeholders = gm.graph.find_nodes(op="placeholder")
    assertions = Assertions(gm.graph, map(fake_of, placeholders))
    EfficientShapeProp(gm).reuse()
    drivers = drivers_for(gm, is_guarded=False)
    strides = any(depends_on_strides(driver.flow) for driver in drivers)
    if run_rules(gm, drivers, options).rewrites:
        facts = [fact for driver in drivers for fact in driver.assumed]
        tensors = [x for x in placeholders if isinstance(fake_of(x), Tensor)]
        assertions.add(tensors, facts, current_mode(), strides, dtypes=True)
    return gm


def _with_new_fakes(gm: GraphModule, inputs: list[Any], options: Options, is_dynamic: bool) -> GraphModule:
    tensors = [x for x in (*tree_leaves(inputs), *gm.parameters(), *gm.buffers()) if isinstance(x, Tensor)]
    device = next((x.device for x in tensors if not x.is_meta), torch.device("cpu"))
    example = SymbolicInputs(inputs, Freedom.NONE, device)
    EfficientShapeProp(gm).propagate_flat(example.fakes)  # an example that does not fit the graph raises here
    has_one = any(isinstance(x, Tensor) and x.shape[:1] == (1,) for x in tree_leaves(example.fakes))
    freedoms = [Freedom.WITH_BATCH_OF_ONE] * has_one + [Freedom.ABOVE_ONE] if is_dynamic else []
    for freedom in freedoms:
        with suppress(ShapeError, MemoryBudgetError):  # the example's own sizes have the last word
            if result := _attempt(gm, SymbolicInputs(inputs, freedom, device), example, options):
                return result
    return _attempt(gm, example, example, options) or gm


def _attempt(
    original: GraphModule, inputs: SymbolicInputs, example: SymbolicInputs, options: Options
) -> GraphModule | None:
    """None if nothing is rewritten."""
    gm = copy_of(original)
    assertions = Assertions(gm.graph, inputs.fakes)
    with layers_opened(gm):
        EfficientShapeProp(gm).propagate_flat(inputs.fakes)
        drivers = drivers_for(gm, is_guarded=False, with_bodies=False)
        if not drivers:
            return None
        reliance, old = Reliance(drivers[0]), set(gm.graph.nodes)
        if not run_rules(gm, drivers, options).rewrites:
            return None
        used, dtypes = reliance.inputs(), reliance.names_a_dtype()
        make_portable(gm.graph, old)
    facts = reliance.facts(assertions.symbols_in(used), inputs, copy_of(original))
    old = set(gm.graph.nodes)
    assertions.add(used, facts, current_mode(), reliance.on_strides, dtypes)
    make_portable(gm.graph, old)
    EfficientShapeProp(gm).propagate_flat(example.fakes)  # runs the assertions
    return gm

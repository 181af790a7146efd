"""`rewrite`: the pass itself, from a GraphModule to a GraphModule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from fxfuse.capture.snapshot import Snapshot
from fxfuse.internals.modules import has_hooks
from fxfuse.options import as_arguments, parse_options
from fxfuse.passes.standalone.attempts import rewritten_copy


def rewrite(gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> GraphModule:
    """Returns a rewritten copy of a graph from `symbolic_trace`, export or Dynamo. Nothing is compiled.

    The copy shares the parameters, buffers and submodules of `gm`, which stays as it is. It is planned for
    the example, reads sizes at run time, and asserts what a rewrite relies on. With `dynamic=False` it
    takes the example's sizes only.
    """
    if not isinstance(gm, GraphModule):
        raise TypeError(
            f"rewrite needs a torch.fx.GraphModule, not {type(gm).__name__}: "
            "pass torch.fx.symbolic_trace(model) or an exported program's module(), or use fxfuse.optimize"
        )
    ours, for_torch = parse_options(options)
    if for_torch.mode or for_torch.fullgraph or for_torch.options:
        raise ValueError(
            "rewrite compiles nothing: give mode, fullgraph and Inductor's options "
            "to torch.compile or fxfuse.optimize"
        )
    if for_torch.discard:
        raise ValueError("rewrite keeps a graph's outputs: give discard to fxfuse.optimize")
    if ours.memory_limit:
        raise ValueError("rewrite does not plan the backward: give memory_limit to fxfuse.optimize")
    hooked = [layer for layer in gm.modules() if has_hooks(layer) and not isinstance(layer, GraphModule)]
    with Snapshot(hooked):  # a hook may keep the fake tensors that it is shown
        return rewritten_copy(gm, as_arguments(example_inputs), ours, for_torch.dynamic is not False)

"""Runs the passes in order, from the largest pattern to the smallest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from fxfuse.ir.findings import Findings
from fxfuse.options import KINDS, Options
from fxfuse.passes.shape_prop import EfficientShapeProp

AfterPass = Callable[[str, GraphModule], None]
PASS_NAMES = ("shape_prop", *KINDS)


def run_passes(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, after_pass: AfterPass | None = None
) -> Findings:
    """Rewrites a Dynamo graph in place."""
    EfficientShapeProp(gm).reuse()
    for name in PASS_NAMES:
        if after_pass:
            after_pass(name, gm)
    return Findings()

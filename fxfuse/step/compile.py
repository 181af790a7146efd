"""Takes a rewritten graph to the code that runs it, or only as far as the graphs that are planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxfuse.device.store import source_digest
from fxfuse.internals import compiler, lowering
from fxfuse.ir.findings import Findings
from fxfuse.kernels.foreign import hide_untraceable_backwards
from fxfuse.kernels.stream.returned import compiled_but_for_returned
from fxfuse.options import Options
from fxfuse.passes.pipeline import contained
from fxfuse.passes.shape_prop import fake_of
from fxfuse.step.emit import write_schedule
from fxfuse.step.planning import Goal, is_worth_planning, plan_for


@dataclass(frozen=True)
class Compiler:
    """For one of Dynamo's graphs, or any copy of it."""

    inputs: Sequence[Any]
    options: Options
    config: Mapping[str, Any]  # Inductor's

    def goal(self, findings: Findings) -> Goal:
        options = self.options
        may_recompute = options.prefer == "memory" and "recompute" not in options.disable
        return Goal(
            options.target, options.lower == "inductor", findings.seconds_won if may_recompute else None
        )

    def traced(self, gm: GraphModule) -> lowering.Lowered:
        """It leaves the graph as it is."""
        found: list[lowering.Lowered] = []

        def trace(graph: GraphModule) -> Any:
            is_eager = self.options.lower == "eager"
            with compiler.as_eager_computes():
                found.append(lowering.traced(graph, self.inputs, None if is_eager else dict(self.config)))

        hide_untraceable_backwards(copied := lowering.copy_for_backend(gm), fake_of)
        compiled_but_for_returned(copied, trace)
        return found[0]

    def compiled(self, gm: GraphModule, findings: Findings, goal: Goal) -> Callable[..., Any]:
        def replan(graphs: lowering.Lowered) -> None:
            with contained("step", always_raises=goal.most_bytes is not None):
                if is_worth_planning(graphs, goal) and (plan := plan_for(graphs, goal)).changes_the_graphs:
                    write_schedule(plan.chosen)

        def compile_graph(graph: GraphModule) -> Callable[..., Any]:
            if self.options.lower == "eager":
                with compiler.as_eager_computes():
                    return lowering.by_aten(graph, self.inputs, replan)
            config = (compiler.config_around_our_ops(graph) if findings.rewrites else {}) | dict(self.config)
            if goal.most_bytes is not None:  # it would copy tensors into a convolution's layout, unplanned
                config = {"layout_optimization": False, **config}
            # The cache holds backward formulas that were traced from this source.
            key = f"{source_digest()} {goal}"
            is_whole = goal.most_bytes is not None
            return compiler.compile_with_inductor(graph, self.inputs, config, key, replan, is_whole)

        if findings.rewrites or goal.most_bytes is not None:
            hide_untraceable_backwards(gm, fake_of)
        return compiled_but_for_returned(gm, compile_graph)

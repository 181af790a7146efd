"""Takes a rewritten graph to the code that runs it, or only as far as the graphs that are planned."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxfuse.device.store import source_digest
from fxfuse.internals import compiler, lowering
from fxfuse.internals.extern import calls_python
from fxfuse.ir.findings import Findings
from fxfuse.kernels.foreign import hide_untraceable_backwards
from fxfuse.kernels.graph_matmul import introduce_to_inductor, use_faster_matmuls
from fxfuse.kernels.stream.returned import compiled_but_for_returned
from fxfuse.options import Options
from fxfuse.passes.pipeline import contained
from fxfuse.passes.shape_prop import fake_of
from fxfuse.step.emit import write_schedule
from fxfuse.step.planning import Goal, is_worth_planning, plan_for
from fxfuse.step.positions import recompute_positions
from fxfuse.step.products import lay_out_batches


@dataclass(frozen=True)
class Compiler:
    """For one of Dynamo's graphs, or any copy of it."""

    inputs: Sequence[Any]
    options: Options
    config: Mapping[str, Any]  # Inductor's

    def goal(self, findings: Findings) -> Goal:
        options = self.options
        may_recompute = options.prefer == "memory" and "recompute" not in options.disable
        won = findings.seconds_won, findings.saved_bytes_won
        return Goal(options.target, options.lower == "inductor", may_recompute, *won)

    def traced(self, gm: GraphModule, findings: Findings) -> lowering.Lowered:
        """It leaves the graph as it is."""
        found: list[lowering.Lowered] = []

        def trace(graph: GraphModule) -> Any:
            config = None if self.options.lower == "eager" else self._config
            with compiler.as_eager_computes():
                found.append(lowering.traced(graph, self.inputs, config, self._edits(findings)))

        hide_untraceable_backwards(copied := lowering.copy_for_backend(gm), fake_of)
        compiled_but_for_returned(copied, trace)
        return found[0]

    def compiled(self, gm: GraphModule, findings: Findings, goal: Goal) -> Callable[..., Any]:
        def replan(graphs: lowering.Lowered) -> None:
            with contained("step", always_raises=goal.most_bytes is not None):
                is_ours = bool(findings.rewrites)
                if is_worth_planning(graphs, goal) and (plan := plan_for(graphs, goal)).changes_the_graphs:
                    write_schedule(plan.chosen)
                    is_ours = True
                if is_ours and goal.fuses and calls_python(self.config):
                    for graph in filter(None, (graphs.forward, graphs.backward)):
                        use_faster_matmuls(graph)

        edits = self._edits(findings)._replace(parted=replan)

        def compile_graph(graph: GraphModule) -> Callable[..., Any]:
            if self.options.lower == "eager":
                with compiler.as_eager_computes():
                    return lowering.by_aten(graph, self.inputs, edits)
            introduce_to_inductor()
            config = (compiler.config_around_our_ops(graph) if findings.rewrites else {}) | self._config
            # The cache holds backward formulas that were traced from this source.
            key = f"{source_digest()} {goal} {bool(findings.rewrites)}"
            is_whole = goal.most_bytes is not None
            return compiler.compile_with_inductor(graph, self.inputs, config, key, edits, is_whole)

        if findings.rewrites or goal.most_bytes is not None:
            hide_untraceable_backwards(gm, fake_of)
        return compiled_but_for_returned(gm, compile_graph)

    def _edits(self, findings: Findings) -> lowering.Edits:
        def edit(whole: GraphModule) -> None:
            if findings.rewrites:
                lay_out_batches(whole)
            if self.goal(findings).may_recompute:
                recompute_positions(whole)

        return lowering.Edits(whole=edit) if self.options.lower == "inductor" else lowering.Edits()

    @property
    def _config(self) -> dict[str, Any]:
        """Copies into a convolution's layout cannot all be foreseen, so a limit does without them."""
        return ({"layout_optimization": False} if self.options.memory_limit else {}) | dict(self.config)

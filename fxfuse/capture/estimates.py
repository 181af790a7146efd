"""The memory of a traced call, as it was written and as fxfuse runs it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from fxfuse.internals.lowering import Lowered
from fxfuse.ir.findings import Findings
from fxfuse.ir.memory import StepMemory
from fxfuse.passes.pipeline import contained
from fxfuse.step.account import Footprint, footprint_of
from fxfuse.step.compile import Compiler
from fxfuse.step.ledger import Ledger
from fxfuse.step.limit import checked
from fxfuse.step.planning import plan_for, unplanned
from fxfuse.step.prepare import Prepared

Run = Callable[..., Any]


class Footprints(NamedTuple):
    before: Footprint
    after: Footprint


class Estimates:
    def __init__(self, given: Sequence[Tensor], is_wanted: bool) -> None:
        """The `given` tensors were there before the call."""
        self.before, self.after = Ledger(given), Ledger(given)
        self._is_whole = is_wanted

    def traced(self, gm: GraphModule, compiler: Compiler) -> Lowered | None:
        try:
            return compiler.traced(gm) if self._is_whole else None
        except Exception as error:  # torch cannot trace every graph that the rules can read
            logging.getLogger("fxfuse").warning("There is no estimate of the memory: %r", error)
            return None

    def footprints(
        self, as_written: Lowered | None, gm: GraphModule, prepared: Prepared, findings: Findings
    ) -> Footprints | None:
        """Of a graph that the rules have been through. Without them, the call has no estimate."""
        goal, plan = prepared.compiler.goal(findings), prepared.plan
        with contained("step"):
            graphs = self.traced(gm, prepared.compiler) if findings.rewrites and not plan else as_written
            if as_written and graphs:
                after = footprint_of((plan or plan_for(graphs, goal)).chosen)
                return Footprints(footprint_of(unplanned(as_written, goal.machine(as_written))), after)
        self._is_whole = False
        return None

    def following(
        self, run: Callable[..., Any], footprints: Footprints, limit: int | None
    ) -> Callable[..., Any]:
        run = checked(run, footprints.after, limit, lambda: self.after)
        return checked(run, footprints.before, None, lambda: self.before)

    def memories(self) -> tuple[StepMemory | None, StepMemory | None]:
        is_known = self._is_whole and self.after.graphs
        return (self.before.memory(), self.after.memory()) if is_known else (None, None)

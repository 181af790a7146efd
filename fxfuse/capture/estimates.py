"""The memory of a traced call, as it was written and as fxfuse runs it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import GraphModule

from fxfuse.internals.lowering import Lowered
from fxfuse.internals.tracing import RestartAnalysis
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

    def footprints(
        self, as_written: GraphModule, gm: GraphModule, prepared: Prepared, findings: Findings
    ) -> Footprints | None:
        """`gm` has been through the rules. Without its footprints, the call has no estimate."""
        compiler, plan = prepared.compiler, prepared.plan
        old = _traced(as_written, compiler, Findings()) if self._is_whole else None
        new = _traced(gm, compiler, findings) if old and findings.rewrites and not plan else old
        if old and new:
            with contained("step"):
                goal = compiler.goal(findings)
                after = footprint_of((plan or plan_for(new, goal)).chosen)
                return Footprints(footprint_of(unplanned(old, goal.machine(old))), after)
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


def _traced(gm: GraphModule, compiler: Compiler, findings: Findings) -> Lowered | None:
    try:
        return compiler.traced(gm, findings)
    except RestartAnalysis:
        raise
    except Exception as error:  # torch cannot trace every graph that the rules can read
        logging.getLogger("fxfuse").warning("There is no estimate of the memory: %r", error)
        return None

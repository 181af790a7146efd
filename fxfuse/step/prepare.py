"""Settles the options under which a graph is rewritten and compiled, for `optimize` and `explain` alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import GraphModule

from fxfuse.internals.autograd import forward_ad_is_active
from fxfuse.internals.compiler import ends_at_a_break, run_as_it_is
from fxfuse.internals.frames import is_after_a_break, state_of_call
from fxfuse.ir.findings import Findings
from fxfuse.step.account import footprint_of
from fxfuse.step.compile import Compiler
from fxfuse.step.ledger import Ledger
from fxfuse.step.limit import checked, fitted
from fxfuse.step.planning import Goal, Plan


@dataclass(frozen=True)
class Prepared:
    """Only a limit needs its goal and plan before the rules run."""

    compiler: Compiler
    goal: Goal | None = None
    plan: Plan | None = None
    is_one_of_many: bool = False

    def compiled(self, gm: GraphModule, findings: Findings) -> Callable[..., Any]:
        options, plan = self.compiler.options, self.plan
        is_as_it_is = options.lower == "eager" and not (plan and plan.changes_the_graphs)
        if is_as_it_is or forward_ad_is_active():  # Inductor would drop the tangents
            run = run_as_it_is(gm)
        else:
            run = self.compiler.compiled(gm, findings, self.goal or self.compiler.goal(findings))
        if plan and options.memory_limit and self.is_one_of_many:
            return checked(run, footprint_of(plan.chosen), options.memory_limit, ledger_of_call)
        return run


def ledger_of_call() -> Ledger:
    return state_of_call().setdefault("ledger", Ledger())


def prepare(gm: GraphModule, compiler: Compiler, ledger: Callable[[], Ledger] = ledger_of_call) -> Prepared:
    if compiler.options.memory_limit is None:
        return Prepared(compiler)
    is_one_of_many = ends_at_a_break(gm.graph) or is_after_a_break()
    return Prepared(*fitted(gm, compiler, ledger() if is_one_of_many else None), is_one_of_many)

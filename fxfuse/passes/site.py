"""What a rewrite is given at each node, and what it may answer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from torch.fx import Node

from fxfuse.internals.symbols import Symbols
from fxfuse.ir.findings import Decline
from fxfuse.ir.index import Axis
from fxfuse.ir.sizes import product
from fxfuse.ir.terms import Element
from fxfuse.ir.values import Op, Value
from fxfuse.kernels.dispatch import triton_is_installed
from fxfuse.options import Options
from fxfuse.passes.edit.editor import Build, Editor
from fxfuse.passes.flow.targets import is_setitem
from fxfuse.passes.lift.reader import Reader, whole
from fxfuse.passes.prove.facts import Facts
from fxfuse.planner.choice import Trade
from fxfuse.planner.cost import Cost
from fxfuse.planner.machine import Machine, machine_for


@dataclass(frozen=True)
class Proposal:
    """New code for the site's value. `build` gives it labeled by the root's axes, or in the value's shape."""

    root: Element
    build: Build
    summary: str
    implementation: str
    before: Cost
    after: Cost
    op: Op | None = None  # whose line the report gives, if not the site's
    notes: tuple[str, ...] = ()
    plans: tuple[object, ...] = ()  # of the contractions or the stream that it computes
    writes: tuple[Op, ...] = ()  # writes in place that go, since `build` makes the same change
    rivals: tuple[Proposal, ...] = ()  # other code for the same value, for where the site `times_close_calls`


@dataclass(frozen=True)
class Sweep:
    """What all sites of one pass over one graph share."""

    editor: Editor
    symbols: Symbols
    options: Options
    is_guarded: bool  # Dynamo will check strides and `requires_grad` on every call
    considered: set[Op]  # a rewrite adds those that it need not be offered again


class Site:
    """A node that is still needed. Sites come from the end of the graph to its start."""

    def __init__(self, sweep: Sweep, node: Node, value: Value) -> None:
        self.sweep, self.node, self.value = sweep, node, value
        self.flow, self.options = sweep.editor.flow, sweep.options
        self.ops, self.mode = self.flow.ops_of(node), self.flow.modes[node]
        self.facts = Facts(sweep.symbols)
        self.reader = Reader(self.mode, self.facts, value)
        self.times_close_calls = False
        self.close_call: Trade | None = None  # one that `gains` has left for a timing to settle

    @staticmethod
    def at(sweep: Sweep, node: Node) -> Site | None:
        """Its value is the node's result, or the tensor that a slice assignment changes."""
        flow = sweep.editor.flow
        value = flow.value_of(node.args[0] if is_setitem(node) else node)
        ops = flow.ops_of(node) if value else []
        return Site(sweep, node, value) if value and ops and not sweep.considered.issuperset(ops) else None

    @cached_property
    def machine(self) -> Machine:
        fuses = self.sweep.is_guarded and self.options.lower == "inductor"
        return machine_for(self.value.fake.device, self.options.target, fuses)

    @property
    def planned_kernels(self) -> str:
        """The option `kernels`, with "auto" turned into "torch" where no Triton kernel can run."""
        can_run = self.machine.runs_triton and (bool(self.options.target) or triton_is_installed())
        return "torch" if self.options.kernels == "auto" and not can_run else self.options.kernels

    def root(self) -> Element:
        """The value just after the node, over new axes."""
        return whole(self.value, self.flow.times[self.node].stop)

    def widen(self) -> None:
        """Makes the tensor of which the value is a view the one to replace. Comes before any lifting."""
        self.value = self.value.storage.values[0]
        self.reader = Reader(self.mode, self.facts, self.value)

    def can_replace(self) -> bool:
        return not self.keeps_gradient() and self.sweep.editor.can_replace(self.value, self.node)

    def keeps_gradient(self) -> bool:
        """Whether the value may have one that new code here would lose, as after a write under `no_grad`."""
        storage, now = self.value.storage, self.flow.times[self.node].start
        earlier = (storage.values[0].op, *(write for write in storage.writes if write.time < now))
        return not self.mode.grad and any(op and op.mode.grad for op in earlier)

    def count(self, axes: Iterable[Axis]) -> int:
        """How many points the axes span in the example."""
        return self.facts.example(product(axis.size for axis in axes))

    def needs_grad(self, value: Value) -> bool:
        """In the example. Unless the sweep is guarded, a later call may differ."""
        sources = [value, *(read for write in value.storage.writes for read in write.reads)]
        return self.mode.grad and any(source.fake.requires_grad for source in sources)

    def may_train(self, value: Value) -> bool:
        """In the example or in any later call."""
        return self.needs_grad(value) or (self.mode.grad and not self.sweep.is_guarded)

    def is_current(self, element: Element) -> bool:
        """Whether new code can read the element with no copy taken beforehand."""
        now = self.flow.times[self.node].start
        return self.flow.is_unchanged(element.value, min(element.time, now), now)

    def gains(self, before: Cost, after: Cost) -> bool:
        budget = self.options.memory_budget
        meets_budget = budget is not None and after.scratch_bytes <= budget < before.scratch_bytes
        if self.options.force or meets_budget:
            return True
        trade = Trade(before, after, self.machine)
        self.close_call = trade if self.times_close_calls and trade.is_close else None
        return bool(self.close_call) or trade.pays(self.options.prefer)

    def require_gain(self, before: Cost, after: Cost, op: Op | None = None) -> None:
        if not self.gains(before, after):
            raise Decline(Trade(before, after, self.machine).why_declined(), op)


@dataclass(frozen=True)
class Applied:
    """What a rule has changed, if it edits the graph itself. The site gives its line and its guards."""

    site: Site
    summary: str
    implementation: str
    before: Cost
    after: Cost
    notes: tuple[str, ...]
    plans: tuple[object, ...]
    op: None = None


Rule = Callable[[Site], Proposal | None]
# For rewrites with several results. It need not remove the code that it leaves dead.
GraphRule = Callable[[Sweep], Iterable[Applied | Decline]]


def describe(op: Op) -> str:
    """An op, as a reason names it."""
    if op.node.op == "output":
        return "the caller"
    target = op.node.target
    return op.name or (target if isinstance(target, str) else getattr(target, "__name__", "other code"))

"""Runs one rule over one graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial

import sympy
from torch.fx import GraphModule, Node

from fxfuse.internals.aten import is_higher_order
from fxfuse.internals.fakes import FakeTensorMode
from fxfuse.internals.symbols import Symbols
from fxfuse.ir.findings import Decline, Declined, Findings, Rewrite
from fxfuse.ir.values import Mode
from fxfuse.options import Options
from fxfuse.passes.edit.editor import Editor
from fxfuse.passes.edit.prices import set_price
from fxfuse.passes.edit.saved import Saved
from fxfuse.passes.flow.flow import Flow
from fxfuse.passes.flow.recording import Effect, Recording, Recordings, argument_nodes
from fxfuse.passes.flow.targets import name_of
from fxfuse.passes.prove.facts import DependsOnData
from fxfuse.passes.shape_prop import EfficientShapeProp, fake_of
from fxfuse.passes.site import Applied, GraphRule, Proposal, Rule, Site, Sweep
from fxfuse.passes.source import caller_of, module_of, source_of
from fxfuse.passes.tuning.race import TIMED_KINDS, fastest
from fxfuse.planner.choice import Trade

_PINNED = "the proof holds for these sizes only, so other sizes compile again"
_GAVE_UP = "its masks or indices are too intricate, so the search for a proof stopped at its limit"
_SHARES_MEMORY = "the result shares memory with a tensor that is used later"
_KEEPS_GRADIENT = "the result lies in a tensor that was made with gradients enabled, and they are off here"


class Driver:
    """Holds what the passes know of one graph whose nodes have their fakes."""

    def __init__(
        self,
        module: GraphModule,
        fake_mode: FakeTensorMode,
        mode: Mode,
        is_guarded: bool,
        is_outermost: bool = True,
    ) -> None:
        self._is_outermost = is_outermost
        self.caller: Node | None = None  # the node that runs this graph, if only one does
        self.called: dict[Node, Driver] = {}  # the bodies, by their callers
        self.is_gone = False  # a rewrite has taken its caller's place
        self.module, self.symbols = module, Symbols(fake_mode.shape_env)
        self.symbols.spell_out_products()
        self.assumed: list[sympy.Basic] = []
        self._recordings, self._mode, self._is_guarded = Recordings(module, fake_mode), mode, is_guarded
        self._saved = cache(partial(Saved, module.graph, self.symbols))  # most graphs are never edited

    @cached_property
    def flow(self) -> Flow:
        return Flow(self._recordings, self._mode)

    def bodies(self) -> Iterator[Driver]:
        """Those of checkpoints, `cond` and `autograd.Function`, at any depth. For Dynamo's graphs."""
        seen: set[str] = set()
        for node in self.module.graph.nodes:
            names = [str(given.target) for given in node.all_input_nodes if given.op == "get_attr"]
            if not is_higher_order(node.target) or seen.issuperset(names):
                continue
            seen.update(names)
            mode = self.flow.modes[node]
            if mode.autocast and name_of(node) == "autograd_function_apply":
                names = names[:1]  # the backward was traced under autocast, but will not run under it
            for body in (getattr(self.module, name, None) for name in names):
                if isinstance(body, GraphModule):
                    EfficientShapeProp(body).reuse()
                    driver = Driver(body, self._recordings.fake_mode, mode, self._is_guarded, False)
                    driver.caller = node if self._is_called_once(names) else None
                    self.called |= {node: driver} if driver.caller else {}
                    yield from (driver, *driver.bodies())

    def _is_called_once(self, names: list[str]) -> bool:
        attributes = (x for x in self.module.graph.find_nodes(op="get_attr") if x.target in names)
        return len({user for x in attributes for user in x.users}) == 1

    def changed(self, *nodes: Node) -> None:
        """After an edit without an editor, which gave these nodes other arguments."""
        for node in nodes:
            self._recordings.pop(node, None)
        vars(self).pop("flow", None)
        self.module.recompile()

    @contextmanager
    def trusting(self, calls: Sequence[Node]) -> Iterator[None]:
        """Within the block, the flow takes these calls of bodies to do no more than read their operands."""
        for call in calls:
            inputs = [fake_of(x) for x in argument_nodes(call)]
            self._recordings[call] = Recording(Effect.READS, inputs, fake_of(call))
        if calls:
            self.changed()
        try:
            yield
        finally:
            if calls:
                self._drop_uncalled(calls)
                self.changed(*calls)

    def _drop_uncalled(self, calls: Sequence[Node]) -> None:
        graph = self.module.graph
        for call in set(calls).difference(graph.nodes):
            self.called.pop(call).is_gone = True
        gone = [x for x in graph.find_nodes(op="get_attr") if not x.users]
        for node in (x for x in gone if isinstance(getattr(self.module, str(x.target), None), GraphModule)):
            graph.erase_node(node)
            delattr(self.module, str(node.target))

    def remove_dead_code(self, for_inductor: bool = False, copies: Sequence[Node] = ()) -> None:
        with self.editing(for_inductor) as editor:
            editor.has_edited = True
            for node in reversed(self.module.graph.nodes):
                editor.settle(node)
            editor.copies += [copy for copy in copies if copy in editor.liveness.live]

    @contextmanager
    def editing(self, for_inductor: bool = False) -> Iterator[Editor]:
        """If the block raises, the graph is as it was."""
        editor = Editor(
            self.flow, self._recordings, self.symbols, self._saved, for_inductor, self._is_outermost
        )
        try:
            yield editor
        except BaseException:
            editor.undo()
            raise
        if editor.has_edited:
            editor.finish()
            del self.flow
            self._drop_needless(editor.copies)
            self.module.graph.lint()
            self.module.recompile()

    def run(self, kind: str, rule: Rule, options: Options) -> Findings:
        findings = Findings()
        with self.editing(self._is_guarded and options.lower == "inductor") as editor:
            sweep = Sweep(editor, self.symbols, options, self._is_guarded, set())
            for node in reversed(self.module.graph.nodes):
                if (
                    node in self.flow.times
                    and editor.liveness.is_needed(node)
                    and (site := Site.at(sweep, node))
                ):
                    self._try(kind, rule, site, findings)
                editor.settle(node)
        declined = list(dict.fromkeys(reversed(findings.declined)))
        return replace(findings, rewrites=findings.rewrites[::-1], declined=declined)

    def run_over_graph(self, kind: str, rule: GraphRule, options: Options) -> Findings:
        findings, for_inductor = Findings(), self._is_guarded and options.lower == "inductor"
        with self.editing(for_inductor) as editor:
            for found in rule(Sweep(editor, self.symbols, options, self._is_guarded, set())):
                if isinstance(found, Applied):
                    self._guard(found.site)
                    _record(findings, kind, found.site, found)
                elif found.op:
                    findings.declined.append(Declined(kind, *source_of(found.op.node), found.reason))
            copies, editor.copies = editor.copies, []
        if findings.rewrites:
            self.flow.unpin(editor.redrawn)
            self.remove_dead_code(for_inductor, copies)
        return replace(findings, declined=list(dict.fromkeys(findings.declined)))

    def _guard(self, site: Site) -> None:
        for fact in site.facts.assumed:
            self.symbols.guard(fact)
        self.assumed += site.facts.assumed

    def _try(self, kind: str, rule: Rule, site: Site, findings: Findings) -> None:
        site.times_close_calls = site.options.autotunes and kind in TIMED_KINDS
        try:
            proposal = rule(site)
            if not proposal and site.facts.gave_up:
                raise Decline(_GAVE_UP)
            if proposal and not proposal.writes and not site.can_replace():
                raise Decline(_KEEPS_GRADIENT if site.keeps_gradient() else _SHARES_MEMORY, proposal.op)
            if proposal and site.times_close_calls:
                proposal = fastest(site, proposal)
        except Decline as decline:
            where = source_of(decline.op.node if decline.op else site.node)
            is_cut_short = site.facts.gave_up and decline.reason != _GAVE_UP
            reason = f"{_GAVE_UP}; {decline.reason}" if is_cut_short else decline.reason
            findings.declined.append(Declined(kind, *where, reason))
            return
        except DependsOnData:
            return
        if proposal:
            self._guard(site)
            previous = site.node.prev
            if proposal.writes:
                site.sweep.editor.update(proposal.root, site.node, proposal.build, proposal.writes)
            else:
                site.sweep.editor.replace(proposal.root, site.node, proposal.build)
            set_price(_between(previous, site.node), proposal.after)
            _record(findings, kind, site, proposal)

    def _drop_needless(self, copies: list[Node]) -> None:
        """The write that a copy was taken against has often died with the old code."""
        for copy in copies:
            source = copy.all_input_nodes[0]
            values, start = self.flow.values[copy] + self.flow.values[source], self.flow.times[copy].start
            if all(self.flow.is_unchanged(value, start, len(self.flow.ops)) for value in values):
                copy.replace_all_uses_with(source)
                self.module.graph.erase_node(copy)
        vars(self).pop("flow", None)


def _between(first: Node, last: Node) -> Iterator[Node]:
    while (first := first.next) is not last:
        yield first


def _record(findings: Findings, kind: str, site: Site, proposal: Proposal | Applied) -> None:
    before, after = proposal.before, proposal.after
    price = None if site.options.force else Trade(before, after, site.machine).price()
    node = proposal.op.node if proposal.op else site.node
    rewrite = Rewrite(
        kind,
        *source_of(node),
        proposal.summary,
        proposal.implementation,
        before.flops,
        after.flops,
        before.temporary_bytes,
        after.temporary_bytes,
        (*proposal.notes, *([price] if price else []), *[_PINNED] * site.facts.pins_a_size),
        tuple(_reasoning(site, proposal)),
        module_of(node),
        caller_of(node),
    )
    won = before.seconds - after.seconds, before.saved_bytes - after.saved_bytes
    findings.add(Findings([rewrite], [], *won))


def _reasoning(site: Site, proposal: Proposal | Applied) -> Iterator[tuple[str, str]]:
    yield from (("guard", str(fact)) for fact in dict.fromkeys(site.facts.assumed) if fact is not sympy.true)
    yield from (("cost before", str(proposal.before)), ("cost after", str(proposal.after)))
    yield from (("plan", line) for plan in proposal.plans for line in str(plan).splitlines())

"""Runs the passes in order, from the largest pattern to the smallest."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch.fx import GraphModule

from fxfuse.errors import MemoryBudgetError
from fxfuse.internals.fakes import fake_mode_of
from fxfuse.internals.switches import current_mode, is_transformed
from fxfuse.ir.findings import Findings
from fxfuse.options import Options
from fxfuse.passes.driver import Driver
from fxfuse.passes.edit.tidy import tidy_views
from fxfuse.passes.rules.attention.general.finish import finish_attention
from fxfuse.passes.rules.attention.general.rule import early_attention, later_attention, unstreamed_attention
from fxfuse.passes.rules.attention.mask_rows import rows_of_masks
from fxfuse.passes.rules.attention.outer_masks import MovedMasks
from fxfuse.passes.rules.attention.rel_pos_rule import rel_pos
from fxfuse.passes.rules.attention.window_rule import band_attention, window_attention
from fxfuse.passes.rules.band.rule import band
from fxfuse.passes.rules.contraction.rule import contraction
from fxfuse.passes.rules.outer_linear.rule import outer_linear
from fxfuse.passes.rules.segment.lone_row import allow_lone_rows
from fxfuse.passes.rules.segment.rule import segment
from fxfuse.passes.rules.stream.loops.rule import roll_loops
from fxfuse.passes.rules.stream.rule import stream
from fxfuse.passes.shape_prop import EfficientShapeProp, fake_of
from fxfuse.passes.site import GraphRule, Rule

AfterPass = Callable[[str, Findings], None]  # given the pass's name, and all that is found so far


class Pass(NamedTuple):
    kind: str  # as the report and the option `disable` name it
    rule: Rule

    def run(self, driver: Driver, options: Options) -> Findings:
        return driver.run(self.kind, self.rule, options)


class GraphPass(NamedTuple):
    kind: str
    rule: GraphRule

    def run(self, driver: Driver, options: Options) -> Findings:
        return driver.run_over_graph(self.kind, self.rule, options)


class LoopPass(NamedTuple):
    """It takes the innermost graphs first, since a turn of a loop may be a checkpoint with a loop in it."""

    kind: str
    takes_large_turns: bool

    def run(self, driver: Driver, options: Options) -> Findings:
        return roll_loops(driver, self.kind, options, self.takes_large_turns)


PASSES: dict[str, Pass | GraphPass | LoopPass] = {
    "rel_pos": Pass("rel_pos", rel_pos),
    "window_attention": Pass("window_attention", window_attention),
    "attention": Pass("attention", early_attention),
    "band": Pass("band", band),
    "band_attention": Pass("window_attention", band_attention),
    "outer_linear": Pass("outer_linear", outer_linear),
    "segment": Pass("segment", segment),
    "contraction": Pass("contraction", contraction),
    "later_attention": Pass("attention", later_attention),
    "mask_rows": GraphPass("attention", rows_of_masks),
    "loops": LoopPass("stream", takes_large_turns=False),
    "stream": GraphPass("stream", stream),
    "unstreamed_attention": Pass("attention", unstreamed_attention),
    "large_loops": LoopPass("stream", takes_large_turns=True),
}
PASS_NAMES = ("shape_prop", *PASSES)
_warned: set[str] = set()


def run_passes(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, after_pass: AfterPass | None = None
) -> Findings:
    """Rewrites a Dynamo graph in place."""
    drivers: list[Driver] = []
    with contained("shape_prop"):
        EfficientShapeProp(gm).reuse()
        drivers = drivers_for(gm, is_guarded=True)
        for driver in drivers:
            allow_lone_rows(driver)
    return run_rules(gm, drivers, options, after_pass)


def drivers_for(gm: GraphModule, is_guarded: bool, with_bodies: bool = True) -> list[Driver]:
    """For a graph whose nodes have their fakes. The first is its own, unless no rule may touch it."""
    fake_mode = fake_mode_of([fake_of(node) for node in gm.graph.nodes])
    if not fake_mode or is_transformed(gm.graph):
        return []
    driver = Driver(gm, fake_mode, current_mode(), is_guarded)
    bodies = driver.bodies() if with_bodies else ()
    return [driver, *(body for body in bodies if not is_transformed(body.module.graph))]


def run_rules(
    gm: GraphModule, drivers: list[Driver], options: Options, after_pass: AfterPass | None = None
) -> Findings:
    findings, old = Findings(), {node for driver in drivers for node in driver.module.graph.nodes}
    moved = MovedMasks(drivers)
    if not options.disable >= {"attention", "window_attention"}:
        with contained("attention"):
            moved.move_in()
    for name in PASS_NAMES:
        if name in PASSES and PASSES[name].kind not in options.disable:
            for driver in drivers[::-1] if isinstance(PASSES[name], LoopPass) else drivers:
                with contained(name):
                    findings.add(PASSES[name].run(driver, options.for_kind(PASSES[name].kind)))
            drivers[:] = [x for x in drivers if not x.is_gone]
        with contained(name):
            if name == "later_attention":
                moved.finish()
            elif name == PASS_NAMES[-1]:
                finish_attention(drivers, findings, old)
        if after_pass:
            after_pass(name, findings)
    for driver in drivers if findings.rewrites else ():
        tidy_views(driver.module, old)
    return findings


@contextmanager
def contained(name: str, always_raises: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if always_raises or isinstance(error, MemoryBudgetError) or os.environ.get("FXFUSE_STRICT") == "1":
            raise
        if name not in _warned:
            _warned.add(name)
            warnings.warn(
                f"fxfuse's {name} pass failed and left the graph as it was: {error!r}. "
                "Set FXFUSE_STRICT=1 to raise instead.",
                stacklevel=1,
            )

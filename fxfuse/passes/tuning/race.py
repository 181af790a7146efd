"""Times a proposal, its rivals and the code as written, and keeps the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.fx import GraphModule

from fxfuse.device import store
from fxfuse.device.meters import Run, best_seconds
from fxfuse.internals.bodies import Tracing, outside_the_compile
from fxfuse.internals.compiler import compile_with_inductor
from fxfuse.ir.findings import Decline
from fxfuse.passes.site import Proposal, Site
from fxfuse.passes.tuning.candidates import Candidate, as_proposed, as_written
from fxfuse.planner.choice import Trade
from fxfuse.planner.rates import can_time
from fxfuse.units import in_seconds

TIMED_KINDS = ("contraction", "outer_linear", "band", "window_attention", "rel_pos")
_ROUNDS = 3
_LEAST_MEASURED_GAIN = 0.03


def fastest(site: Site, proposal: Proposal) -> Proposal:
    """Raises `Decline` if that is the code as written. What cannot be timed is settled by the estimate."""
    proposals, close_call = [proposal, *proposal.rivals], site.close_call
    is_open = (proposals[1:] or close_call) and not proposal.writes and can_time(site.value.fake.device)
    with outside_the_compile():
        seconds = _seconds(site, proposals) if is_open else None
    if seconds is None:
        if close_call and not close_call.pays(site.options.prefer):
            raise Decline(close_call.why_declined(), proposal.op)
        return proposal
    least, best = min(zip(seconds, proposals), key=lambda pair: pair[0])
    note = f"the fastest of {len(seconds)} that were timed on this device: {in_seconds(least)}"
    before, after = best.before, replace(best.after, seconds=least)
    if close_call:
        before = replace(before, seconds=seconds[-1])
        note = f"timed on this device at {in_seconds(least)}, against {in_seconds(before.seconds)} as written"
        is_faster = least < (1 - _LEAST_MEASURED_GAIN) * before.seconds
        if not (is_faster or Trade(before, after, site.machine).pays(site.options.prefer)):
            raise Decline(f"no gain: it was {note}", proposal.op)
    return replace(best, before=before, after=after, notes=(*best.notes, note))


def _seconds(site: Site, proposals: Sequence[Proposal]) -> list[float] | None:
    """Of each proposal, and then of the code as written if that is in doubt."""
    device, candidates = site.value.fake.device, [as_proposed(site, each) for each in proposals]
    if site.close_call:
        needed = {value.storage for each in candidates for value in each.inputs}
        if not (original := as_written(site, proposals[0], needed)):
            return None
        candidates.append(original)
    if not all(each.can_run for each in candidates):
        return None
    graphs, fuses = list(map(_traced, candidates)), site.machine.fuses
    name = repr([fuses, *((graph.code, [*each.inputs.values()]) for graph, each in zip(graphs, candidates))])
    seconds: list[float] | None = store.recall(device, name)
    if seconds is None:
        try:
            runs = {
                str(n): _run(x, graph if fuses else None)
                for n, (x, graph) in enumerate(zip(candidates, graphs))
            }
            seconds = list(best_seconds(runs, device, _ROUNDS, lambda _: None).values())
        except torch.OutOfMemoryError:
            return None
        store.remember(device, name, seconds)
    return seconds


def _traced(candidate: Candidate) -> GraphModule:
    tracing = Tracing((), ())
    fakes = [tracing.made(each.made).detach() for each in candidate.inputs.values()]
    return tracing.traced(lambda _, tensors: candidate(*tensors), fakes, {})


def _run(candidate: Candidate, graph: GraphModule | None) -> Run:
    """With a graph, as Inductor compiles it. It includes the backward where the graph will have one."""
    inputs = [each.made() for each in candidate.inputs.values()]
    trained = [x for x in inputs if x.requires_grad]
    config, key = {"triton.cudagraphs": False}, store.source_digest()
    compute = compile_with_inductor(graph, inputs, config, key) if graph else candidate
    seed = torch.ones_like(compute(*inputs)[0]) if trained else None

    def run() -> object:
        (result,) = compute(*inputs)
        return torch.autograd.grad(result, trained, seed, allow_unused=True) if trained else result

    return run

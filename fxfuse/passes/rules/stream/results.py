"""How each result of a stream is put together from its blocks."""

from __future__ import annotations

from fxfuse.internals.symbols import size_of
from fxfuse.ir.cuts import Window
from fxfuse.passes.rules.stream.bodies import Body
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.reductions import class_label, is_reduced
from fxfuse.passes.rules.stream.versions import Version


def combiner_of(graph: Graph, version: Version, window: Window) -> str:
    """A top-k has its combiner even where it sees whole rows: its indices spare the backward a search."""
    op, signature = version.op, graph.signature(version)
    assert op is not None and signature is not None
    is_cut = is_reduced(version, window)
    if version.part or any(x.dtype.is_complex for x in op.reads):
        return "sum"
    if op.name == "topk" and (is_cut or (op["sorted"] and graph.trains(version))):
        return "topk"
    if (op.name in ("logsumexp", "special_logsumexp") or version.absorbed) and is_cut:
        return "logsumexp"
    if op.name == "cross_entropy_loss" and any(cut.dim == class_label(signature) for cut in window):
        return "logsumexp"
    if is_cut and op.name in ("max", "min", "argmax", "argmin") and op.args.get("dim") is not None:
        return "max"
    return "amax" if is_cut and op.name in ("max", "min", "amax", "amin") else "sum"


def least_steps(body: Body) -> list[int]:
    """The first block of a top-k must fill it."""
    least = [1] * len(body.lengths)
    for version, window in body.results.items():
        for cut in window if version.op and version.op.name == "topk" else ():
            if cut.dim >= version.value.ndim and version.op:
                least[cut.axis] = max(
                    least[cut.axis], body.graph.facts[version].pin(size_of(version.op["k"]))
                )
    return least

"""The whole graphs, before and after, in Graphviz's language."""

from __future__ import annotations

import math

import graphviz

from fxfuse.records import Analysis, Listing
from fxfuse.render.words import file_and_line, printable, tensor_type
from fxfuse.units import in_bytes

FILLS = {"input": "#e6e9ec", "result": "#e6e9ec", "temporary": "#f4c7c3", "view": "white", "other": "white"}
WIDEST_INCHES = 3.0


def draw_dot(analysis: Analysis) -> str:
    """A tensor's box has an area in proportion to its bytes, or is as large as its label."""
    sides = {
        "Before": [graph.before for graph in analysis.graphs],
        "After": [graph.after for graph in analysis.graphs],
    }
    sizes = (step.bytes for listings in sides.values() for listing in listings for step in listing.steps)
    largest = max(sizes, default=0) or 1
    style = {"shape": "box", "style": "filled", "fontname": "Helvetica", "fontsize": "10"}
    dot = graphviz.Digraph("fxfuse", graph_attr={"fontname": "Helvetica"}, node_attr=style)
    for title, listings in sides.items():
        with dot.subgraph(name=f"cluster_{title}", graph_attr={"label": title}) as cluster:
            for number, listing in enumerate(listings):
                _add_steps(cluster, listing, f"{title}_{number}", largest)
    return str(dot.source)


def _add_steps(cluster: graphviz.Digraph, listing: Listing, prefix: str, largest: int) -> None:
    ids = {step.name: f"{prefix}_{number}" for number, step in enumerate(listing.steps)}
    for step in listing.steps:
        size = in_bytes(step.bytes) if step.bytes else ""
        lines = step.op, tensor_type(step.dtype, step.shape), size, file_and_line(step.file, step.line)
        label = r"\n".join(graphviz.escape(printable(line).replace("&", "&amp;")) for line in lines if line)
        side = f"{WIDEST_INCHES * math.sqrt(step.bytes / largest):.2f}"
        cluster.node(
            ids[step.name], graphviz.nohtml(label), width=side, height=side, fillcolor=FILLS[step.role]
        )
        cluster.edges((ids[source], ids[step.name]) for source in step.inputs)

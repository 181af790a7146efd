import torch

from fxfuse.ir.program import Program
from fxfuse.options import KINDS
from tests.passes.harness import rewritten_like_eager

ALONE = {"disable": [kind for kind in KINDS if kind != "stream"], "streams": True}
N, M, D = 23, 37, 3  # rows, columns and depth: [N, M] is the large tensor


def points(*batch):
    return torch.randn(*batch, N, D), torch.randn(M, D)


def programs_of(rewritten):
    graphs = [x for x in rewritten.graphs[-1].modules() if isinstance(x, torch.fx.GraphModule)]
    nodes = [node for x in graphs for node in x.graph.nodes if "fxfuse.stream" in str(node.target)]
    return [Program.from_text(node.args[2]) for node in nodes]


def streamed(function, *inputs, leaves=N * M - 1, **options):
    """Checks it against eager, and that no tensor of more than `leaves` elements is left."""
    rewritten = rewritten_like_eager(function, *inputs, **ALONE | options)
    assert "stream" in rewritten.kinds, rewritten.reasons("stream")
    assert options.get("dynamic") or rewritten.largest_tensor() <= leaves
    return rewritten


def combiners(rewritten):
    return {result.combiner for program in programs_of(rewritten) for result in program.results}

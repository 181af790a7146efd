"""`band_scores` as the product that it stands for, so that rules see through what the band rule made."""

from __future__ import annotations

from fxfuse.internals.symbols import size_of
from fxfuse.ir.conditions import TRUE, in_range
from fxfuse.ir.index import Index
from fxfuse.ir.terms import Number, Reduce, Term
from fxfuse.ir.values import Op
from fxfuse.passes.lift.assembly import EDGES, choice
from fxfuse.passes.lift.request import Request, lifts
from fxfuse.passes.prove.facts import Facts

BAND_SCORES, BAND_APPLY = "fxfuse::band_scores", "fxfuse::band_apply"
_AS_PAD = {"fill": "constant", "clamp": "replicate", "wrap": "circular"}


def offsets_of(facts: Facts, op: Op) -> range | None:
    """Of a band op, if they are evenly spaced and the same for all heads."""
    if len(op["runs"]) != 3 or len(set(map(size_of, op["dilations"]))) != 1:
        return None
    first, step, count, dilation = (facts.pin(size_of(x)) for x in (*op["runs"], op["dilations"][0]))
    return range(first * dilation, (first + step * count) * dilation, step * dilation) if count > 1 else None


@lifts(BAND_SCORES)
def _band_scores(request: Request) -> Term | None:
    op, (*batch, row, column) = request.op, request.index
    if (offsets := offsets_of(request.facts, op)) is None or op["edge"] not in _AS_PAD:
        return None
    depth, keys = Index.over(op["x"].shape[-1]), op["y"].shape[-2]
    key = EDGES[_AS_PAD[op["edge"]]](row + column * offsets.step + offsets.start, keys)
    factors = (
        request.broadcast(op["x"], [*batch, row, depth]),
        request.broadcast(op["y"], [*batch, key, depth]),
    )
    score = Reduce((depth,), request.pointwise("mul", *factors), request.dtype, is_matmul=True)
    return choice(
        in_range(key, keys) if op["edge"] == "fill" else TRUE, score, request.cast(Number(op["fill"]))
    )

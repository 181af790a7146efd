"""Which reductions can run across blocks."""

from __future__ import annotations

from fxfuse.ir.cuts import Window
from fxfuse.ir.values import Op
from fxfuse.passes.lift.batched import ELEMENTWISE_LOSSES
from fxfuse.passes.lift.products import MATMULS
from fxfuse.passes.lift.reductions import CLASS_LOSSES
from fxfuse.passes.rules.stream.signatures import Signature
from fxfuse.passes.rules.stream.versions import Version

SCATTER_ADDS = ("index_add", "scatter_add", "scatter_reduce", "index_put")
ORDERED = (
    "max",
    "min",
    "argmax",
    "argmin",
    "topk",
    "gather",
)  # they use positions, so a dim is cut as a whole
PRODUCTS = (*MATMULS, "linalg_vecdot", "trace")  # on a block, each gives that block's share
_OTHERS = ("sum", "mean", "amax", "amin", "logsumexp", "special_logsumexp", "any", "all", "count_nonzero")


def is_reduced(version: Version, window: Window) -> bool:
    return any(cut.dim >= version.value.ndim for cut in window)


def class_label(signature: Signature) -> int | None:
    scores = signature.operands[0]
    assert scores is not None
    return scores[min(1, len(scores) - 1)]


def norm_order(op: Op) -> int | None:
    """1 or 2, for a norm that is a sum over the elements."""
    if op.name not in ("linalg_vector_norm", "norm", "linalg_norm") or op.first.dtype.is_complex:
        return None
    order = op.args.get("ord", op.args.get("p"))
    if order is None or order == "fro":
        return 2
    return (
        int(order)
        if op.name != "linalg_norm" and isinstance(order, (int, float)) and order in (1, 2)
        else None
    )


def reducible_labels(version: Version, signature: Signature) -> list[int]:
    """Those that the result lacks, and that a combiner can reduce."""
    op = version.op
    assert op is not None
    labels = [x for x in range(version.value.ndim, len(signature.sizes)) if x not in signature.whole]
    if version.part or version.is_view or version.value.dtype.is_complex and not signature.is_sum:
        return []
    if op.name in CLASS_LOSSES:
        return [x for x in labels if op.name == "cross_entropy_loss" or x != class_label(signature)]
    if op.name in SCATTER_ADDS:
        adds = op.args.get("reduce", "sum") == "sum" and op.args.get("include_self", True)
        adds = adds and op.args.get("accumulate", True)
        sources = signature.operands[-1] or ()
        return [x for x in labels if adds and x in sources and x in (signature.operands[1] or ())]
    if op.name == "topk" and not op["sorted"]:  # eager's order would be lost
        return []
    if op.name in ORDERED and op.args.get("dim") is None:
        return labels if op.name in ("max", "min") else []
    if norm_order(op):
        return labels
    is_product = op.name in PRODUCTS and signature.is_sum and version.value.is_inexact
    return labels if is_product or op.name in (*_OTHERS, *ORDERED, *ELEMENTWISE_LOSSES) else []


def whole_operands(version: Version) -> list[int]:
    """Those that the code after the loop reads, when the op is reduced across blocks."""
    assert version.op is not None
    if version.op.name in CLASS_LOSSES:
        return [] if version.op["target"].is_inexact else list(range(1, len(version.operands)))
    return [0] if version.op.name in SCATTER_ADDS else [1] * (version.op.name == "gather")


def labels_as_inputs(version: Version) -> list[int]:
    """Those of the whole operands that the blocks read too."""
    assert version.op is not None
    return whole_operands(version) if version.op.name not in SCATTER_ADDS else []


def can_cut_a_factor(version: Version, signature: Signature, label: int) -> bool:
    """An op that gives or takes positions along a dim needs blocks of it with no gaps."""
    assert version.op is not None
    is_classes = version.op.name in CLASS_LOSSES and label == class_label(signature)
    return label < version.value.ndim or not (is_classes or version.op.name in ORDERED)

"""Removes huge temporaries from unmodified PyTorch models."""

from fxfuse import ops
from fxfuse.backend import Backend
from fxfuse.explain import explain, report_of
from fxfuse.ir.equation import einsum_shape
from fxfuse.optimize import optimize
from fxfuse.passes.shape_prop import EfficientShapeProp
from fxfuse.rewrite import rewrite

__all__ = [
    "Backend",
    "EfficientShapeProp",
    "einsum_shape",
    "explain",
    "ops",
    "optimize",
    "report_of",
    "rewrite",
]

"""The kernels, for direct use."""

from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.kernels.rel_pos.op import rel_pos_attention, rel_pos_bias
from fxfuse.kernels.segment.op import segment_mul, segment_mul_
from fxfuse.kernels.window_attention.op import window_attention

__all__ = [
    "band_apply",
    "band_scores",
    "outer_linear",
    "rel_pos_attention",
    "rel_pos_bias",
    "segment_mul",
    "segment_mul_",
    "window_attention",
]

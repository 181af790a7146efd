"""The `scaling` suite: fxfuse alone, at one length and at ten times that."""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.case import OURS, Case, Setting, named_sizes, stock_ways
from benchmarks.kernels import ROWS

# The size that grows, and its first value at the tiny, cpu and gpu sizes.
SHORT = {
    "outer_train": ("length", 4, 40, 160),
    "band_strided": ("length", 150, 16000, 160000),
    "band_gather": ("length", 150, 8000, 160000),
    "band_unfold": ("length", 150, 2048, 4096),
    "band_apply": ("length", 150, 2048, 4096),
    "window_attention": ("length", 50, 2048, 8192),
    "rel_pos_global": ("side", 6, 19, 38),
    "segment_flat": ("longest", 300, 16384, 16384),
    "matmul_chain": ("length", 90, 2048, 8192),
}
GROWTH = {"length": 10, "longest": 10, "side": 10**0.5}  # a grid's length is the square of its side


def cases(setting: Setting) -> Iterator[Case]:
    entrants = {OURS: stock_ways(setting)[OURS]}
    for name, (axis, *values) in SHORT.items():
        row, short = ROWS[name], values[("tiny", "cpu", "gpu").index(setting.size)]
        for training in row.passes():
            for label, value in (("1x", short), ("10x", round(short * GROWTH[axis]))):
                sizes = named_sizes(row.builder, getattr(row, setting.size)) | {axis: value}
                yield Case(
                    "scaling", f"{name}:{label}", training, row.builder, sizes, row.dtype(setting), entrants
                )

"""The `kernels` suite: one row for each spelling that fxfuse rewrites, beside all of its peers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch

from benchmarks import peers, workloads
from benchmarks.case import Case, Setting, Subject, named_sizes, stock_ways

Sizes = tuple[int, ...]


class Row(NamedTuple):
    kind: str
    builder: Callable[..., Subject]
    peers: Callable[..., peers.Peers] | None
    tiny: Sizes
    cpu: Sizes
    gpu: Sizes
    gpu_dtype: torch.dtype = torch.bfloat16
    trains: bool = True

    def dtype(self, setting: Setting) -> torch.dtype:
        return self.gpu_dtype if setting.on_gpu else torch.float32

    def passes(self) -> tuple[bool, ...]:
        return (False, True) if self.trains else (False,)


_OUTER = "outer_linear", workloads.outer, peers.outer
_REL_POS = "rel_pos", workloads.rel_pos_attention, peers.rel_pos_attention
_SEGMENTS = "segment", workloads.segments, peers.segments
FP32 = torch.float32

ROWS: Mapping[str, Row] = {
    "outer_train": Row(*_OUTER, (20, 24, 16, 16), (192, 128, 32, 128), (384, 128, 32, 128)),
    "outer_deep": Row(*_OUTER, (17, 70, 16, 24), (192, 512, 32, 128), (768, 512, 32, 128)),
    "outer_shallow": Row(*_OUTER, (40, 2, 16, 16), (384, 4, 32, 128), (1024, 4, 32, 128)),
    "band_loop": Row(
        "band", workloads.band_loop, peers.band,
        (150, 16, 9), (16000, 64, 128), (16000, 64, 128), FP32,
    ),
    "band_strided": Row(
        "band", workloads.band_strided, None,
        (150, 16, 20), (16000, 64, 100), (16000, 64, 100), FP32,
    ),
    "band_gather": Row(
        "band", workloads.band_gather, None,
        (150, 16, 9), (8000, 64, 100), (16000, 64, 100), FP32,
    ),
    "band_unfold": Row(
        "band", workloads.band_unfold, peers.band,
        (2, 150, 16, 9), (4, 4096, 64, 128), (48, 4096, 64, 256),
    ),
    "band_dilated": Row(
        "band", workloads.band_unfold, None,
        (2, 150, 16, 5, 4), (4, 4096, 64, 128, 4), (48, 4096, 64, 256, 4),
    ),
    "band_apply": Row(
        "band", workloads.band_apply, None,
        (2, 150, 16, 9), (4, 4096, 64, 128), (48, 4096, 64, 256),
    ),
    "window_attention": Row(
        "window_attention", workloads.window_attention, peers.window_attention,
        (2, 150, 16, 9), (4, 4096, 64, 128), (24, 8192, 64, 256),
    ),
    "rel_pos_bias": Row("rel_pos", workloads.rel_pos_bias, None, (2, 7, 16), (4, 48, 64), (12, 64, 64)),
    "rel_pos_global": Row(*_REL_POS, (2, 8, 16), (4, 48, 64), (48, 64, 64)),
    "rel_pos_window": Row(*_REL_POS, (3, 7, 16), (300, 14, 64), (1600, 14, 80)),
    "segment_rows": Row(*_SEGMENTS, (5, 9, 40), (16, 4096, 1024), (16, 65536, 1024), FP32),
    "segment_flat": Row(*_SEGMENTS, (5, 300), (512, 65536), (4096, 65536), FP32),
    "segment_in_place": Row(
        "segment", workloads.segments_in_place, None,
        (5, 9, 40), (64, 1024, 256), (64, 2048, 1024), FP32, trains=False,
    ),
    "matmul_chain": Row(
        "contraction", workloads.matmul_chain, peers.matmul_chain,
        (2, 90, 8), (4, 2048, 64), (32, 8192, 64),
    ),
    "tensor_train": Row(
        "contraction", workloads.tensor_train, peers.tensor_train,
        (5, 6, 2), (16, 16, 8), (64, 32, 8),
    ),
    "broadcast_sum": Row(
        "contraction", workloads.broadcast_sum, peers.broadcast_sum,
        (2, 24, 3, 16), (2, 256, 8, 128), (8, 256, 24, 128), FP32,
    ),
}  # fmt: skip


def cases(setting: Setting) -> Iterator[Case]:
    for name, row in ROWS.items():
        sizes = named_sizes(row.builder, getattr(row, setting.size))
        for training in row.passes():
            entrants = stock_ways(setting, training) | (
                row.peers(setting.on_gpu, **sizes) if row.peers else {}
            )
            yield Case("kernels", name, training, row.builder, sizes, row.dtype(setting), entrants)

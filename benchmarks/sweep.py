"""The `sweep` suite: is fxfuse, with default options, ever slower than torch.compile?

The shapes run from tiny to large and include awkward ones: narrow bands, windows as wide as the sequence,
and products whose written order is already the best. Every third is a training step.
"""

from __future__ import annotations

from collections.abc import Iterator

from benchmarks.case import COMPILED, OURS, Case, Setting, named_sizes, stock_ways
from benchmarks.kernels import ROWS

SHAPES = {
    "outer_train": [
        (4, 2, 4, 8), (16, 8, 8, 16), (24, 64, 16, 32), (32, 1, 32, 128), (48, 256, 8, 128),
        (64, 16, 16, 64), (64, 512, 32, 128), (97, 33, 12, 50), (96, 32, 32, 128), (128, 4, 32, 128),
        (128, 128, 32, 16), (256, 64, 4, 64), (256, 8, 16, 256), (160, 48, 32, 128),
    ],
    "band_loop": [(64, 8, 1), (1000, 16, 4), (4096, 64, 2), (2000, 256, 8), (50000, 32, 1), (16000, 64, 8)],
    "band_strided": [
        (64, 8, 3), (512, 32, 16), (4096, 64, 5), (4096, 4, 200), (1000, 128, 500), (8000, 64, 64),
        (100000, 16, 9),
    ],
    "band_gather": [
        (32, 8, 2), (128, 64, 60), (256, 16, 4), (512, 256, 16), (1024, 64, 500), (2048, 32, 32),
        (4096, 64, 2),
    ],
    "band_unfold": [
        (1, 32, 8, 2), (8, 128, 32, 4), (2, 512, 64, 32), (64, 64, 16, 30), (4, 2048, 64, 1),
        (2, 1024, 128, 16, 3), (1, 16384, 8, 64), (12, 1024, 64, 32, 2),
    ],
    "band_apply": [
        (1, 32, 8, 2), (8, 128, 32, 4), (2, 512, 64, 32), (64, 64, 16, 30), (4, 2048, 64, 1),
        (2, 1024, 128, 16), (1, 16384, 8, 64),
    ],
    "window_attention": [
        (1, 16, 8, 2), (4, 64, 32, 8), (12, 128, 64, 64), (2, 256, 16, 4), (8, 256, 64, 255),
        (4, 512, 64, 32), (64, 100, 32, 10), (4, 1024, 128, 512), (2, 1024, 64, 128), (3, 777, 80, 50),
        (1, 4096, 32, 16), (2, 2048, 64, 1024),
    ],
    "rel_pos_bias": [(1, 4, 8), (16, 7, 32), (100, 14, 64), (2, 32, 64), (12, 24, 80), (1, 48, 16)],
    "rel_pos_global": [
        (1, 4, 8), (12, 7, 32), (4, 14, 64), (400, 5, 16), (48, 14, 80), (2, 24, 64), (12, 20, 128),
        (4, 32, 64), (1, 40, 32), (1, 64, 64),
    ],
    "segment_rows": [(3, 8, 4), (16, 64, 64), (1000, 8, 128), (4, 4096, 256), (64, 512, 3), (64, 256, 512)],
    "segment_flat": [(2, 16), (64, 100), (10000, 8), (8, 100000), (256, 16384), (100000, 64)],
    "segment_in_place": [(2, 8, 4), (8, 64, 64), (16, 8, 1024), (4, 4096, 256), (12, 1024, 256)],
    "matmul_chain": [
        (1, 8, 8), (4, 32, 128), (8, 64, 64), (2, 256, 16), (16, 200, 128), (1, 2048, 8), (4, 1024, 64),
    ],
    "tensor_train": [(1, 4, 2), (64, 6, 4), (4096, 8, 16), (8, 10, 8), (512, 10, 4), (4, 14, 32)],
    "broadcast_sum": [
        (1, 8, 2, 4), (4, 32, 4, 16), (2, 128, 8, 2), (1, 64, 64, 64), (8, 16, 2, 1024), (2, 256, 4, 64),
    ],
}  # fmt: skip
GPU_GROWTH = (1, 4, 16)  # by thirds of a row's shapes, so that a GPU meets tiny and huge ones too


def _grown(row: str, sizes: dict[str, int], factor: int) -> dict[str, int]:
    """Grows a size in which the temporary is linear, and the graph constant."""
    if row == "outer_train":
        return sizes | {"length": round(sizes["length"] * factor**0.5)}
    if row == "band_gather":
        return sizes | {"length": sizes["length"] * min(factor, 8)}
    axis = next(axis for axis in ("batch", "heads", "rows", "longest", "length") if axis in sizes)
    return sizes | {axis: sizes[axis] * factor}


def cases(setting: Setting) -> Iterator[Case]:
    """The rows take turns, so that a run that is cut short has met every kind."""
    entrants = {name: stock_ways(setting)[name] for name in (COMPILED, OURS)}
    for index in range(1 if setting.size == "tiny" else max(map(len, SHAPES.values()))):
        for name, shapes in SHAPES.items():
            if index >= len(shapes):
                continue
            row = ROWS[name]
            sizes = named_sizes(row.builder, shapes[index])
            if setting.size == "gpu":
                sizes = _grown(name, sizes, GPU_GROWTH[3 * index // len(shapes)])
            label, training = "x".join(map(str, sizes.values())), row.trains and index % 3 == 2
            yield Case("sweep", f"{name}:{label}", training, row.builder, sizes, row.dtype(setting), entrants)

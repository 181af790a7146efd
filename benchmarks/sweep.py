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
        (5, 3, 4, 8), (20, 48, 16, 24), (40, 1, 32, 96), (56, 200, 8, 128), (72, 400, 32, 128),
        (101, 29, 12, 60), (112, 6, 32, 128), (144, 96, 24, 16), (224, 12, 16, 192), (80, 20, 32, 64),
        (200, 40, 8, 32),
    ],
    "band_loop": [(80, 8, 1), (1500, 24, 5), (3000, 192, 7), (40000, 32, 2), (12000, 48, 12)],
    "band_strided": [(96, 8, 4), (700, 48, 20), (5000, 4, 150), (1200, 96, 400), (80000, 16, 11)],
    "band_gather": [(48, 8, 3), (160, 48, 70), (600, 192, 12), (900, 64, 420), (3500, 48, 3)],
    "band_unfold": [
        (1, 40, 8, 3), (6, 200, 32, 5), (3, 640, 48, 40), (48, 72, 16, 33), (3, 2500, 64, 1),
        (10, 900, 64, 24, 2), (2, 6000, 32, 20), (16, 300, 128, 10),
    ],
    "band_apply": [
        (1, 40, 8, 3), (6, 200, 32, 5), (3, 640, 48, 40), (48, 72, 16, 33), (3, 2500, 64, 1),
        (1, 12000, 8, 50), (2, 6000, 32, 20), (16, 300, 128, 10),
    ],
    "window_attention": [
        (2, 24, 8, 3), (6, 96, 32, 12), (10, 160, 64, 80), (6, 320, 64, 319), (48, 120, 32, 9),
        (3, 1200, 96, 600), (5, 701, 80, 45), (1, 5000, 32, 12), (2, 1800, 64, 900), (8, 600, 64, 100),
        (2, 3000, 128, 30),
    ],
    "rel_pos_bias": [(1, 5, 8), (12, 9, 32), (80, 12, 64), (3, 28, 64), (1, 44, 16)],
    "rel_pos_global": [
        (2, 5, 8), (6, 12, 64), (300, 6, 16), (36, 16, 80), (10, 22, 96), (1, 56, 48), (4, 36, 64),
    ],
    "segment_rows": [(4, 10, 4), (800, 12, 96), (6, 3000, 192), (48, 700, 3), (48, 300, 384)],
    "segment_flat": [(3, 20), (90, 150), (8000, 10), (6, 120000), (200, 20000), (80000, 48), (30, 5000)],
    "segment_in_place": [(3, 8, 4), (10, 80, 48), (20, 10, 768), (4, 4096, 256), (14, 900, 192)],
    "matmul_chain": [
        (1, 10, 8), (3, 48, 96), (6, 80, 80), (12, 240, 128), (1, 2500, 8), (3, 1200, 48), (2, 600, 200),
    ],
    "tensor_train": [(2, 4, 2), (3000, 8, 12), (12, 9, 8), (400, 11, 4), (6, 13, 24)],
    "broadcast_sum": [
        (1, 10, 2, 4), (3, 150, 6, 2), (1, 72, 48, 48), (6, 20, 2, 768), (2, 200, 6, 80), (4, 100, 4, 32),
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

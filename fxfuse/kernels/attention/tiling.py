"""The tile sizes of the flash kernels, and the arguments that all of them take."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.launch import gpu_of, tf32_allowed

Stage = Literal["forward", "queries", "keys"]
ROOMY_SHARED_BYTES = 160 * 1024


class Tiling(NamedTuple):
    """A program owns `own` queries or keys, and takes `step` of the others at a time."""

    own: int
    step: int
    warps: int
    stages: int


# By the largest head size that each suits. A warp owns 16 rows, so that their sums stay within it.
HALF_PRECISION: dict[Stage, dict[int, Tiling]] = {
    "forward": {128: Tiling(128, 64, 8, 3), 256: Tiling(64, 32, 4, 2)},
    "queries": {64: Tiling(128, 64, 8, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(32, 16, 8, 2)},
    "keys": {64: Tiling(64, 64, 4, 3), 128: Tiling(64, 32, 4, 3), 256: Tiling(32, 16, 8, 2)},
}
SINGLE_PRECISION = {64: Tiling(32, 32, 4, 2), 128: Tiling(32, 16, 8, 2), 256: Tiling(16, 16, 8, 1)}


def tiling_for(stage: Stage, q: Tensor, v: Tensor, short: bool) -> Tiling:
    """`short` says that much of a tall tile would be idle."""
    table = SINGLE_PRECISION if q.dtype == torch.float32 else HALF_PRECISION[stage]
    depth = max(q.shape[3], v.shape[3])
    tiling = next(tiling for largest, tiling in table.items() if depth <= largest)
    if short and tiling.own > 64:
        tiling = tiling._replace(own=64, warps=4)
    if depth > 64 and gpu_of(q.device).shared_bytes < ROOMY_SHARED_BYTES:
        tiling = tiling._replace(stages=min(tiling.stages, 2))
    return tiling


def operand(x: Tensor) -> tuple[Tensor, int, int, int]:
    return x, x.stride(0), x.stride(1), x.stride(2)


def saved_for_gradients(grad: Tensor, out: Tensor, log_sum: Tensor) -> tuple[Any, ...]:
    """With room for a number that the queries' kernel leaves for the keys'."""
    log_sum = log_sum.contiguous()
    return operand(grad), operand(out), log_sum, torch.empty_like(log_sum)


def common_arguments(q: Tensor, v: Tensor, scale: float, tiling: Tiling) -> dict[str, Any]:
    return {
        "heads": q.shape[1],
        "group": q.shape[1] // v.shape[1],
        "queries": q.shape[2],
        "scale": float(scale),
        "DEPTH": q.shape[3],
        "VALUE_DEPTH": v.shape[3],
        "OWN": tiling.own,
        "STEP": tiling.step,
        "PRECISION": "tf32" if q.dtype == torch.float32 and tf32_allowed() else "ieee",
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }

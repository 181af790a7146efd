"""The tile sizes of the flash kernels, and the arguments that all of them take."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fxfuse.kernels.launch import gpu_of, tf32_allowed

Stage = Literal["forward", "queries", "keys"]


class Tiling(NamedTuple):
    """A program owns `own` queries or keys, and takes `step` of the others at a time."""

    own: int
    step: int
    warps: int
    stages: int


# By the largest head size that each suits: the largest tiles that spill no registers.
HOPPER: dict[Stage, dict[int, Tiling]] = {
    "forward": {128: Tiling(128, 64, 8, 3), 256: Tiling(64, 32, 8, 2)},
    "queries": {64: Tiling(128, 64, 8, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(32, 16, 8, 2)},
    "keys": {
        64: Tiling(64, 64, 4, 3),
        96: Tiling(64, 32, 4, 3),
        128: Tiling(128, 32, 8, 3),
        256: Tiling(32, 16, 8, 2),
    },
}
OTHER_CARDS: dict[Stage, dict[int, Tiling]] = {  # these fit in 99 KiB of shared memory
    "forward": {80: Tiling(128, 64, 8, 3), 128: Tiling(128, 32, 8, 3), 256: Tiling(32, 32, 8, 2)},
    "queries": {64: Tiling(64, 32, 4, 3), 128: Tiling(64, 32, 8, 3), 256: Tiling(32, 16, 8, 2)},
    "keys": {64: Tiling(64, 32, 4, 3), 128: Tiling(64, 32, 8, 3), 256: Tiling(32, 16, 8, 2)},
}
_FP32_GRADIENTS = {64: Tiling(32, 16, 4, 2), 128: Tiling(32, 16, 4, 2), 256: Tiling(16, 16, 8, 2)}
FP32: dict[Stage, dict[int, Tiling]] = {
    "forward": _FP32_GRADIENTS | {64: Tiling(32, 32, 4, 2), 256: Tiling(16, 16, 4, 2)},
    "queries": _FP32_GRADIENTS,
    "keys": _FP32_GRADIENTS,
}


def on_hopper(x: Tensor) -> bool:
    return gpu_of(x.device).is_hopper


def tiling_for(stage: Stage, q: Tensor, v: Tensor, short: bool) -> Tiling:
    """`short` says that much of a tall tile would be idle."""
    table = FP32 if q.dtype == torch.float32 else HOPPER if on_hopper(q) else OTHER_CARDS
    depth = max(q.shape[3], v.shape[3])
    tiling = next(tiling for largest, tiling in table[stage].items() if depth <= largest)
    return tiling._replace(own=64, warps=4) if short and tiling.own > 64 and stage != "keys" else tiling


def _precision(q: Tensor, v: Tensor) -> str:
    """Three TF32 products are about as exact as one in fp32, and faster where the registers suffice."""
    if q.dtype != torch.float32 or torch.version.hip:
        return "ieee"
    return "tf32" if tf32_allowed() else "tf32x3" if max(q.shape[3], v.shape[3]) <= 64 else "ieee"


def operand(x: Tensor) -> tuple[Tensor, int, int, int]:
    return x, x.stride(0), x.stride(1), x.stride(2)


def saved_for_gradients(grad: Tensor, out: Tensor, log_sum: Tensor) -> tuple[Any, ...]:
    """With room for a number that the queries' kernel leaves for the keys'."""
    log_sum = log_sum.contiguous()
    return operand(grad), operand(out), log_sum, log_sum.new_empty(log_sum.shape[:-1])


def common_arguments(q: Tensor, v: Tensor, scale: float, tiling: Tiling) -> dict[str, Any]:
    return {
        "heads": q.shape[1],
        "GROUP": q.shape[1] // v.shape[1],
        "queries": q.shape[2],
        "scale": float(scale),
        "DEPTH": q.shape[3],
        "VALUE_DEPTH": v.shape[3],
        "OWN": tiling.own,
        "STEP": tiling.step,
        "PRECISION": _precision(q, v),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }

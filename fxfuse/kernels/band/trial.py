"""The call by which a configuration of the band kernels proves itself."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxfuse.kernels.band.parts import width_of
from fxfuse.kernels.trials import Draw, Run, Trial


@dataclass(frozen=True)
class BandTrial(Trial):
    product: str = "scores"
    depth: int = 64
    edge: str = "fill"
    has_tiles: bool = True
    has_diagonals: bool = False
    shares_rows: bool = False  # among several parts, which then add up

    @property
    def kernel(self) -> str:
        methods = ["tiles"] * self.has_tiles + ["diagonals"] * self.has_diagonals
        return f"band_{self.product} ({' and '.join(methods)})"

    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        # 137 offsets give whole tiles too. The lists add up to more than one launch takes.
        tiles = [-70, 1, 137] + [80, 1, 9] * self.shares_rows
        diagonals = [-9, 4, 6] * (3 if self.shares_rows else 1)
        runs = tiles * self.has_tiles + diagonals * self.has_diagonals
        batch, length, ops = min(scale, 16), 140 * scale, torch.ops.fxfuse
        x, y, p = (draw(batch, length, size) for size in (self.depth, self.depth, width_of(runs)))
        band = runs, [1], self.edge, 0.5 if self.edge == "pad" else 0.0
        operands = {"scores": (x, y), "apply": (p, y), "spread": (p, x, length)}[self.product]
        return lambda kernels: [getattr(ops, f"band_{self.product}")(*operands, *band, kernels)]

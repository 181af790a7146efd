"""AlphaFold's outer-product mean, written the clear way.

fxfuse dump examples/outer_product.py:build --target sm_90 --dtype bf16
fxfuse bench examples/outer_product.py:build --backward
"""

import torch
from torch import Tensor, nn


class OuterProductMean(nn.Module):
    def __init__(self, channels: int = 32, pair_channels: int = 128) -> None:
        super().__init__()
        self.linear_out = nn.Linear(channels * channels, pair_channels)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        """`a` and `b` are [batch, residues, sequences, channels]."""
        outer = torch.einsum("...bac,...dae->...bdce", a, b)
        return self.linear_out(outer.flatten(-2)) / a.shape[-2]


def build(residues: int = 384, sequences: int = 128) -> tuple[nn.Module, tuple[Tensor, ...]]:
    return OuterProductMean(), tuple(torch.randn(1, residues, sequences, 32) for _ in range(2))

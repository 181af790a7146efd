"""AlphaFold's outer-product mean, written the clear way, before and after `fxfuse.optimize`.

python examples/outer_product.py
fxfuse dump examples/outer_product.py:build --target sm_90 --dtype bf16
"""

import torch
from rich.console import Console
from torch import Tensor, nn

import fxfuse
from fxfuse.device.meters import default_device, describe_machine
from fxfuse.measure.compare import compare
from fxfuse.render.measurements import measurements_text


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


def main(residues: int | None = None) -> None:
    device = default_device()
    dtype, fitting = (torch.bfloat16, 768) if device.type == "cuda" else (torch.float32, 256)
    torch.manual_seed(0)
    model, inputs = build(residues or fitting)
    model.to(device, dtype)
    inputs = tuple(x.to(device, dtype) for x in inputs)

    console = Console(soft_wrap=True)
    with torch.no_grad():
        console.print(fxfuse.explain(model, inputs), end="\n\n")

    fast = fxfuse.optimize(model, lower="eager")  # leave lower out to add Inductor, which needs a compiler
    with console.status("measuring") as status:
        measured = compare({"eager": model, "fxfuse": fast}, inputs, device=device, progress=status.update)
    console.print(measurements_text(measured, describe_machine(device)))


if __name__ == "__main__":
    main()

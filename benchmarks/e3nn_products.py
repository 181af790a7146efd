"""e3nn's tensor products: as generated, through opt_einsum_fx, and through fxfuse.

python -m benchmarks.e3nn_products [NAME ...] [--batch 4096] [--compiled]
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import e3nn
import opt_einsum_fx
import torch
from e3nn import o3
from torch import Tensor
from torch.fx import GraphModule

import fxfuse
from fxfuse.device.meters import default_device, describe_machine
from fxfuse.measure.compare import compare
from fxfuse.render.data import as_json
from fxfuse.render.measurements import measurements_text

FEATURES, HARMONICS = "32x0e+32x1o+32x2e", "0e+1o+2e"
CALLS_TO_WARM_UP = 4  # TorchScript profiles its first calls, and optimises after them


def convolution() -> o3.TensorProduct:
    """Channel by channel, with weights for each edge, as in NequIP and MACE."""
    features, harmonics = o3.Irreps(FEATURES), o3.Irreps(HARMONICS)
    paths = [
        (i, j, (count, out))
        for i, (count, left) in enumerate(features)
        for j, (_, right) in enumerate(harmonics)
        for out in left * right
        if out in features
    ]
    instructions = [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)]
    outputs = [out for *_, out in paths]
    return o3.TensorProduct(features, harmonics, outputs, instructions, shared_weights=False)


PRODUCTS: dict[str, Callable[[], o3.TensorProduct]] = {
    "features_by_harmonics": partial(o3.FullyConnectedTensorProduct, FEATURES, HARMONICS, FEATURES),
    "features_by_species": partial(o3.FullyConnectedTensorProduct, FEATURES, "16x0e", FEATURES),
    "features_by_features": partial(o3.FullyConnectedTensorProduct, *["16x0e+16x1o+16x2e"] * 3),
    "convolution": convolution,
}


def example(name: str, batch: int, device: torch.device) -> tuple[GraphModule, tuple[Tensor, ...]]:
    product = PRODUCTS[name]().to(device)
    weights = [product.weight_numel] if product.shared_weights else [batch, product.weight_numel]
    shapes = [batch, product.irreps_in1.dim], [batch, product.irreps_in2.dim], weights
    return product._compiled_main_left_right, tuple(torch.randn(shape, device=device) for shape in shapes)


def measure(name: str, backward: bool, flags: argparse.Namespace) -> dict[str, Any]:
    gm, inputs = example(name, flags.batch, flags.device)
    inputs = tuple(x.requires_grad_(backward) for x in inputs)
    contenders: dict[str, Any] = {"as generated": torch.jit.script(gm)}
    rewrite_seconds = {}
    for tool, rewrite in {
        "opt_einsum_fx": opt_einsum_fx.optimize_einsums_full,
        "fxfuse": fxfuse.rewrite,
    }.items():
        start = time.perf_counter()
        rewritten = rewrite(copy.deepcopy(gm), inputs)
        rewrite_seconds[tool] = time.perf_counter() - start
        contenders[tool] = torch.jit.script(rewritten)
        if flags.compiled and tool == "opt_einsum_fx":
            contenders["opt_einsum_fx, torch.compile"] = torch.compile(rewritten)
    if flags.compiled:
        contenders["fxfuse.optimize"] = fxfuse.optimize(gm)
    with torch.set_grad_enabled(backward):
        for contender in [*contenders.values()] * CALLS_TO_WARM_UP:
            contender(*inputs)
    measurements = compare(contenders, inputs, device=flags.device, backward=backward, rounds=flags.rounds)
    print(f"\n{name}, {'training' if backward else 'forward'}")
    print(measurements_text(measurements, describe_machine(flags.device)), flush=True)
    return {
        "name": name,
        "backward": backward,
        "rewrite_seconds": rewrite_seconds,
        "measurements": measurements,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(PRODUCTS)}; all by default")
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default=default_device())
    parser.add_argument("--compiled", action="store_true", help="also compare the two with Inductor")
    parser.add_argument("-o", "--output", type=Path, help="default: benchmarks/results/e3nn_DEVICE.json")
    flags = parser.parse_args()
    if unknown := set(flags.names) - set(PRODUCTS):
        sys.exit(f"there is no product {unknown.pop()!r}; choose from {', '.join(PRODUCTS)}")
    output = flags.output or Path(__file__).parent / "results" / f"e3nn_{flags.device.type}.json"
    output.parent.mkdir(parents=True, exist_ok=True)

    warnings.filterwarnings("ignore", "The TorchScript type system")
    e3nn.set_optimization_defaults(jit_mode="eager", optimize_einsums=False)
    machine = describe_machine(flags.device, "e3nn", "opt_einsum_fx")
    results = []
    for name in flags.names or PRODUCTS:
        for backward in (False, True):
            torch.manual_seed(0)
            torch.compiler.reset()
            results.append(measure(name, backward, flags))
            output.write_text(as_json(machine=machine, batch=flags.batch, results=results) + "\n")


if __name__ == "__main__":
    main()

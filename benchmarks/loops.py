"""Inductor's fused loops of a multiply and a sum: the planner's estimate against their measured time.

python -m benchmarks.loops
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from fxfuse.device.meters import best_seconds, default_device, describe_machine
from fxfuse.kernels.contraction.steps import arranged
from fxfuse.planner.machine import machine_for
from fxfuse.planner.network import Network
from fxfuse.planner.plan import fused_loop_cost

TOKENS = {"t": 512, "h": 256, "k": 256}
EXPERTS = {"t": 256, "e": 8, "h": 256, "k": 256}
LOOPS = [  # each sums over k
    ("tk,hk->th", TOKENS),
    ("tk,kh->th", TOKENS),
    ("tk,thk->th", TOKENS),
    ("tk,tkh->th", TOKENS),
    ("kt,thk->th", TOKENS),
    ("tk,hk->th", {"t": 32, "h": 4096, "k": 1024}),
    ("tk,hk->th", {"t": 2048, "h": 2048, "k": 3}),
    ("tk,tkh->th", {"t": 16384, "h": 3, "k": 64}),
    ("tek,thk->teh", EXPERTS),
    ("tek,tkh->teh", EXPERTS),
    ("tek,tkh->the", EXPERTS),
    ("tke,tkh->the", EXPERTS),
]


def loop(left: str, right: str, result: str, x: Tensor, y: Tensor) -> Tensor:
    return (arranged(x, left, result + "k") * arranged(y, right, result + "k")).sum(-1).contiguous()


def main() -> None:
    device = default_device()
    print(
        describe_machine(device),
        "\n| Loop | Product's elements | Estimate, ms | Measured, ms |\n|---|---|---|---|",
    )
    for equation, sizes in LOOPS:
        left, right, result = names = equation.replace("->", ",").split(",")
        *operands, output = (tuple(map(list(sizes).index, name)) for name in names)
        network = Network(tuple(operands), output, tuple(sizes.values()), torch.float32)
        tensors = [torch.randn([sizes[axis] for axis in name], device=device) for name in (left, right)]
        torch.compiler.reset()
        run = partial(torch.compile(partial(loop, left, right, result)), *tensors)
        seconds = (
            fused_loop_cost(network, machine_for(device)).seconds,
            best_seconds({"": run}, device, 4, lambda _: None)[""],
        )
        cells = (
            f"`{equation}`",
            f"{math.prod(sizes.values()) / 1e6:.0f} M",
            *(f"{1e3 * x:.3g}" for x in seconds),
        )
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()

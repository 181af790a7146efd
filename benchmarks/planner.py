"""The planner: its choice against the measured best order, the price of slicing, and its own time.

python -m benchmarks.planner [--count 60] [--seed 0]
"""

from __future__ import annotations

import argparse
import functools
import random
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fxfuse
from benchmarks.results import FOLDER
from fxfuse.device.meters import best_seconds, default_device, describe_machine, peak_bytes
from fxfuse.errors import MemoryBudgetError
from fxfuse.kernels.contraction.op import sliced_contraction, slicing_machine
from fxfuse.kernels.contraction.steps import run_plan
from fxfuse.planner.machine import machine_for
from fxfuse.planner.network import Network
from fxfuse.planner.plan import Plan, ranked_plans
from fxfuse.planner.slicing import slicing_for
from fxfuse.render.data import as_json

SIZES = (3, 8, 16, 24, 32, 64, 100, 128, 256, 512, 1024)
MOST_ELEMENTS, LEAST_SECONDS, MOST_SECONDS = 2**22, 1e-3, 2e-2
HOPELESS = 8  # an order that is estimated at this many times the best is not timed
LEAST_SCRATCH_TO_SLICE = 32 * 2**20


def random_networks(seed: int) -> Iterator[Network]:
    """Of three to five operands. Each label is in two or three of the operands and the result."""
    chance = random.Random(seed)
    while True:
        count, sizes = chance.randint(3, 5), chance.choices(SIZES, k=chance.randint(4, 7))
        tensors: list[list[int]] = [[] for _ in range(count + 1)]
        for label in range(len(sizes)):
            for tensor in chance.sample(tensors, chance.choice((2, 2, 2, 3))):
                tensor.insert(chance.randint(0, len(tensor)), label)
        *operands, output = map(tuple, tensors)
        network = Network(tuple(operands), output, tuple(sizes), torch.float32)
        if all(operands) and max(map(network.count, tensors)) <= MOST_ELEMENTS:
            yield network


def plans_for(network: Network, device: torch.device) -> list[Plan]:
    plans = ranked_plans(network, machine_for(device, fuses=False))
    return [plan for plan in plans if plan.cost.seconds <= HOPELESS * plans[0].cost.seconds]


def operands_for(network: Network, device: torch.device) -> list[Tensor]:
    return [torch.randn([network.sizes[n] for n in labels], device=device) for labels in network.operands]


def run(plan: Plan, operands: list[Tensor]) -> Tensor:
    return run_plan(plan, operands).contiguous()


def choices(seed: int, device: torch.device) -> Iterator[dict[str, Any]]:
    for network in random_networks(seed):
        plans = plans_for(network, device)
        if len(plans) > 1 and LEAST_SECONDS <= plans[0].cost.seconds * _speed(device) <= MOST_SECONDS:
            operands = operands_for(network, device)
            runs = {str(plan.order): partial(run, plan, operands) for plan in plans}
            seconds = list(best_seconds(runs, device, 2, lambda _: None).values())
            yield {**_described(network), "orders": len(plans), "chosen_over_best": seconds[0] / min(seconds)}


def slicings(seed: int, device: torch.device) -> Iterator[dict[str, Any]]:
    """Only where a sixteenth of the scratch is a budget that can be met."""
    for network in random_networks(seed):
        plan = plans_for(network, device)[0]
        scratch, budget = plan.cost.scratch_bytes, plan.cost.scratch_bytes // 16
        if scratch < LEAST_SCRATCH_TO_SLICE or plan.cost.seconds * _speed(device) > 15 * MOST_SECONDS:
            continue
        try:
            slicing_for(network, slicing_machine(device), budget)
        except MemoryBudgetError:
            continue
        operands = operands_for(network, device)
        sliced = partial(sliced_contraction, network, operands, network.dtype, budget)
        seconds = best_seconds(
            {"whole": partial(run, plan, operands), "sliced": sliced}, device, 3, lambda _: None
        )
        held = peak_bytes(sliced, device) - network.bytes(network.output)
        ratio = seconds["sliced"] / seconds["whole"]
        yield {**_described(network), "budget": budget, "held": held, "sliced_over_whole": ratio}


def rewrite_seconds(length: int) -> float:
    """Of `fxfuse.rewrite` on a chain of products that ends in a vector."""

    def chain(matrix: Tensor, vector: Tensor) -> Tensor:
        return functools.reduce(torch.matmul, [matrix] * length) @ vector

    gm, inputs = torch.fx.symbolic_trace(chain), (torch.randn(256, 256), torch.randn(256, 1))
    start = time.perf_counter()
    fxfuse.rewrite(gm, inputs)
    return time.perf_counter() - start


def _speed(device: torch.device) -> float:
    """Keeps a GPU's contractions as small as a CPU's."""
    return 1 if device.type == "cpu" else 20


def _described(network: Network) -> dict[str, Any]:
    return {"operands": network.operands, "output": network.output, "sizes": network.sizes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--count", type=int, default=60, help="contractions; a fifth as many are sliced")
    parser.add_argument("--seed", type=int, default=0)
    flags, device = parser.parse_args(), default_device()

    chosen = [row for _, row in zip(range(flags.count), choices(flags.seed, device))]
    ratios = [row["chosen_over_best"] for row in chosen]
    near = sum(ratio <= 1.1 for ratio in ratios)
    print(
        f"within 10% of the best order: {near} of {len(ratios)}; the worst takes {max(ratios):.2f} times it"
    )
    sliced = [row for _, row in zip(range(-(flags.count // -5)), slicings(flags.seed, device))]
    ratios = [row["sliced_over_whole"] for row in sliced]
    print(
        f"time at a sixteenth of the scratch: median {statistics.median(ratios):.2f}, worst {max(ratios):.2f}"
    )
    print(f"over the budget: {sum(row['held'] > row['budget'] for row in sliced)} of {len(sliced)}")
    rewrite_seconds(4)  # imports
    planning = {length: rewrite_seconds(length) for length in (200, 2000)}
    print(
        *(f"a chain of {length} products: {seconds:.2f} s" for length, seconds in planning.items()), sep="\n"
    )
    results = as_json(machine=describe_machine(device), choices=chosen, slicings=sliced, planning=planning)
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"planner_{device.type}.json").write_text(results + "\n")


if __name__ == "__main__":
    main()

"""A training step of a protein block: the estimates beside the measured peaks, and the price of a limit.

python -m benchmarks.limits evoformer --shares 0.75 0.5
"""

import argparse
from functools import partial

import torch
from torch import Tensor, nn

import fxfuse
from benchmarks.case import Setting
from benchmarks.suites import all_cases
from fxfuse.device.meters import best_seconds, default_device, describe_machine, memory_changes, peak_bytes
from fxfuse.errors import MemoryLimitError
from fxfuse.measure.step import Step
from fxfuse.units import in_bytes, in_seconds

MODELS = "evoformer", "boltz_msa"


def measure(name: str, shares: list[float], device: torch.device) -> None:
    subject = all_cases(Setting("cpu", "cpu"))[f"steps/{name}/training"].build(str(device))
    model, inputs = subject.model, [x.requires_grad_() for x in subject.args]
    step = Step(inputs, {}, list(model.parameters()), backward=True, input_gradients=False)
    report = fxfuse.explain(model, inputs)
    estimates = {"torch.compile": report.memory_before, "fxfuse": report.memory_after}
    contenders = {"eager": model, "torch.compile": torch.compile(model), "fxfuse": fxfuse.optimize(model)}
    step(contenders["fxfuse"])
    default = peak_bytes(partial(step, contenders["fxfuse"]), device)
    for limit in (int(share * default) for share in shares):
        try:
            step(limited := fxfuse.optimize(model, memory_limit=limit))
        except MemoryLimitError as error:
            print(f"{name}: {in_bytes(limit)} cannot be met", flush=True)
            step(limited := fxfuse.optimize(model, memory_limit=(limit := error.least_bytes)))
        contenders[f"fxfuse within {in_bytes(limit)}"] = limited
    runs = {title: partial(step, contender) for title, contender in contenders.items()}
    for title, seconds in best_seconds(runs, device, 2, lambda _: None).items():
        line = f"{name}, {title}: {in_seconds(seconds)}, peak {in_bytes(peak_bytes(runs[title], device))}"
        if estimate := estimates.get(title):
            line += f" (estimated {in_bytes(estimate.peak_bytes)}), saved {_saved(contenders[title], inputs)}"
            line += f" (estimated {in_bytes(estimate.saved_bytes)})"
        print(line, flush=True)


def _saved(model: nn.Module, inputs: list[Tensor]) -> str:
    """What the forward leaves beside its results."""
    if not inputs[0].is_cpu:
        return "not measured"
    results: list[Tensor] = []
    return in_bytes(
        sum(memory_changes(lambda: results.extend(model(*inputs)))) - sum(x.nbytes for x in results)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--shares", nargs="*", type=float, default=[], help="limits, over the default's peak")
    flags, device = parser.parse_args(), default_device()
    print(describe_machine(device))
    for name in flags.models:
        measure(name, flags.shares, device)


if __name__ == "__main__":
    main()

"""Does fxfuse do harm? Runs other people's architectures through it, forward and backward.

python -m benchmarks.architectures [PART_OF_A_NAME ...] [--lower eager] [--force]

Each runs in eager, under torch.compile and under fxfuse. Few rewrites pay at a tiny size, so --force adds a
run with force=True. The output file keeps other architectures' results, and torch.compile's from the same
machine. Give an empty TORCHINDUCTOR_CACHE_DIR the first time, so that its C++ is compiled.
The exit status is 1 if fxfuse is wrong or fails where torch.compile does not.
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch.fx import GraphModule

import fxfuse
from benchmarks.tiny_models import ARCHITECTURES
from fxfuse.capture.listing import list_graph
from fxfuse.device.error import largest_error
from fxfuse.device.meters import describe_machine
from fxfuse.measure.step import Step
from fxfuse.passes.pipeline import run_passes
from fxfuse.records import Analysis, GraphPair
from fxfuse.render.data import as_json
from fxfuse.render.words import place, tensor_type
from fxfuse.step.planning import plan_for
from fxfuse.units import in_bytes

TOLERANCE = 1e-3  # of a tensor's largest value, in fp32 through a whole model and its backward


@dataclass
class Run:
    """Seconds are CPU time, with the C++ compiler's. The first call includes compiling the backward."""

    first_call_seconds: float | None = None
    error: float | None = None
    failure: str | None = None
    own_seconds: float = 0.0  # in fxfuse's passes and in its plan of the step
    analysis: Analysis = field(default_factory=Analysis)

    @property
    def is_right(self) -> bool:
        return self.error is not None and self.error <= TOLERANCE


def cpu_seconds() -> float:
    return sum(os.times()[:4])


@contextmanager
def recording_passes(run: Run) -> Iterator[None]:
    def timed(function: Callable[..., Any], *args: Any) -> Any:
        gc.disable()  # a full collection takes longer than the passes, and is due to Dynamo's objects
        start = cpu_seconds()
        try:
            return function(*args)
        finally:
            run.own_seconds += cpu_seconds() - start
            gc.enable()

    def recorded(gm: GraphModule, *args: Any) -> Any:
        findings = timed(run_passes, gm, *args)
        run.analysis.rewrites += findings.rewrites
        run.analysis.declined += findings.declined
        run.analysis.graphs.append(GraphPair(*[list_graph(gm)] * 2))
        return findings

    with (
        mock.patch("fxfuse.backend.run_passes", recorded),
        mock.patch("fxfuse.step.compile.plan_for", partial(timed, plan_for)),
    ):
        yield


def attempt(step: Step, model: Callable[..., Any], wanted: list[torch.Tensor]) -> Run:
    run, start = Run(), cpu_seconds()
    torch.compiler.reset()
    try:
        with recording_passes(run):
            results = step.results(model, seed=0)
        run.first_call_seconds, run.error = cpu_seconds() - start, largest_error(results, wanted)
    except Exception as error:
        run.failure = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return run


def examine(name: str, lower: str, force: bool, peer: dict[str, Any] | None) -> dict[str, Any]:
    torch.manual_seed(0)
    model, inputs = ARCHITECTURES[name]()
    step = Step((), inputs, list(model.parameters()), backward=True)
    step.results(model, seed=0)  # draws the output gradients, and fills the model's own caches
    wanted = step.results(model, seed=0)
    peer = peer or _outcome(attempt(step, torch.compile(model, backend=lower), wanted))
    runs = {"fxfuse": attempt(step, fxfuse.optimize(model, lower=lower), wanted)}
    if force:
        runs["forced"] = attempt(step, fxfuse.optimize(model, lower=lower, force=True), wanted)
    is_right, analysis = all(run.is_right for run in runs.values()), [*runs.values()][-1].analysis
    blame = "harmed" if float(peer.get("error", "inf")) <= TOLERANCE else "torch.compile fails too"
    return {
        "verdict": "ok" if is_right else blame,
        "graphs": len(analysis.graphs),
        "torch.compile": peer,
        **{title: _outcome(run) | _findings(run) for title, run in runs.items()},
        "temporaries": [
            f"{in_bytes(x.bytes)} {x.op} {tensor_type(x.dtype, x.shape)} {place(x.file, x.line)}"
            for x in analysis.temporaries[:3]
        ],
    }


def _outcome(run: Run) -> dict[str, Any]:
    if run.failure:
        return {"failure": run.failure}
    return {"error": f"{run.error:.1e}", "first_call_seconds": round(run.first_call_seconds or 0, 2)}


def _findings(run: Run) -> dict[str, Any]:
    return {
        "own_seconds": round(run.own_seconds, 2),
        "rewrites": Counter(f"{x.kind} {place(x.file, x.line)}" for x in run.analysis.rewrites),
        "declined": Counter(f"{x.kind} {place(x.file, x.line)}: {x.reason}" for x in run.analysis.declined),
    }


def summary(name: str, result: dict[str, Any]) -> str:
    peer, default = result["torch.compile"], result["fxfuse"]
    forced = result.get("forced", default)
    kinds = sorted({rewrite.split()[0] for rewrite in forced["rewrites"]})
    trouble = [run.get("failure") or f"error {run['error']}" for run in (default, forced)]
    return (
        f"{name:40} {result['verdict']:7} torch.compile {peer.get('first_call_seconds', 0):5.1f} s, "
        f"fxfuse adds {default['own_seconds']:5.2f} s, {sum(default['rewrites'].values())} rewritten, "
        f"{sum(forced['declined'].values())} declined; kinds: {', '.join(kinds) or 'none'}"
    ) + "".join(f"\n    {line}" for line in trouble if result["verdict"] != "ok")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="PART_OF_A_NAME")
    parser.add_argument("--lower", choices=["inductor", "eager"], default="inductor", help="for the peer too")
    parser.add_argument("--force", action="store_true", help="also run each with force=True")
    parser.add_argument("-o", "--output", type=Path, help="default: results/architectures_LOWER.json")
    flags = parser.parse_args()
    names = [name for name in ARCHITECTURES if any(part in name for part in flags.names or [""])]
    if not names:
        parser.error(f"no architecture has such a name; choose from {', '.join(ARCHITECTURES)}")
    output = flags.output or Path(__file__).parent / "results" / f"architectures_{flags.lower}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(torch.device("cpu"), "transformers", "timm")
    saved = json.loads(output.read_text()) if output.exists() else {}
    results = saved["architectures"] if saved.get("machine") == machine else {}

    os.environ["FXFUSE_STRICT"] = "1"
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    torch._inductor.config.compile_threads = 1  # so that the C++ compiler's time is a child's
    torch.compile(torch.cos, backend=flags.lower)(torch.ones(8))  # so that no model pays for starting up
    for name in names:
        results[name] = examine(name, flags.lower, flags.force, results.get(name, {}).get("torch.compile"))
        print(summary(name, results[name]), flush=True)
        output.write_text(as_json(machine=machine, lower=flags.lower, architectures=results) + "\n")
    harmed = [name for name in names if results[name]["verdict"] == "harmed"]
    print(f"{len(harmed)} of {len(names)} harmed", *harmed)
    return int(bool(harmed))


if __name__ == "__main__":
    sys.exit(main())

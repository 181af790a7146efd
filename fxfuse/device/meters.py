"""Measures calls that take no arguments, on a CPU or a CUDA device."""

from __future__ import annotations

import itertools
import math
import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from fxfuse.units import counted

SHORTEST_SAMPLE_SECONDS = 0.05
Run = Callable[[], Any]
Progress = Callable[[str], None]


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def seconds_per_call(run: Run, device: torch.device, calls: int = 1) -> float:
    _synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    _synchronize(device)
    return (time.perf_counter() - start) / calls


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def best_seconds(
    runs: Mapping[str, Run], device: torch.device, rounds: int, progress: Progress
) -> dict[str, float]:
    """The runs take turns, so that a drift in the machine's speed hits all alike."""
    best = dict.fromkeys(runs, math.inf)
    for turn in range(rounds):
        progress(f"timing, round {turn + 1} of {rounds}")
        for name, run in runs.items():
            warm_up = seconds_per_call(run, device)  # pays for the caches that the run before left
            calls = math.ceil(SHORTEST_SAMPLE_SECONDS / warm_up)
            best[name] = min(best[name], warm_up, seconds_per_call(run, device, calls))
    return best


def peak_bytes(run: Run, device: torch.device) -> int:
    """The most memory that one call holds at a time, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - held
    return max(itertools.accumulate(memory_changes(run), initial=0))


def memory_changes(run: Run) -> list[int]:
    """The bytes that one call takes, and negated those that it frees, in order."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # else it prints two lines for each use
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return [event.nbytes() for event in changes]


def describe_machine(device: torch.device, *other_packages: str) -> dict[str, str]:
    """The device and the versions that a measurement belongs to."""
    name = _cpu_name() if device.type == "cpu" else _accelerator_name(device)
    packages = ("fxfuse", "torch", "triton", *other_packages)
    versions = {name: found.version for name in packages for found in metadata.distributions(name=name)}
    return {"device": name, "python": platform.python_version(), **versions}


def _accelerator_name(device: torch.device) -> str:
    return getattr(torch.get_device_module(device), "get_device_name", str)(device)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return f"{model[1] if model else platform.machine()}, {counted(torch.get_num_threads(), 'thread')}"

"""Measures a device's rates on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.device import store
from fxfuse.device.meters import is_capturing, seconds_per_call
from fxfuse.internals.onednn import has_onednn, onednn_packed, onednn_product
from fxfuse.internals.switches import plain_execution
from fxfuse.units import MIB

_CPU = torch.device("cpu")
_ROUNDS = 5
_LONG_ENOUGH_SECONDS = 0.03  # a slower call gets two rounds
_GPU_SAMPLE_SECONDS = 1e-3  # waiting for a card takes as long as one of these calls
_OPS_PER_LAUNCH = 4  # a kernel comes with its allocation and some views
_LOOP_FLOPS_PER_ELEMENT = 2.5  # a fused loop does as many while eager adds two cached numbers


class Rates(NamedTuple):
    """Per second. Matmuls are timed on elements of 2, 4 and 8 bytes."""

    half_flops: float
    single_flops: float
    double_flops: float
    loop_flops: float
    bandwidth: float
    launch_seconds: float


_known: dict[tuple[str, torch.device, int], Any] = {}


def measured_rates(device: torch.device) -> Rates | None:
    """None where fixed rates must serve: for results that repeat, or where the device cannot be timed now."""
    stored = _measured_once("rates", device, lambda: _measure(device))
    return stored and Rates._make(stored)


def onednn_speedup() -> float:
    """Over `torch.mm`, in fp32. It is measured apart from the rates, since the ops need no more than this."""
    return _measured_once("oneDNN", _CPU, _measure_onednn) or 0.0


def speedup_of(name: str, multiply: Callable[[Tensor, Tensor], Any]) -> float:
    """Of another fp32 product on the CPU over `torch.mm`. Zero where it cannot be timed."""
    return _measured_once(name, _CPU, lambda: _over_blas(lambda x: functools.partial(multiply, x, x))) or 0.0


def forget(device: torch.device) -> None:
    """All that is stored about the device, so that it is measured again."""
    _known.clear()
    store.forget(device)


def _measured_once(name: str, device: torch.device, measure: Callable[[], Any]) -> Any:
    if torch.are_deterministic_algorithms_enabled():
        return None
    name += f" {torch.backends.cuda.matmul.fp32_precision}" * (device.type == "cuda")
    key = name, device, torch.get_num_threads()
    if key not in _known and can_time(device):
        with suppress(torch.OutOfMemoryError), plain_execution():
            if (found := store.recall(device, name)) is None:
                found = measure()
                store.remember(device, name, found)
            _known[key] = found
    return _known.get(key)


def can_time(device: torch.device) -> bool:
    """Not where results must repeat, since a timing may come out otherwise next time."""
    return (
        not torch.are_deterministic_algorithms_enabled() and _is_present(device) and not is_capturing(device)
    )


def _is_present(device: torch.device) -> bool:
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type == device.type


@functools.cache
def fault_bandwidth(threads: int) -> float:
    """How fast a large new CPU tensor gets its memory. That depends on the allocator, so it is not stored."""
    size = 33 * MIB
    with plain_execution():
        kept = torch.empty(size, dtype=torch.uint8, device=_CPU)
        runs = {"kept": kept.zero_, "new": lambda: torch.empty_like(kept).zero_()}
        seconds = _fastest(runs, _CPU, rounds=3)
    extra = seconds["new"] - seconds["kept"]
    return size / extra if extra > seconds["kept"] else math.inf


def _cpu_side() -> int:
    """Of a matrix that gives each thread enough to do."""
    return 512 if torch.get_num_threads() <= 8 else 1024


def _measure(device: torch.device) -> Rates:
    on_cpu = device.type == "cpu"
    side, moved, cached = (
        (_cpu_side(), 32 * MIB, 2**16 * torch.get_num_threads()) if on_cpu else (2048, 128 * MIB, 2**20)
    )
    half = torch.bfloat16 if on_cpu else torch.float16  # every GPU has fp16
    double = torch.float32 if device.type == "mps" else torch.float64
    ones = functools.partial(torch.ones, device=device, dtype=torch.float32)
    singles, doubles = ones(side, side), ones(side, side, dtype=double)
    halves = ones(side, side // 4 if on_cpu else side, dtype=half)  # a CPU may have no instructions for it
    large, medium, small = ones(2, moved // 4), ones(cached), ones(1)
    runs: dict[str, Callable[[], Any]] = {
        "half": lambda: halves @ halves.mT,
        "single": lambda: singles @ singles,
        "double": lambda: doubles @ doubles,
        "move": lambda: large[0].copy_(large[1]),
        "loop": lambda: [medium.add_(medium, alpha=0) for _ in range(20)],
        "launch": lambda: [small + small for _ in range(100)],
    }
    seconds = _fastest(runs, device, _ROUNDS)
    bandwidth, launch = 2 * moved / seconds["move"], seconds["launch"] / 100
    # A GPU ends such a loop before the next is launched, but its arithmetic keeps step with its memory.
    loop_flops = _LOOP_FLOPS_PER_ELEMENT * (20 * cached / seconds["loop"] if on_cpu else bandwidth)
    matmuls = (2 * side * x.numel() / seconds[name] for name, x in zip(runs, (halves, singles, doubles)))
    return Rates._make((*matmuls, loop_flops, bandwidth, _OPS_PER_LAUNCH * launch))


def _measure_onednn() -> float:
    if not has_onednn():
        return 0.0
    return _over_blas(lambda x: functools.partial(onednn_product, x, onednn_packed(x, len(x))))


def _over_blas(square: Callable[[Tensor], Callable[[], Any]]) -> float:
    x = torch.ones(_cpu_side(), _cpu_side(), dtype=torch.float32, device=_CPU)
    seconds = _fastest({"blas": lambda: x @ x, "other": square(x)}, _CPU, _ROUNDS)
    return seconds["blas"] / seconds["other"]


def _fastest(runs: dict[str, Callable[[], Any]], device: torch.device, rounds: int) -> dict[str, float]:
    """The runs take turns, so that other work on the machine slows all alike."""
    best = dict.fromkeys(runs, math.inf)
    for turn in range(rounds):
        for name, run in runs.items():
            if turn < 2 or best[name] < _LONG_ENOUGH_SECONDS:
                alone = seconds_per_call(run, device)
                calls = 1 if device.type == "cpu" else math.ceil(_GPU_SAMPLE_SECONDS / alone)
                best[name] = min(best[name], alone, seconds_per_call(run, device, calls))
    return best

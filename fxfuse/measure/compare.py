"""Runs several versions of one computation on the same inputs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.device.error import largest_error
from fxfuse.device.meters import Progress, best_seconds, peak_bytes, seconds_per_call
from fxfuse.measure.step import Contender, Step
from fxfuse.optimize import optimize
from fxfuse.records import Measurement


def three_ways(model: Contender, **options: Any) -> dict[str, Contender]:
    """Eager, `torch.compile` with the options that it shares, and fxfuse."""
    shared = {name: options[name] for name in ("dynamic", "mode", "fullgraph") if name in options}
    return {
        "eager": model,
        "torch.compile": torch.compile(model, **shared),
        "fxfuse": optimize(model, **options),
    }


def compare(
    contenders: Mapping[str, Contender],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    device: torch.device,
    backward: bool = False,
    input_gradients: bool = True,
    parameters: Iterable[Tensor] = (),
    rounds: int = 5,
    progress: Progress = lambda _: None,
    check_result: Callable[[Any], None] = lambda _: None,
) -> list[Measurement]:
    """With `backward`, a call also finds the gradients of `parameters`, and by default of the inputs.

    Errors are against an earlier call of the first contender that fits in memory. So its own error is
    zero unless it draws random numbers.
    """
    step = Step(
        args, kwargs or {}, list(parameters), backward, check_result, input_gradients, accumulates=True
    )
    measurements = {name: Measurement(name) for name in contenders}
    runs = {}
    reference = None
    for seed, (name, contender) in enumerate(contenders.items(), 1):
        progress(f"first call of {name}")
        measured, run = measurements[name], functools.partial(step, contender)
        try:
            with step.undone(contender):
                measured.first_call_seconds = seconds_per_call(run, device)
            reference = reference or step.results(contender, seed=0)
            error = largest_error(step.results(contender, seed), reference)
            with step.undone(contender):
                measured.peak_bytes = peak_bytes(run, device)
        except RuntimeError as failure:
            if not isinstance(failure, torch.OutOfMemoryError) and "can't allocate memory" not in str(
                failure
            ):
                raise
            measured.problem = "out of memory"
            continue
        runs[name] = run
        if math.isfinite(error):
            measured.error = error
        else:
            measured.problem = "its results differ in shape, or in where they are inf or NaN"
    for name, seconds in best_seconds(runs, device, rounds, progress).items():
        measurements[name].seconds = seconds
    return list(measurements.values())

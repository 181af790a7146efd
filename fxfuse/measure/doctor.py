"""Checks every kernel on one device, and times it beside the PyTorch path."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import torch

from fxfuse.device.meters import Progress, best_seconds
from fxfuse.kernels import dispatch
from fxfuse.kernels.band.trial import BandTrial
from fxfuse.kernels.dispatch import interpreting, triton_obstacle
from fxfuse.kernels.dtypes import TRITON_DTYPES
from fxfuse.kernels.launch import gpu_of
from fxfuse.kernels.outer_linear.design import Order
from fxfuse.kernels.outer_linear.trial import OuterTrial
from fxfuse.kernels.rel_pos.trial import AttentionTrial, BiasTrial
from fxfuse.kernels.segment.trial import SegmentTrial
from fxfuse.kernels.trials import Draw, Trial, hold_trial, on_trial
from fxfuse.kernels.window_attention.trial import WindowTrial
from fxfuse.planner import rates
from fxfuse.records import Diagnosis, KernelCheck
from fxfuse.render.words import dtype_name

_GPU_SCALE, _CPU_SCALE = 32, 4  # of a trial's length, for timing


def diagnose(device: torch.device, dtype: torch.dtype | None, rounds: int, progress: Progress) -> Diagnosis:
    """It replaces all that was stored about the device."""
    rates.forget(device)
    found, obstacle = rates.measured_rates(device), triton_obstacle(device)
    figures = found._asdict() if found else {}  # none on a card whose memory is full
    if device.type == "cpu":
        figures["onednn_speedup"] = rates.onednn_speedup()
    dtypes = [dtype] if dtype else [torch.float32] if obstacle else TRITON_DTYPES
    checks = []
    for trial in (trial for each in dtypes for trial in every_kernel(each, device)):
        progress(f"{trial.kernel} in {dtype_name(trial.dtype)}")
        no_bf16 = interpreting() and trial.dtype == torch.bfloat16
        reason = obstacle or ("Triton's interpreter has no bf16 arithmetic" if no_bf16 else None)
        checks.append(_check(trial, device, reason, rounds))
    return Diagnosis(figures, checks)


def every_kernel(dtype: torch.dtype, device: torch.device) -> Iterator[Trial]:
    """Each in its usual configuration."""
    if dtype.itemsize == 2 and gpu_of(device).is_hopper:
        yield OuterTrial(dtype, Order.ONE_KERNEL)
    forward = (
        OuterTrial(dtype),
        OuterTrial(dtype, Order.WEIGHT_FIRST, m=4),
        WindowTrial(dtype),
        AttentionTrial(dtype),
        BiasTrial(dtype),
        SegmentTrial(dtype, dtype, dtype),
    )
    for trial in forward:
        yield from (trial, replace(trial, backward=True))
    for product in ("scores", "apply", "spread"):
        yield from (
            BandTrial(dtype, product, has_tiles=tiles, has_diagonals=not tiles) for tiles in (True, False)
        )


def _check(trial: Trial, device: torch.device, obstacle: str | None, rounds: int) -> KernelCheck:
    check = KernelCheck(trial.kernel, dtype_name(trial.dtype), "not run", obstacle)
    is_simulated = obstacle is None and not dispatch.is_card(device)
    try:
        if obstacle is None:
            verdict = hold_trial(trial, device)
            check = replace(check, status="failed" if verdict.problem else "ok", **vars(verdict))
        scale = _GPU_SCALE if device.type != "cpu" else 1 if is_simulated else _CPU_SCALE
        paths = ["torch", *["triton"] * (check.status == "ok" and not is_simulated)]
        with on_trial():
            run = trial.prepare(Draw(trial.dtype, device), scale)
            runs = {path: functools.partial(run, path) for path in paths}
            seconds = best_seconds(runs, device, rounds, progress=lambda _: None)
    except Exception as error:  # a fault may have left the card unusable, and the report must still be made
        known = check.problem if check.status == "failed" else None
        return replace(check, status="failed", problem=known or f"{type(error).__name__}: {error}")
    return replace(check, triton_seconds=seconds.get("triton"), torch_seconds=seconds["torch"])

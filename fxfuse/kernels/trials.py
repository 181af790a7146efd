"""Checks each configuration of the Triton kernels against the PyTorch path, before its first use."""

from __future__ import annotations

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.device import store
from fxfuse.device.error import largest_error
from fxfuse.device.meters import is_capturing
from fxfuse.internals.switches import plain_execution
from fxfuse.kernels.launch import tf32_allowed

TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 4e-2, torch.float32: 1e-4}  # of the largest value
Run = Callable[[str], Sequence[Tensor]]  # takes "triton" or "torch"


class Draw:
    """Random operands from a generator of their own, so that the caller's random numbers stay the same."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device, self._generator = dtype, device, torch.Generator("cpu").manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        drawn = torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")
        return drawn.to(self.device, self.dtype)


@dataclass(frozen=True)
class Trial(ABC):
    """The fields are all that decides which kernels a call launches, and with which constants."""

    dtype: torch.dtype

    @property
    @abstractmethod
    def kernel(self) -> str:
        """Its name for the user."""

    @abstractmethod
    def prepare(self, draw: Draw, scale: int = 1) -> Run:
        """A small call with partial tiles at its edges. `scale` lengthens it for timing."""


@dataclass(frozen=True)
class Verdict:
    problem: str | None = None
    error: float | None = None


_verdicts: dict[tuple[Trial, torch.device, bool], Verdict] = {}
_warned: set[str] = set()
_lock = threading.RLock()
_on_trial = ContextVar("on_trial", default=False)


def is_cleared(trial: Trial, device: torch.device, kernels: str) -> bool:
    """Whether the kernels may run. With `kernels="triton"`, one that has failed raises."""
    if _on_trial.get():
        return True
    key = trial, device, tf32_allowed()
    if key not in _verdicts:
        with _lock:
            if stored := store.recall(device, _name(trial)):
                _verdicts[key] = Verdict(**stored)
            elif is_capturing(device):  # a trial waits for its results, which a capture forbids
                return kernels == "triton"
            else:
                hold_trial(trial, device)
    problem = _verdicts[key].problem
    if problem is None:
        return True
    message = f"the Triton kernel of {trial.kernel} failed its check on {device}: {problem}"
    if kernels == "triton":
        raise RuntimeError(f'kernels="triton" cannot run: {message}')
    if trial.kernel not in _warned:
        _warned.add(trial.kernel)
        warnings.warn(f"fxfuse uses PyTorch, since {message}. `fxfuse doctor` checks it again.", stacklevel=1)
    return False


def hold_trial(trial: Trial, device: torch.device) -> Verdict:
    """Runs it now, whatever was found before."""
    with on_trial():
        verdict = _judged(trial, trial.prepare(Draw(trial.dtype, device)))
    _verdicts[trial, device, tf32_allowed()] = verdict
    store.remember(device, _name(trial), vars(verdict))
    return verdict


@contextmanager
def on_trial() -> Iterator[None]:
    """Calls in the block run any kernel that they ask for."""
    token = _on_trial.set(True)
    try:
        with plain_execution():
            yield
    finally:
        _on_trial.reset(token)


def _judged(trial: Trial, run: Run) -> Verdict:
    wanted = run("torch")
    try:
        error = largest_error(run("triton"), wanted)
    except torch.OutOfMemoryError:  # which says nothing about the kernel
        raise
    except Exception as failure:
        last_line = str(failure).strip().rpartition("\n")[2]  # Triton quotes the kernel's source first
        return Verdict(f"{type(failure).__name__}: {last_line}")
    tolerance = max(TOLERANCE[trial.dtype], TOLERANCE[torch.float16] * tf32_allowed())
    if error > tolerance:
        return Verdict(f"it differs from PyTorch by {error:.2g} of the largest value, over {tolerance:g}")
    return Verdict(error=error)


def _name(trial: Trial) -> str:
    return f"{trial} tf32={tf32_allowed()}"

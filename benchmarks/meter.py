"""Measures one case: compiles its contenders, then times them in turns on a quiet machine."""

from __future__ import annotations

import contextlib
import gc
import math
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.case import OURS, Case, Setting
from fxfuse import backend
from fxfuse.device.error import largest_error
from fxfuse.device.meters import Run, best_seconds, peak_bytes, seconds_per_call
from fxfuse.measure.step import Contender, Step

Announce = Callable[[str], None]  # says whose work begins, for the time limit
OUT_OF_MEMORY = "out of memory"
ROUNDS, ROUNDS_IF_BEHIND = 3, 8
SECONDS_FOR_EACH = 1.5  # a contender that has used these sits out the remaining rounds
SECONDS_FOR_A_MODEL_ON_A_CPU = 5.0
SECONDS_OF_A_LONG_CALL = 0.3  # beside it, the caches that the contender before left do not count
SAMPLED_ELEMENTS = 2**18
TRAINING_FLOPS = 3  # each of a product's two gradients is a product of the same size


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or OUT_OF_MEMORY in str(error) or "allocate memory" in str(error)


def describe_failure(error: BaseException) -> str:
    return (
        OUT_OF_MEMORY
        if is_out_of_memory(error)
        else " ".join(f"{type(error).__name__}: {error}".split())[:200]
    )


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def is_behind(ours: float, theirs: float) -> bool:
    return ours > max(1.05 * theirs, theirs + 20e-6)


def _sample(x: Tensor) -> Tensor:
    """The stride is odd, so that it does not keep to a few columns."""
    return x.detach().flatten()[:: x.numel() // SAMPLED_ELEMENTS | 1].clone()


class Trial:
    """A contender that fails gets a `problem`, and the others go on."""

    def __init__(self, case: Case, setting: Setting, announce: Announce) -> None:
        self.case, self.device, self.announce = case, torch.device(setting.device), announce
        self.subject = case.build(setting.device)
        model = self.subject.model
        parameters = list(model.train(case.training).parameters()) if isinstance(model, nn.Module) else []
        self.step = Step(self.subject.args, {}, [*parameters], case.training)
        self.contenders: dict[str, Contender] = {}
        self.record: dict[str, Any] = {"contenders": {}}

    @contextlib.contextmanager
    def _figures_of(self, name: str) -> Iterator[dict[str, Any]]:
        self.announce(name)
        try:
            yield self.record["contenders"].setdefault(name, {})
        except Exception as error:
            self.record["contenders"][name] = {"problem": describe_failure(error)}
            self.contenders.pop(name, None)
        torch.cuda.empty_cache()

    def prepare(self, names: list[str]) -> None:
        """May run beside other work."""
        for name in names:
            with self._figures_of(name) as figures, _noting_rewrites(figures):
                entrant = self.case.entrants[name]
                self.contenders[name] = entrant.make(self.subject)
                if entrant.compiles:
                    self.step(self.contenders[name])

    def measure(self) -> dict[str, Any]:
        """Needs the machine to itself. Errors are against the first contender that ran."""
        reference = None
        for name, contender in list(self.contenders.items()):
            with self._figures_of(name) as figures:
                figures["peak_bytes"], samples = self._peak_and_samples(contender)
                if reference and not self.subject.is_random:
                    figures["error"] = largest_error(samples, reference)
                    if not math.isfinite(figures["error"]):
                        raise ValueError("its results differ in shape, or in where they are inf or NaN")
                reference = reference or samples
        self._time_in_turns({name: partial(self.step, each) for name, each in self.contenders.items()})
        return self.record

    def _peak_and_samples(self, contender: Contender) -> tuple[int, list[Tensor]]:
        if self.device.type == "cuda" or (self.case.training and not self.step.output_gradients):
            self.step(contender)  # allocates what later calls keep using
        results: list[Tensor] = []
        with self.step.undone(contender) if self.subject.writes_inputs else contextlib.nullcontext():
            peak = peak_bytes(lambda: results.extend(self.step(contender)), self.device)
            self._note_floor(results)
            return peak, [_sample(x) for x in results]

    def _note_floor(self, results: list[Tensor]) -> None:
        self.record["result_bytes"] = sum(x.nbytes for x in results)
        if self.subject.flops:
            read = sum(x.nbytes for x in (*self.subject.args, *self.step.output_gradients))
            self.record["least_bytes"] = read + self.record["result_bytes"]
            self.record["least_flops"] = self.subject.flops * (TRAINING_FLOPS if self.case.training else 1)

    def _time_in_turns(self, runs: Mapping[str, Run]) -> None:
        spent = dict.fromkeys(runs, 0.0)
        is_slow = self.case.suite in ("steps", "models") and self.device.type == "cpu"
        allowed = SECONDS_FOR_A_MODEL_ON_A_CPU if is_slow else SECONDS_FOR_EACH
        for turn in range(ROUNDS_IF_BEHIND):
            if turn >= ROUNDS and not self._is_behind():
                break
            for name in [name for name in self.contenders if spent[name] < allowed]:
                with self._figures_of(name) as figures:
                    start = time.perf_counter()
                    seconds = seconds_per_call(runs[name], self.device)
                    if seconds < SECONDS_OF_A_LONG_CALL:
                        seconds = best_seconds({name: runs[name]}, self.device, 1, lambda _: None)[name]
                    figures["seconds"] = min(seconds, figures.get("seconds", math.inf))
                    spent[name] += time.perf_counter() - start

    def _is_behind(self) -> bool:
        """A loss may be noise, which only ever adds time. So then all contenders get more rounds."""
        seconds = {name: self.record["contenders"][name]["seconds"] for name in self.contenders}
        return OURS in seconds and is_behind(seconds[OURS], min(seconds.values()))


@contextlib.contextmanager
def _noting_rewrites(figures: dict[str, Any]) -> Iterator[None]:
    """Notes what the timed graphs themselves had done to them. `explain` would trace the model again."""
    run_passes = backend.run_passes

    def noted(*args: Any, **kwargs: Any) -> Any:
        findings = run_passes(*args, **kwargs)
        figures["rewrites"] = sorted(
            {*figures.get("rewrites", ()), *(each.kind for each in findings.rewrites)}
        )
        return findings

    with mock.patch.object(backend, "run_passes", noted):
        yield

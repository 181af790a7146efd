"""Measures the chosen cases that a results file does not have yet."""

from __future__ import annotations

import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from benchmarks.case import EAGER, Case
from benchmarks.meter import OUT_OF_MEMORY
from benchmarks.pool import Job, Limits, Pool
from benchmarks.results import Results
from fxfuse.planner.machine import machine_for


def _jobs(case: Case, wanted: list[str], missing: list[str]) -> Iterator[Job]:
    """Contenders are timed together, or each with eager if the case is measured apart."""
    is_slow = case.suite in ("steps", "models", "longest")
    if missing and not case.apart:
        yield Job(case.key, wanted, is_slow)
    elif missing:
        for name in [name for name in missing if name != EAGER] or missing:
            yield Job(case.key, [each for each in wanted if each in (EAGER, name)], is_slow)


def _brief(name: str, figures: dict[str, Any]) -> str:
    if "seconds" in figures:
        return f"{name} {1e3 * figures['seconds']:.4g} ms"
    return f"{name}: {figures.get('problem') or figures.get('length') or 'ready'}"


def run(cases: Sequence[Case], results: Results, limits: Limits, without: Collection[str] = ()) -> list[str]:
    """Returns the keys of the cases that are still not complete."""
    by_key, start = {case.key: case for case in cases}, time.monotonic()
    wanted = {case.key: [name for name in case.entrants if name not in without] for case in cases}

    def missing(key: str) -> list[str]:
        return [name for name in wanted[key] if name not in results.figures(key)]

    def not_failed(key: str) -> list[str]:
        return [name for name in wanted[key] if "problem" not in results.figures(key).get(name, {})]

    def work_through(limits: Limits, postponed: Collection[str]) -> None:
        jobs = [job for case in cases for job in _jobs(case, not_failed(case.key), missing(case.key))]
        for key, record in Pool(jobs, results.setting, limits).run():
            found = record["contenders"]
            print(
                f"{time.monotonic() - start:5.0f} s  {key}:",
                "; ".join(map(_brief, found, found.values())),
                flush=True,
            )
            if not limits.compile_only:
                kept = {name: each for name, each in found.items() if each.get("problem") not in postponed}
                results.add(by_key[key], record | {"contenders": kept})

    if cases:  # now, since the workers would plan with the rates of a busy device
        machine_for(torch.device(results.setting.device))
    if limits.workers > 1 or limits.compile_only:
        work_through(limits, postponed=[OUT_OF_MEMORY])  # the other workers may have held the memory
    if limits.compile_only:
        return []
    work_through(replace(limits, workers=1), postponed=[])
    return [key for key in by_key if missing(key)]

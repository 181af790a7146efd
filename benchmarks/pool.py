"""Runs jobs in several processes, since most of a benchmark's time goes to compiling.

While one worker is timed, the others and their compilers are stopped, so it has the machine to itself.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.case import Setting

ROOT = Path(__file__).parents[1]


class Job(NamedTuple):
    key: str
    names: list[str]
    is_slow: bool


@dataclass(frozen=True)
class Limits:
    workers: int
    seconds_each: float  # for one contender to compile, or for one of its turns
    deadline: float  # by time.monotonic
    compile_only: bool = False


def start_group(command: list[str], **settings: Any) -> subprocess.Popen[Any]:
    """In a process group of its own, so that a signal reaches its compilers too."""
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL, preexec_fn=os.setpgrp, **settings)


def signal_group(process: subprocess.Popen[Any], number: int) -> None:
    if process.returncode is None:  # once it is reaped, its id may be another's
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def end_group(process: subprocess.Popen[Any]) -> None:
    signal_group(process, signal.SIGKILL)
    process.wait()


class Worker:
    def __init__(self, setting: Setting, workers: int) -> None:
        self.link, far_end = Pipe()
        threads = {"TORCHINDUCTOR_COMPILE_THREADS": "4" if setting.on_gpu else "1"} if workers > 1 else {}
        command = [sys.executable, "-m", "benchmarks.worker", str(far_end.fileno())]
        environment = threads | dict(os.environ, FXFUSE_STRICT="1")
        self.process = start_group(command, env=environment, pass_fds=[far_end.fileno()])
        far_end.close()
        self.link.send(
            (setting, int(0.9 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / workers))
        )

    def give(self, job: Job) -> None:
        self.job, self.name, self.since = job, "", time.monotonic()
        self.link.send((job.key, job.names))


class Pool:
    def __init__(self, jobs: list[Job], setting: Setting, limits: Limits) -> None:
        self.waiting, self.setting, self.limits = list(jobs), setting, limits
        self.workers: list[Worker] = []
        self.timed: Worker | None = None
        self.timed_since = 0.0

    def run(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each job's record, or parts of it. Jobs that are not done by the deadline give none."""
        try:
            while (self.waiting or self.workers) and time.monotonic() < self.limits.deadline:
                while self.waiting and len(self.workers) < self.limits.workers and not self.timed:
                    self._employ(Worker(self.setting, self.limits.workers))
                wait([worker.link for worker in self._running()], timeout=1)
                for worker in self._running():
                    if self.timed in (None, worker) and (record := self._attend(worker)):
                        yield record
        finally:
            for worker in self.workers:
                end_group(worker.process)

    def _running(self) -> list[Worker]:
        return [self.timed] if self.timed else list(self.workers)

    def _employ(self, worker: Worker) -> None:
        """Half the workers take slow jobs, so that these neither start last nor hold up all others."""
        wants_slow = 2 * sum(each.job.is_slow for each in self.workers) + 1 < self.limits.workers
        job = min(self.waiting, key=lambda job: job.is_slow != wants_slow)
        self.waiting.remove(job)
        worker.give(job)
        self.workers.append(worker)

    def _attend(self, worker: Worker) -> tuple[str, dict[str, Any]] | None:
        if not worker.link.poll():
            if worker.name and time.monotonic() - worker.since > self.limits.seconds_each:
                return self._give_up(worker, f"not done in {self.limits.seconds_each:g} s")
            return None
        try:
            event, content = worker.link.recv()
        except (EOFError, ConnectionError):
            return self._give_up(worker, "its process died")
        worker.since = time.monotonic()
        if event == "working on":
            worker.name = content
        elif event == "ready":
            if not self.limits.compile_only:
                self._stop_all_but(worker)
            worker.link.send(not self.limits.compile_only)
        else:
            key = worker.job.key
            self._release(worker)
            self._employ(worker) if self.waiting else end_group(worker.process)
            return key, content
        return None

    def _give_up(self, worker: Worker, problem: str) -> tuple[str, dict[str, Any]]:
        """On one contender. The job runs again without it."""
        end_group(worker.process)
        self._release(worker)
        failed = [worker.name] if worker.name else worker.job.names
        if others := [name for name in worker.job.names if name not in failed]:
            self.waiting.insert(0, worker.job._replace(names=others))
        return worker.job.key, {"contenders": {name: {"problem": problem} for name in failed}}

    def _stop_all_but(self, worker: Worker) -> None:
        self.timed, self.timed_since = worker, time.monotonic()
        for other in self.workers:
            if other is not worker:
                signal_group(other.process, signal.SIGSTOP)

    def _release(self, worker: Worker) -> None:
        self.workers.remove(worker)
        if self.timed is worker:
            self.timed = None
            for other in self.workers:
                other.since += time.monotonic() - self.timed_since
                signal_group(other.process, signal.SIGCONT)

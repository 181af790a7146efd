"""A process that measures the jobs that the pool sends it."""

from __future__ import annotations

import contextlib
import logging
import resource
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any

from benchmarks import longest
from benchmarks.case import Case, Setting
from benchmarks.meter import Trial, describe_failure, release_memory
from benchmarks.suites import all_cases
from fxfuse.device.store import source_digest


def _measure(case: Case, names: list[str], setting: Setting, pool: Connection) -> dict[str, Any]:
    def announce(name: str) -> None:
        pool.send(("working on", name))

    if case.suite == "longest":
        return longest.measure(case, names, setting, announce)
    trial = Trial(case, setting, announce)
    trial.prepare(names)
    pool.send(("ready", None))
    return trial.measure() if pool.recv() else trial.record


def serve(pool: Connection) -> None:
    setting, memory = pool.recv()
    if not setting.on_gpu:  # a contender that needs too much then fails, instead of the machine
        resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    warnings.filterwarnings("ignore", module="torch|transformers")
    logging.disable(logging.WARNING)  # graph breaks are expected
    cases, source = all_cases(setting), source_digest()[:12]
    while True:
        key, names = pool.recv()
        try:
            record = _measure(cases[key], names, setting, pool)
        except Exception as error:
            record = {"contenders": {name: {"problem": describe_failure(error)} for name in names}}
        release_memory()
        pool.send(("done", record | {"source": source}))


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))

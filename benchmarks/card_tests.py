"""Runs the test files side by side, with no need for pytest-xdist, and saves each one's outcome."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

from benchmarks.pool import ROOT, end_group, start_group
from benchmarks.results import Results

NO_TESTS = 5  # pytest's status when it collects none


def all_files() -> list[str]:
    """Those that use the card come first."""
    paths = sorted(ROOT.glob("tests/**/test_*.py"), key=lambda path: ("device" not in path.read_text(), path))
    return [str(path.relative_to(ROOT)) for path in paths]


def _outcome(file: str, deadline: float, interrupted: Event) -> dict[str, object] | None:
    if time.monotonic() >= deadline or interrupted.is_set():
        return None
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", file]
        process = start_group(
            command, stdout=output, stderr=subprocess.STDOUT, env=dict(os.environ, OMP_NUM_THREADS="1")
        )
        while process.poll() is None:
            if interrupted.wait(0.2) or time.monotonic() >= deadline:
                end_group(process)
                return None
        output.seek(0)
        lines, passed = output.read().splitlines(), process.returncode in (0, NO_TESTS)
    return {"passed": passed, "output": lines[-1:] if passed else lines[-60:]}


def run(files: list[str], results: Results, workers: int, deadline: float) -> list[str]:
    """Runs those that have not passed yet, and returns those that did not finish."""
    saved, interrupted = results.data["tests"], Event()
    with ThreadPoolExecutor(workers) as threads:
        pending = [file for file in files if not saved.get(file, {}).get("passed")]
        started = {threads.submit(_outcome, file, deadline, interrupted): file for file in pending}
        try:
            for future in as_completed(started):
                if outcome := future.result():
                    saved[started[future]] = outcome
                    results.save()
                    print(f"{started[future]}:", *outcome["output"][-1:], flush=True)
        finally:
            interrupted.set()
    return [file for file in files if file not in saved]

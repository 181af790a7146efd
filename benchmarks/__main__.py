"""Measures fxfuse beside its peers, and writes the results into the manual."""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import card_tests
from benchmarks.case import OURS, Setting
from benchmarks.meter import OUT_OF_MEMORY
from benchmarks.pool import ROOT, Limits
from benchmarks.results import FOLDER, Results
from benchmarks.run import run
from benchmarks.suites import all_cases, matching

GPU_MINUTES = 7.75  # leaves time to start and to stop within eight
SHARE_FOR_TESTS = 0.3


def _positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError(text)
    return float(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    listing = commands.add_parser("list", help="name the cases")
    measuring = commands.add_parser("run", help="measure the cases that are not saved yet")
    on_card = commands.add_parser("gpu", help="run the tests and then all cases on a GPU, for eight minutes")
    for each in (listing, measuring, on_card):
        each.add_argument("names", nargs="*", metavar="NAME", help="part of suite/case/pass; * is a wildcard")
        each.add_argument("--size", choices=("tiny", "cpu", "gpu"), help="default: as the device")
        each.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
        each.add_argument(
            "--lower", choices=("inductor", "eager"), default="inductor", help="fxfuse's option"
        )
    for each, minutes in ((measuring, math.inf), (on_card, GPU_MINUTES)):
        each.add_argument("-o", "--output", type=Path, help="default: benchmarks/results/SIZE.json")
        each.add_argument("--minutes", type=_positive, default=minutes, help="stop after this long")
        each.add_argument(
            "--workers", type=int, choices=range(1, 65), metavar="N", help="default: the cores, up to 16"
        )
        each.add_argument("--limit", type=_positive, default=300, help="seconds for one contender to compile")
        each.add_argument("--without", action="append", default=[], metavar="CONTENDER", help="leave it out")
        each.add_argument("--again", action="store_true", help="drop the chosen cases' saved results first")
        each.add_argument(
            "--compile-only", action="store_true", help="fill Inductor's cache and save nothing"
        )
    report = commands.add_parser("report", help="write the tables and the plot from saved results")
    report.add_argument(
        "files", nargs="*", type=Path, help="default: cpu.json and gpu.json in benchmarks/results"
    )
    report.add_argument("-o", "--output", type=Path, default=ROOT / "docs" / "benchmarks.md")
    return parser


def _setting(args: argparse.Namespace) -> Setting:
    device = args.device or ("cuda" if torch.cuda.is_available() or args.command == "gpu" else "cpu")
    if device == "cuda" and args.command != "list" and not torch.cuda.is_available():
        raise ValueError("there is no CUDA device")
    return Setting(args.size or ("gpu" if device == "cuda" else "cpu"), device, args.lower)


def _list(args: argparse.Namespace) -> int:
    cases = all_cases(_setting(args))
    for key in matching(list(cases), args.names):
        print(key, *(f"{name}={size}" for name, size in cases[key].sizes.items()), list(cases[key].entrants))
    return 0


def _measure(args: argparse.Namespace) -> int:
    start, setting = time.monotonic(), _setting(args)
    cases = all_cases(setting)
    chosen = matching([*cases, *(card_tests.all_files() if args.command == "gpu" else ())], args.names)
    if unknown := set(args.without).difference(*(case.entrants for case in cases.values())):
        raise ValueError(f"no case has the contender {unknown.pop()!r}")
    if args.again and args.compile_only:
        raise ValueError("--again drops results that --compile-only would not replace")
    results = Results.resume(args.output or FOLDER / f"{setting.size}.json", setting)
    for key in chosen if args.again else ():
        (results.records if key in cases else results.data["tests"]).pop(key, None)
    workers, seconds = args.workers or min(len(os.sched_getaffinity(0)), 16), 60 * args.minutes
    files, keys = [key for key in chosen if key not in cases], [key for key in chosen if key in cases]
    left = card_tests.run(files, results, workers, start + seconds * (SHARE_FOR_TESTS if keys else 1))
    limits = Limits(workers, args.limit, start + seconds, args.compile_only)
    left += run([cases[key] for key in keys], results, limits, args.without)
    failed = [file for file in files if not results.data["tests"].get(file, {}).get("passed", True)]
    failed += [
        key
        for key in keys
        if results.figures(key).get(OURS, {}).get("problem", OUT_OF_MEMORY) != OUT_OF_MEMORY
    ]
    if not args.compile_only:
        print(
            f"{results.path} has {len(chosen) - len(left)} of {len(chosen)}."
            + " Run again to go on." * bool(left)
        )
    if failed:
        print("fxfuse failed in:", *failed, file=sys.stderr)
    return int(bool(failed))


def _report(args: argparse.Namespace) -> int:
    from benchmarks import report  # needs matplotlib

    files = args.files or [path for size in ("gpu", "cpu") if (path := FOLDER / f"{size}.json").exists()]
    if not files:
        raise ValueError(f"{FOLDER} has no results yet: make them with `python -m benchmarks run`")
    report.write([Results.read(path) for path in files], args.output)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return {"list": _list, "run": _measure, "gpu": _measure, "report": _report}[args.command](args)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers are ended too
    sys.exit(main())

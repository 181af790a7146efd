"""What `fxfuse doctor` found, as a table."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from rich.text import Text

from fxfuse.records import Diagnosis, KernelCheck
from fxfuse.render.measurements import cell, machine_in_words
from fxfuse.render.text import table
from fxfuse.render.words import printable
from fxfuse.units import in_bytes, in_flops, in_seconds

HEADINGS = ("kernel", "dtype", "Triton", "error", "Triton's time", "PyTorch's time", "speed-up", "")


def diagnosis_text(diagnosis: Diagnosis, machine: Mapping[str, str]) -> Text:
    checks, rates = diagnosis.kernels, diagnosis.rates
    counts = ", ".join(f"{count} {status}" for status, count in Counter(x.status for x in checks).items())
    reasons = dict.fromkeys(f"not run: {x.problem}" for x in checks if x.status == "not run")
    notes = [
        *reasons,
        "error: the largest difference from PyTorch, relative to its largest value",
        *([_rates_in_words(rates)] if "bandwidth" in rates else []),
        machine_in_words(machine),
    ]
    lines = table(1, [HEADINGS, *map(_row, checks)], ("bold", "", "bold", "", "", "", "", "yellow"))
    noted = (Text(f"  {printable(note)}", "dim") for note in notes)
    return Text("\n").join([Text(f"fxfuse doctor: {counts}", "bold"), Text(), *lines, Text(), *noted])


def _rates_in_words(rates: Mapping[str, float]) -> str:
    onednn = f" (oneDNN: {rates['onednn_speedup']:.2f}x that)" if rates.get("onednn_speedup") else ""
    return f"fp32 matmul {in_flops(rates['single_flops'])}/s{onednn}, memory {in_bytes(rates['bandwidth'])}/s"


def _row(check: KernelCheck) -> tuple[str, ...]:
    ours, theirs = check.triton_seconds, check.torch_seconds
    return (
        check.kernel,
        check.dtype,
        check.status,
        cell("{:.1e}".format, check.error),
        cell(in_seconds, ours),
        cell(in_seconds, theirs),
        cell("{:.2f}x".format, theirs / ours if ours and theirs else None),
        check.problem or "" if check.status == "failed" else "",
    )

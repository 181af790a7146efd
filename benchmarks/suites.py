"""All cases, and the choice of some by name."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from benchmarks import attention, kernels, longest, models, scaling, steps, streams, sweep
from benchmarks.case import Case, Setting


def all_cases(setting: Setting) -> dict[str, Case]:
    return {
        case.key: case
        for suite in (kernels, attention, streams, steps, scaling, sweep, models, longest)
        for case in suite.cases(setting)
    }


def matching(keys: Sequence[str], names: Sequence[str]) -> list[str]:
    """The keys that contain one of the names, or all if there is none. A name may have wildcards."""
    found = {name: {key for key in keys if fnmatchcase(key, f"*{name}*")} for name in names or [""]}
    if unknown := [name for name in found if not found[name]]:
        raise ValueError(f"no case matches {unknown[0]!r}: `python -m benchmarks list` gives the names")
    return [key for key in keys if any(key in each for each in found.values())]

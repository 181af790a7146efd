"""Checks the options and inputs that every way in shares."""

from __future__ import annotations

import difflib
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import Any

from torch import Tensor

from fxfuse.internals.compiler import inductor_defaults
from fxfuse.kernels.checks import parse_choice
from fxfuse.kernels.dispatch import KERNEL_CHOICES
from fxfuse.planner.cards import parse_target

KINDS = (
    "rel_pos",
    "window_attention",
    "band",
    "attention",
    "outer_linear",
    "segment",
    "contraction",
    "stream",
)
LOWERINGS = ("inductor", "eager")
PREFERENCES = ("memory", "time")
MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
MOST_NAMES_LISTED = 12  # the last ones, since a module's own names follow those that it imports
BYTES_PER_UNIT = {
    "": 1, "b": 1,
    "kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40,
    "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12,
}  # fmt: skip


@dataclass(frozen=True)
class Options:
    """Options in their clean form."""

    lower: str = "inductor"
    kernels: str = "auto"
    force: bool = False
    memory_budget: int | None = None
    target: str | None = None
    disable: frozenset[str] = frozenset()
    prefer: str = "memory"
    memory_limit: int | None = None
    mode: str | None = None

    @property
    def autotunes(self) -> bool:
        """A plan for a `target` is for a device that is not here to be timed."""
        return (self.mode or "").startswith("max-autotune") and self.target is None

    def for_kind(self, kind: str) -> Options:
        return self


@dataclass(frozen=True)
class Tightened(Options):
    """For a `memory_limit` that needs smaller blocks, and streams around smaller tensors."""

    block_budget: int | None = None

    def for_kind(self, kind: str) -> Options:
        """A contraction would be cut at any cost in time, where a stream does better."""
        return self if kind == "contraction" else replace(self, memory_budget=self.block_budget)


@dataclass(frozen=True)
class CompileOptions:
    """The options that act before a backend runs. All but `discard` mean what they do for `torch.compile`."""

    dynamic: bool | None = None
    mode: str | None = None
    fullgraph: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)  # Inductor's
    discard: tuple[str | int, ...] = ()


def parse_options(given: Mapping[str, Any]) -> tuple[Options, CompileOptions]:
    """Checks options as a user typed them, and gives their clean form."""
    given = flattened(given)
    for_inductor = {name: _parse_for_inductor(name, given[name]) for name in given if name not in _PARSERS}
    clean = {name: _PARSERS[name](name, given[name]) for name in given if name in _PARSERS}
    for_torch = {each.name: clean.pop(each.name) for each in fields(CompileOptions) if each.name in clean}
    return Options(**clean, mode=for_torch.get("mode")), CompileOptions(**for_torch, options=for_inductor)


def flattened(given: Mapping[str, Any]) -> dict[str, Any]:
    """As for `torch.compile`, `options` may hold more of them: fxfuse's and Inductor's."""
    nested = {} if given.get("options") is None else given["options"]
    if not isinstance(nested, Mapping):
        raise ValueError(f"options must be a dict of names and values, not {nested!r}")
    flat: dict[str, Any] = {}
    for typed, value in (*(item for item in given.items() if item[0] != "options"), *nested.items()):
        name = str(typed).strip().replace("-", "_")
        if flat.setdefault(name, value) is not value and flat[name] != value:
            raise ValueError(f"{name} is given twice, as {flat[name]!r} and as {value!r}")
    return flat


def _parse_for_inductor(name: str, value: Any) -> Any:
    defaults = inductor_defaults()
    if name not in defaults:
        is_theirs = not _nearest(name, OPTION_NAMES) and _nearest(name, defaults)
        raise TypeError(
            f"unknown option {name!r}; {suggestion(name, defaults if is_theirs else OPTION_NAMES)}"
        )
    is_flag = (
        isinstance(defaults[name], bool) and isinstance(value, str) and value.lower() in ("true", "false")
    )
    return _parse_flag(name, value) if is_flag else value


def as_arguments(args: Any) -> tuple[Any, ...]:
    """A lone tensor is one argument, not a sequence of its rows."""
    if isinstance(args, Tensor):
        return (args,)
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"the inputs must be a tuple of positional arguments, not {type(args).__name__}")
    return tuple(args)


def suggestion(typed: str, known: Collection[str]) -> str:
    """The end of a message about a name that is not known."""
    if close := _nearest(typed, known):
        return f"did you mean {close!r}?"
    return f"choose from {', '.join(list(known)[-MOST_NAMES_LISTED:])}"


def _nearest(typed: str, known: Collection[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(typed.lower(), by_lower_case, n=1, cutoff=0.75)
    return by_lower_case[close[0]] if close else None


def _parse_flag(name: str, value: Any) -> bool:
    if value not in (True, False):  # "false" is truthy, so bool() would read it wrongly
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _parse_kinds(name: str, value: Any) -> frozenset[str]:
    if value is None:
        return frozenset()
    if isinstance(value, str):
        value = [kind for kind in value.split(",") if kind.strip()]
    if not isinstance(value, Iterable):
        raise ValueError(f"{name} must be a list of kinds of rewrite, not {value!r}")
    return frozenset(parse_choice(f"each kind in {name}", kind, (*KINDS, "recompute")) for kind in value)


def _parse_outputs(name: str, value: Any) -> tuple[str | int, ...]:
    if isinstance(value, str):
        value = [output for output in value.split(",") if output.strip()]
    given = () if value is None else value if isinstance(value, Iterable) else [value]
    outputs: list[str | int] = []
    for output in given:
        if isinstance(output, bool) or not isinstance(output, (str, int)) or not str(output).strip():
            raise ValueError(
                f'{name} must be names or positions of outputs, such as ("logits",), not {value!r}'
            )
        text = str(output).strip()
        outputs.append(int(text) if re.fullmatch(r"-?[0-9]+", text) else text)
    return tuple(outputs)


def _parse_bytes(name: str, value: Any) -> int:
    size: Any = value
    if isinstance(value, str):
        match = re.fullmatch(r"\s*((?:\d+\.?\d*|\.\d+)(?:e\d\d?)?)\s*([a-z]*)\s*", value.lower())
        if match and match[2] in BYTES_PER_UNIT:
            size = Fraction(match[1]) * BYTES_PER_UNIT[match[2]]
    if isinstance(size, bool) or not isinstance(size, numbers.Real) or not 1 <= float(size) < 2**63:
        raise ValueError(
            f'{name} must be a positive number of bytes, or a size such as "256MiB" or "2GB", not {value!r}'
        )
    return int(float(size))


_Parser = Callable[[str, Any], Any]


def _one_of(choices: Collection[str]) -> _Parser:
    return lambda name, value: parse_choice(name, value, choices)


def _or_none(parse: _Parser) -> _Parser:
    return lambda name, value: None if value is None else parse(name, value)


_PARSERS: dict[str, _Parser] = {
    "lower": _one_of(LOWERINGS),
    "kernels": _one_of(KERNEL_CHOICES),
    "force": _parse_flag,
    "prefer": _one_of(PREFERENCES),
    "memory_budget": _or_none(_parse_bytes),
    "memory_limit": _or_none(_parse_bytes),
    "target": _or_none(parse_target),
    "disable": _parse_kinds,
    "discard": _parse_outputs,
    "dynamic": _or_none(_parse_flag),
    "mode": _or_none(_one_of(MODES)),
    "fullgraph": _parse_flag,
}
OPTION_NAMES = tuple(_PARSERS)

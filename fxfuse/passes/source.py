"""Finds the user's line and module behind a node."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from torch.fx import Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = {"torch", "einops", "opt_einsum"}
# Dynamo spells a path as code, such as L['self'].blocks[0]._modules['attn'].
_ROOT, _LOOKUP = re.compile(r"[LG]\['(\w+)'\]"), re.compile(r"(?:\._modules)?\['?([\w.-]+)'?\]|, '(\w+)'\)")
_CLOSURE = re.compile(r"getattr\(|\.__closure__\[\d+\]\.cell_contents|\.__self__|\.func\b")


def source_of(node: Node) -> tuple[str | None, int | None]:
    """The innermost frame that is not inside a tensor library."""
    frames = _own_frames(node.meta.get("stack_trace") or "")
    return frames[-1] if frames else (None, None)


def caller_of(node: Node) -> tuple[str, int] | None:
    """The frame around that one, which says more where the line is a model's own `Linear`."""
    frames = _own_frames(node.meta.get("stack_trace") or "")
    return frames[-2] if len(frames) > 1 else None


def module_of(node: Node) -> str | None:
    """The path of the innermost module, as `named_modules` gives it."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
    code = next((path for path, _ in reversed(stack.values())), "")
    path = _LOOKUP.sub(lambda found: f".{found[1] or found[2]}", _ROOT.sub(r"\1", _CLOSURE.sub("", code)))
    return None if path == "self" else path.removeprefix("self.") or None


@functools.lru_cache(maxsize=4096)
def _own_frames(stack_trace: str) -> list[tuple[str, int]]:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace) if _package(file) != "fxfuse"]
    return [frame for frame in frames if _package(frame[0]) not in _LIBRARIES] or frames


@functools.lru_cache(maxsize=1024)
def _package(file: str) -> str | None:
    packages = (folder.name for folder in Path(file).parents if (folder / "__init__.py").exists())
    return [None, *packages][-1]

"""Finds the user's line behind a node."""

from __future__ import annotations

import functools
import re
from pathlib import Path

from torch.fx import Node

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = {"torch", "einops", "opt_einsum"}


def source_of(node: Node) -> tuple[str | None, int | None]:
    """The innermost frame that is not inside a tensor library."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if _package(frame[0]) != "fxfuse"]
    own = [frame for frame in frames if _package(frame[0]) not in _LIBRARIES] or frames
    return (own[-1][0], int(own[-1][1])) if own else (None, None)


@functools.cache
def _package(file: str) -> str | None:
    packages = (folder.name for folder in Path(file).parents if (folder / "__init__.py").exists())
    return [None, *packages][-1]

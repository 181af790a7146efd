"""The call of a compiled function that is in progress, as the stack shows it."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_PLUMBING = ("torch.", "fxfuse.internals.")


def is_after_a_break() -> bool:
    """While Dynamo compiles a frame: whether other code of the same call is running around it."""
    frames = list(itertools.takewhile(lambda frame: not _is_entry(frame), _frames()))
    outer = itertools.takewhile(
        lambda frame: _module(frame) != "torch._dynamo.convert_frame", reversed(frames)
    )
    return any(not _module(frame).startswith(_PLUMBING) for frame in outer)


def state_of_call() -> dict[str, Any]:
    """It lasts as long as the call."""
    entry = next(filter(_is_entry, _frames()), None)
    return {} if entry is None else entry.f_locals.setdefault("fxfuse_state", {})


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")


def _is_entry(frame: FrameType) -> bool:
    return frame.f_code.co_name == "compile_wrapper" and _module(frame) == "torch._dynamo.eval_frame"

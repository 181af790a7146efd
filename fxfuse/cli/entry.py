"""Runs a command, writes its result, and turns any error into a plain message."""

from __future__ import annotations

import logging
import re
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

from rich.text import Text

from fxfuse.capture.breaks import users_line
from fxfuse.cli.flags import UsageError, parse_flags
from fxfuse.cli.output import check_spares, imported_files, tell, write
from fxfuse.errors import MemoryLimitError
from fxfuse.internals.observers import cause_of
from fxfuse.render.words import place, printable


def main(argv: list[str] | None = None) -> int:
    try:
        flags = parse_flags(argv)
    except UsageError as error:
        return _fail(str(error), status=2)
    try:
        with nullcontext() if flags.traceback else _quiet_torch():
            result = _execute(flags)
        check_spares(flags.output, imported_files())
        write(result, flags.output)
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    except Exception as error:
        if flags.traceback:
            raise
        if isinstance(error, MemoryLimitError):  # it lists the lines that hold the memory
            first, *more = str(error).split("\n")
            return _fail(first, *more, status=1)
        return _fail(_in_one_line(error), status=1)
    return int(flags.status)


def _execute(flags: Namespace) -> Text | str:
    try:
        with redirect_stdout(sys.stderr):  # what a model prints must not end up inside JSON or SVG
            return flags.execute(flags)
    except SystemExit as stop:
        advice = "if its file is a script, put that under if __name__ == '__main__'"
        reason = stop.code if isinstance(stop.code, str) else advice
        raise ValueError(f"the model's code exits: {reason}").with_traceback(stop.__traceback__) from None


@contextmanager
def _quiet_torch() -> Iterator[None]:
    """The report names the graph breaks that torch logs, and an error is told once."""
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\b")
            yield
    finally:
        logging.disable(logging.NOTSET)


def _in_one_line(error: BaseException) -> str:
    kind, message, traced = cause_of(error)
    where = place(*users_line([x for x in traced if x.filename[0] != "<"])) or _users_place(error)
    if where or not isinstance(error, ValueError):
        message = f"{kind}: {message}" if message else kind
    if kind == "RuntimeError" and re.search("dtype|scalar type|type mismatch", message, re.IGNORECASE):
        message += "; the dtypes of --input must suit the model, which --dtype casts"
    return f"{where}: {message}" if where else message


def _users_place(error: BaseException) -> str:
    not_theirs = {"fxfuse", "torch", *sys.stdlib_module_names}
    places = [
        place(frame.f_code.co_filename, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "torch").partition(".")[0] not in not_theirs
    ]
    return places[-1] if places else ""


def _fail(message: str, *more: str, status: int) -> int:
    tell(f"error: {message}")
    for line in more:
        print(printable(line), file=sys.stderr)
    return status

"""Where a command's result and its messages go. A command that fails leaves an existing file as it was."""

from __future__ import annotations

import io
import os
import shutil
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from rich.console import Console
from rich.text import Text

from fxfuse.render.words import printable

FORMAT_OF_SUFFIX = {".py": "code", ".json": "json", ".dot": "dot", ".gv": "dot", ".svg": "svg"}
NOT_TEXT = (".png", ".jpg", ".jpeg", ".pdf", ".html", ".csv", ".pt", ".pth", ".pt2")


def tell(message: str) -> None:
    print(f"fxfuse: {printable(' '.join(message.split()))}", file=sys.stderr, flush=True)


def parse_output(text: str) -> Path | None:
    """Checked now, so that a wrong path does not cost a whole run."""
    if text == "-":
        return None
    path = Path(os.path.expanduser(text))
    if path.is_dir() or text.endswith(("/", os.sep)):
        raise ValueError(f"{text!r} names a folder, not a file")
    if not path.parent.is_dir():
        raise ValueError(f"there is no folder {str(path.parent)!r}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"there is no permission to write {text!r}")
    return path


def format_for(output: Path | None, formats: Collection[str]) -> str:
    suffix = output.suffix.lower() if output else ""
    wanted = FORMAT_OF_SUFFIX.get(suffix, "text")
    if wanted not in formats or suffix in NOT_TEXT:
        raise ValueError(f"cannot write a {suffix} file: the formats are {', '.join(formats)}")
    return wanted


def check_spares(output: Path | None, sources: Iterable[str | Path]) -> None:
    if output and output.exists() and any(os.path.isfile(x) and output.samefile(x) for x in sources):
        raise ValueError(f"-o {output} would overwrite the model, or a file that it imports")


def imported_files() -> list[str]:
    """Through `vars`, since a lazy module would import all of itself to look for an attribute."""
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return [file for file in files if isinstance(file, str)]


def write(result: Text | str, output: Path | None) -> None:
    if output is None:
        _print(result)
    elif output.is_file() and os.access(output.resolve().parent, os.W_OK):
        _replace(output.resolve(), f"{result}\n")
    else:
        output.write_text(f"{result}\n", encoding="utf-8")


def _print(result: Text | str) -> None:
    """Text is for the terminal, whatever that can show. The other formats are files, in UTF-8."""
    is_text = isinstance(result, Text)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding=None if is_text else "utf-8", errors="backslashreplace")
    Console(soft_wrap=True).print(Text(result) if isinstance(result, str) else result)


def _replace(path: Path, text: str) -> None:
    """Writing in place would empty the file before finding that the disk is full."""
    draft = path.with_name(f".fxfuse-{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

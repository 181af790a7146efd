"""How sizes, tensors and places are written."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from fxfuse.ir.memory import SAVED, Held
from fxfuse.units import counted, in_bytes

SHORT_DTYPES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32", "float64": "fp64"}


def printable(text: str) -> str:
    """Control characters would steer a terminal and are not valid in XML, so they are spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def times(count: int) -> str:
    return f"x{count}" if count > 1 else ""


def the_rest(rows: Sequence[Held]) -> str:
    """Of the rows that are not listed."""
    saved = sum(row.total_bytes for row in rows if row.why == SAVED)
    more = f"in {counted(sum(row.count for row in rows), 'more tensor')}"
    return f"{more}, {in_bytes(saved)} of it {SAVED}" if saved else more


def dtype_name(dtype: object) -> str:
    name = str(dtype).removeprefix("torch.")
    return SHORT_DTYPES.get(name, name)


def tensor_type(dtype: str | None, shape: Sequence[int | None] | None) -> str:
    """As `--input` takes it."""
    if dtype is None or shape is None:
        return ""
    sizes = ("?" if size is None else str(size) for size in shape)
    return f"{dtype_name(dtype)}[{','.join(sizes)}]"


def place(file: str | None, line: int | None) -> str:
    """Relative to the installed packages or to the working folder, where the file is in either."""
    if file is None:
        return ""
    path = Path(file)
    root = next(
        (folder for folder in path.parents if folder.name in ("site-packages", "dist-packages")), Path.cwd()
    )
    return f"{path.relative_to(root) if path.is_relative_to(root) else path}:{line}"


def file_and_line(file: str | None, line: int | None) -> str:
    return "" if file is None else f"{Path(file).name}:{line}"

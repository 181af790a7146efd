"""Keeps findings on disk, beside Inductor's cache. Each holds for one kind of device and set of versions."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from fxfuse.device.meters import describe_machine
from fxfuse.internals.compiler import inductor_cache_folder


@functools.cache
def source_digest() -> str:
    """Stands for fxfuse's version in a cache's key, since a checkout changes under one version number."""
    digest = hashlib.sha256()
    for path in sorted(x for kind in ("*.py", "*.cpp") for x in Path(__file__).parents[1].rglob(kind)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


def recall(device: torch.device, name: str) -> Any:
    """None if it is not there, or is damaged."""
    with suppress(OSError, ValueError):
        return json.loads(_file(device, name).read_text())
    return None


def remember(device: torch.device, name: str, finding: Any) -> None:
    """Other processes see all of it or none. Where nothing can be written, each finds it again."""
    with suppress(OSError):
        file = _file(device, name)
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent, delete=False) as draft:
            json.dump(finding, draft)
        os.replace(draft.name, file)


def forget(device: torch.device) -> None:
    with suppress(OSError):
        shutil.rmtree(_folder(device))


def _folder(device: torch.device) -> Path:
    return Path(inductor_cache_folder(), "fxfuse", _hashed(f"{describe_machine(device)} {source_digest()}"))


def _file(device: torch.device, name: str) -> Path:
    return _folder(device) / f"{_hashed(name)}.json"


def _hashed(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]

"""The JSON file of one machine's results. It is written after every case."""

from __future__ import annotations

import dataclasses
import json
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from benchmarks.case import Case, Setting
from fxfuse.device.meters import best_seconds, describe_machine
from fxfuse.internals.onednn import has_onednn, onednn_packed, onednn_product

FOLDER = Path(__file__).parent / "results"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _rates(setting: Setting) -> dict[str, float]:
    """Bytes a second in a large copy, and FLOPs a second in the fastest large matmul of each dtype."""
    device = torch.device(setting.device)
    side, size = {"tiny": (128, 2**16), "cpu": (2048, 2**28), "gpu": (8192, 2**31)}[setting.size]
    source, target = torch.ones(2, size // 4, device=device)
    runs, work = {"bytes": lambda: target.copy_(source)}, {"bytes": 2 * size}
    for dtype in (torch.float32, torch.bfloat16) if setting.on_gpu else (torch.float32,):
        x = torch.randn(side, side, dtype=dtype, device=device)
        runs[dtype_name(dtype)], work[dtype_name(dtype)] = lambda x=x: x @ x, 2 * side**3
    if not setting.on_gpu and has_onednn():
        runs["oneDNN"], work["oneDNN"] = partial(onednn_product, x, onednn_packed(x, side)), 2 * side**3
    rates = {name: work[name] / each for name, each in best_seconds(runs, device, 8, lambda _: None).items()}
    rates["float32"] = max(rates["float32"], rates.pop("oneDNN", 0))
    return rates


class Results:
    def __init__(self, path: Path, data: dict[str, Any]) -> None:
        self.path, self.data = path, data
        self.setting = Setting(**data["setting"])
        self.records: dict[str, dict[str, Any]] = data["cases"]

    @classmethod
    def read(cls, path: Path) -> Results:
        try:
            return cls(path, json.loads(path.read_text()))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file of benchmark results: {error!r}") from None

    @classmethod
    def resume(cls, path: Path, setting: Setting) -> Results:
        """Starts the file, or goes on with it if it is of this machine and setting."""
        machine = describe_machine(torch.device(setting.device))
        machine |= {each.name: each.version for each in metadata.distributions(name="transformers")}
        header = {"setting": dataclasses.asdict(setting), "machine": machine}
        if not path.exists():
            rates = _rates(setting)
            torch.cuda.empty_cache()
            return cls(path, header | {"rates": rates, "tests": {}, "cases": {}})
        results = cls.read(path)
        for part, now in header.items():
            if results.data[part] != now:
                raise ValueError(f"{path} is of {results.data[part]}, not {now}: give another --output")
        return results

    def figures(self, key: str) -> dict[str, dict[str, Any]]:
        return self.records.get(key, {}).get("contenders", {})

    def add(self, case: Case, record: dict[str, Any]) -> None:
        """A contender that several jobs measured keeps its best time."""
        merged = dict(self.figures(case.key))
        for name, new in record["contenders"].items():
            merged[name] = min(new, merged.get(name, new), key=lambda each: each.get("seconds", float("inf")))
        described = {"sizes": case.sizes, "dtype": dtype_name(case.dtype)}
        self.records[case.key] = self.records.get(case.key, {}) | described | record | {"contenders": merged}
        self.save()

    def save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        draft = self.path.with_suffix(".part")  # an interrupt then cannot leave half a file
        draft.write_text(json.dumps(self.data, indent=1) + "\n")
        draft.replace(self.path)

    def floor_seconds(self, key: str) -> float | None:
        record, rates = self.records[key], self.data["rates"]
        if "least_flops" not in record:
            return None
        return max(record["least_flops"] / rates[record["dtype"]], record["least_bytes"] / rates["bytes"])

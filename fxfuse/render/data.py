"""JSON for other programs to read."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

from fxfuse.records import Analysis

JSON_VERSION = 1  # goes up when a field is removed or changes its meaning


def as_json(**fields: Any) -> str:
    return json.dumps({"version": JSON_VERSION, **fields}, indent=2, default=dataclasses.asdict)


def _totals(analysis: Analysis) -> dict[str, int | None]:
    names = (f"{what}_bytes_{when}" for what in ("peak", "saved") for when in ("before", "after"))
    return {name: getattr(analysis, name) for name in names}


def analysis_json(analysis: Analysis) -> str:
    return as_json(**report_fields(analysis), graphs=analysis.graphs)


def report_fields(analysis: Analysis) -> dict[str, Any]:
    fields = {**_totals(analysis), "temporaries": analysis.temporaries, **vars(analysis)}
    return {name: value for name, value in fields.items() if name != "graphs"}

"""The result of `explain`, in the forms that a terminal and a notebook show."""

from __future__ import annotations

from rich.text import Text

from fxfuse.records import Analysis
from fxfuse.render.svg import draw_svg
from fxfuse.render.text import as_html, report_text


class Report(Analysis):
    """Print it. It has `peak_bytes_before` and `peak_bytes_after`, `rewrites`, `graph_breaks` and more."""

    def __repr__(self) -> str:
        return report_text(self).plain

    def __rich__(self) -> Text:
        return report_text(self)

    def _repr_html_(self) -> str:
        return as_html(report_text(self)) + (draw_svg(self) if self.memory_after else "")

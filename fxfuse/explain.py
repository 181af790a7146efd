"""`explain` and `report_of`: what fxfuse would do to a model, and what it has done."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fxfuse.capture.history import HISTORY, History
from fxfuse.capture.trace import trace
from fxfuse.optimize import check_model, unoptimized
from fxfuse.options import as_arguments, parse_options
from fxfuse.report import Report


def explain(
    model: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None = None, **options: Any
) -> Report:
    """Reports what `optimize(model, **options)` does for `model(*args, **kwargs)`, and what remains.

    Nothing is compiled. The model, the inputs and the random state stay as they were. Inputs may be meta
    tensors, and then the report stops at the first line that needs their values.
    """
    check_model(model)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(
            f"kwargs must be a dict, not {type(kwargs).__name__}: put all positional inputs in one tuple"
        )
    return trace(unoptimized(model), as_arguments(args), dict(kwargs or {}), *parse_options(options))


def report_of(optimized: Any) -> Report:
    """Reports what a result of `optimize`, or a `Backend`, has compiled so far. Nothing runs."""
    history = inspect.getattr_static(optimized, HISTORY, None)
    if not isinstance(history, History):
        raise TypeError(
            "report_of takes what fxfuse.optimize returned, or a fxfuse.Backend, "
            f"not this {type(optimized).__name__}: "
            'for backend="fxfuse", set the logger "fxfuse" to INFO'
        )
    return history.report()

"""The option `discard`. Dynamo traces this after the model, so that an output which it drops is dead code."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

_untraced_copy = torch.compiler.disable(copy.copy)


def without(result: Any, discard: Sequence[str | int]) -> Any:
    """A copy of what a model returned, with None for those keys, attributes or positions."""
    if not discard:
        return result
    if isinstance(result, (tuple, list)):
        fields = list(getattr(result, "_fields", getattr(result, "__match_args__", ())))
        places = [
            _position(result, x) if isinstance(x, int) else fields.index(_name(result, x, fields))
            for x in discard
        ]
        items = [None if place in places else item for place, item in enumerate(result)]
        kind: Any = type(result)
        return kind(*items) if hasattr(result, "_fields") else kind(items)
    keys = list(result.keys()) if isinstance(result, Mapping) else []
    is_dataclass = dataclasses.is_dataclass(result)
    if is_dataclass:
        attributes = [field.name for field in dataclasses.fields(result)]
    else:
        attributes = [] if isinstance(result, (Mapping, Tensor)) else list(getattr(result, "__dict__", ()))
    known = keys + [name for name in attributes if name not in keys]
    ordered = keys if isinstance(result, Mapping) else attributes
    names = [
        _name(result, x, known) if isinstance(x, str) or x in keys else ordered[_position(ordered, x)]
        for x in discard
    ]
    if not isinstance(result, Mapping):
        result = copy.copy(result)
        for name in names:
            object.__setattr__(result, name, None)  # it may be frozen
        return result
    entries = {key: None if key in names else result[key] for key in keys}
    if not isinstance(result, MutableMapping):
        return type(result)(entries)  # type: ignore[call-arg]
    # An output of transformers is a dataclass and a dict at once. Its keys stay, and so do its positions.
    result = dataclasses.replace(result) if is_dataclass else _copied(result)  # type: ignore[type-var]
    for key, item in entries.items():
        result[key] = item
    return result


def _copied(result: Any) -> Any:
    """Traced, `copy` leaves out the items of a mapping."""
    return result.copy() if type(result) in (dict, OrderedDict, defaultdict) else _untraced_copy(result)


def _position(items: Sequence[Any], given: int) -> int:
    if not -len(items) <= given < len(items):
        raise ValueError(
            f"discard names position {given}, but the model returns {len(items) or 'no'} such outputs"
        )
    return given % len(items)


def _name(result: Any, given: Any, known: list[Any]) -> Any:
    alike = [given] if given in known else [x for x in known if str(x).lower() == given.lower()]
    if len(alike) == 1:
        return alike[0]
    has = f"which has {', '.join(map(repr, known))}" if known else "whose outputs have no names"
    raise ValueError(f"discard names {given!r}, but the model returns a {type(result).__name__}, {has}")

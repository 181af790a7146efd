"""A graph as ATen calls on values, with the memory that they share and write."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxfuse.ir.sizes import Size


class Mode(NamedTuple):
    """The switches that change what a call means."""

    grad: bool
    autocast: frozenset[tuple[str, torch.dtype]]

    def autocast_dtype(self, device: torch.device) -> torch.dtype | None:
        return dict(self.autocast).get(device.type)


@dataclass(eq=False, repr=False)
class Storage:
    """`exposed_at` is when code that the graph does not show first may hold this memory."""

    values: list[Value] = field(default_factory=list)
    writes: list[Op] = field(default_factory=list)
    exposed_at: int | None = None

    def is_exposed(self, time: int) -> bool:
        """Whether other code may hold it just before the op at `time`."""
        return self.exposed_at is not None and self.exposed_at < time

    def uses(self) -> list[Op]:
        """The ops that read its elements, once for each use. Taking a view is no use."""
        readers = (op for value in self.values for op in value.readers)
        return [op for op in readers if not op.is_view]

    def last_write(self, before: int) -> Op | None:
        place = bisect_left(self.writes, before, key=lambda write: write.time)
        return self.writes[place - 1] if place else None

    def next_write(self, after: int) -> Op | None:
        place = bisect_left(self.writes, after + 1, key=lambda write: write.time)
        return self.writes[place] if place < len(self.writes) else None


@dataclass(eq=False, repr=False)
class Value:
    """A tensor. An in-place call returns the value that it was given; a view is a new one."""

    fake: torch.Tensor
    shape: tuple[Size, ...]
    storage: Storage
    op: Op | None  # None for an input
    slot: int = 0  # which of the op's results
    node: Node | None = None  # None inside a node that makes several calls
    readers: list[Op] = field(default_factory=list)  # once for each use of its elements
    escapes: bool = False  # given to unknown code, or returned

    @property
    def dtype(self) -> torch.dtype:
        return self.fake.dtype

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_view(self) -> bool:
        return self is not self.storage.values[0]

    def __repr__(self) -> str:
        return f"{self.node or self.op}{list(self.shape)}"


@dataclass(eq=False, repr=False)
class Op:
    """One ATen call. `name` has no overload and no trailing underscore, and is empty for other code.

    `args` holds every argument of the schema by name, with values in place of tensors.
    """

    name: str
    target: Any
    args: dict[str, Any]
    node: Node
    time: int
    mode: Mode
    reads: list[Value] = field(default_factory=list)
    written: list[Value] = field(default_factory=list)
    results: list[Value] = field(default_factory=list)
    defaults: dict[str, Any] = field(default_factory=dict)  # of the arguments

    def __getitem__(self, name: str) -> Any:
        return self.args[name]

    @property
    def first(self) -> Any:
        return next(iter(self.args.values()))

    @property
    def tensor_names(self) -> list[str]:
        return [name for name, argument in self.args.items() if isinstance(argument, Value)]

    @property
    def result(self) -> Value:
        return (self.written or self.results)[0]

    @cached_property
    def is_view(self) -> bool:
        """Whether all that it does is give its argument, or views of it."""
        aliases = (value.is_view or value.op is not self for value in self.results)
        return bool(self.name and self.results) and not self.written and all(aliases)

    def __repr__(self) -> str:
        return f"{self.name or 'opaque'}@{self.node}"

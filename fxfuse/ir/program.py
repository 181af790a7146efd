"""A region of a graph as plain data: the calls that make one block, and where each block lies.

Its text is stored in exported graphs, so a change of meaning needs a new `VERSION` and a migration.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

VERSION = 1


@dataclass(frozen=True)
class Count:
    """A whole number times some of the sizes that are given at run time.

    The first of those are the lengths of the cut axes. Within a block they are the block's own.
    """

    times: int
    symbols: tuple[int, ...] = ()

    def at(self, sizes: Sequence[Any]) -> Any:
        return math.prod((sizes[symbol] for symbol in self.symbols), start=self.times)


@dataclass(frozen=True)
class Part:
    """One factor of a dim. If `axis` cuts it, the block from i to j has `offset + i` to `offset + j`."""

    size: Count
    axis: int | None = None
    offset: Count = Count(0)


Place = tuple[tuple[Part, ...], ...]  # for each dim, its factors from the outermost


@dataclass(frozen=True)
class Read:
    input: int
    place: Place


@dataclass(frozen=True)
class Ref:
    """What a read or a step gives. They are numbered together, the reads first."""

    number: int
    slot: int | None = None  # among several results


@dataclass(frozen=True)
class Device:
    """Stands for the device that the blocks are on."""


@dataclass(frozen=True)
class Step:
    function: str  # an op, as in "aten::sum.dim_IntList", or one of the stream's own functions
    args: Mapping[str, Any]
    autocast: torch.dtype | None = None
    grad: bool = True


@dataclass(frozen=True)
class Result:
    """The combiner makes a tensor for each of `dtypes` from the blocks of `value`."""

    combiner: str
    value: Ref
    place: Place
    dtypes: tuple[torch.dtype, ...]
    order: tuple[int, ...]  # of the dims in memory
    args: Mapping[str, Any]
    is_differentiable: bool

    @property
    def saved_parts(self) -> int:
        """How many of its parts the backward reads: all, unless it is a sum."""
        return 0 if self.combiner == "sum" else len(self.dtypes)


@dataclass(frozen=True)
class Schedule:
    """How long blocks are. They get shorter than `steps` where the sizes at run time need more scratch."""

    steps: tuple[int, ...]
    least_steps: tuple[int, ...]
    held: tuple[Count, ...]  # the bytes of each tensor that a block holds at its peak
    most_bytes: int
    is_forced: bool  # at least three blocks along each axis, the last one shorter
    compiles: bool
    has_turns: bool = False  # the blocks are a model's own, and other lengths would change the result


@dataclass(frozen=True)
class Attention:
    """What lets a block of queries leave out keys. Each input is one read, with a dim for each axis.

    The axes are those of the batch, the queries, the keys, and perhaps the distances from a query to a key.
    """

    queries: int  # the number of their axis
    has_distances: bool
    logits: Ref
    sink: Ref | None  # more logits of each row, along its last dim
    dtype: torch.dtype  # of the softmax
    is_safe: bool  # a row of -inf gives zeros, and not NaN
    may_skip: bool  # a weight of zero stays zero on its way to the values
    kernel: str = ""  # what a compiled graph runs it with
    tile: int = 1
    bounds: tuple[tuple[int, int], ...] = ()  # for some reads, the input that has their `tile_bounds`

    @property
    def keys(self) -> int:
        return self.queries + 1


@dataclass(frozen=True, eq=False)
class Program:
    reads: tuple[Read, ...]
    steps: tuple[Step, ...]
    results: tuple[Result, ...]
    schedule: Schedule
    attention: Attention | None = None

    @property
    def axes(self) -> int:
        return len(self.schedule.steps)

    def scalar_loss(self) -> int | None:
        """The number of its one differentiable result, if that is a sum of one element."""
        numbers = [number for number, result in enumerate(self.results) if result.is_differentiable]
        if len(numbers) != 1 or self.results[numbers[0]].combiner != "sum":
            return None
        is_scalar = all(part.size == Count(1) for dim in self.results[numbers[0]].place for part in dim)
        return numbers[0] if is_scalar else None

    def inputs_behind(self, result: int) -> set[int]:
        """Those that a gradient can reach from a result."""
        numbers, count = {self.results[result].value.number}, len(self.reads)
        for number, step in reversed(list(enumerate(self.steps, count))):
            if number in numbers and step.grad:
                numbers.update(ref.number for ref in refs_in(step.args))
        return {self.reads[number].input for number in numbers if number < count}

    def to_text(self) -> str:
        return json.dumps({"version": VERSION, "program": encoded(self)}, separators=(",", ":"))

    @staticmethod
    @functools.cache
    def from_text(text: str) -> Program:
        """The same text gives the same object, which is how like layers come to share a body."""
        try:
            stored = json.loads(text)
            if stored["version"] == VERSION:
                return _decoded(stored["program"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"the program of a stream is damaged: {error!r}") from error
        raise ValueError(
            f"the program of a stream has version {stored['version']!r}, and this fxfuse reads version "
            f"{VERSION}: load it with the fxfuse that saved it, or a later one"
        )

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for number, read in enumerate(self.reads):
            yield f"t{number} = input{read.input}[{_shown_place(read.place)}]"
        for number, step in enumerate(self.steps, len(self.reads)):
            given = (_shown(x) for x in step.args.values() if x is not None)
            yield f"t{number} = {step.function.removeprefix('aten::').split('.')[0]}({', '.join(given)})"
        for number, result in enumerate(self.results):
            place = _shown_place(result.place)
            yield f"result{number}[{place}] = {result.combiner} of {_shown(result.value)}"


def axes_of(place: Place) -> set[int]:
    return {part.axis for dim in place for part in dim if part.axis is not None}


def shape_of(place: Place, sizes: Sequence[Any], of_block: bool = False) -> list[Any]:
    def size(part: Part) -> Any:
        return sizes[part.axis] if of_block and part.axis is not None else part.size.at(sizes)

    return [math.prod(map(size, dim)) for dim in place]


def mapped(change: Callable[[Any], Any], args: Any) -> Any:
    """The arguments of a call, with each that is no list or dict changed."""
    if isinstance(args, Mapping):
        return {name: mapped(change, x) for name, x in args.items()}
    return [mapped(change, x) for x in args] if isinstance(args, (list, tuple)) else change(args)


def refs_in(args: Any) -> list[Ref]:
    found: list[Any] = []
    mapped(found.append, args)
    return [x for x in found if isinstance(x, Ref)]


_RECORDS = {
    x.__name__: x for x in (Count, Part, Read, Ref, Device, Step, Result, Schedule, Attention, Program)
}
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def encoded(x: Any) -> Any:
    """As JSON holds it. Raises `TypeError` for what a program cannot store."""
    if x is None or isinstance(x, (bool, int, float, str)):
        return x
    if isinstance(x, (list, tuple)):
        return [encoded(part) for part in x]
    if isinstance(x, Mapping):
        return {"names": {name: encoded(part) for name, part in x.items()}}
    if isinstance(x, torch.dtype):
        return {"dtype": str(x)}
    if isinstance(x, complex):
        return {"complex": [x.real, x.imag]}
    if type(x) in _RECORDS.values():
        fields = [encoded(getattr(x, field.name)) for field in dataclasses.fields(x)]
        # Without `has_turns`, the text is one that earlier releases read.
        return {type(x).__name__: fields[:-1] if isinstance(x, Schedule) and not x.has_turns else fields}
    raise TypeError(f"a program cannot store {type(x).__name__}")


def _decoded(x: Any) -> Any:
    if isinstance(x, list):
        return tuple(map(_decoded, x))
    if not isinstance(x, dict):
        return x
    ((kind, body),) = x.items()
    if kind == "names":
        return {name: _decoded(part) for name, part in body.items()}
    if kind == "dtype":
        return _DTYPES[body]
    return (complex if kind == "complex" else _RECORDS[kind])(*map(_decoded, body))


def _shown(x: Any) -> str:
    if isinstance(x, Ref):
        return f"t{x.number}" + (f"[{x.slot}]" if x.slot is not None else "")
    if isinstance(x, Count):
        times = [str(x.times)] if x.times != 1 or not x.symbols else []
        return "*".join([*times, *(f"n{symbol}" for symbol in x.symbols)])
    if isinstance(x, (list, tuple)):
        return f"[{', '.join(map(_shown, x))}]"
    return "device" if isinstance(x, Device) else str(x).removeprefix("torch.")


def _shown_place(place: Place) -> str:
    def shown(part: Part) -> str:
        shift = f"+{_shown(part.offset)}" if part.offset.times else ""
        return ":" if part.axis is None else f"block{part.axis}{shift}"

    return ", ".join(shown(dim[0]) if len(dim) == 1 else f"({', '.join(map(shown, dim))})" for dim in place)

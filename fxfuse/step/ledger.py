"""Follows the memory of a call through its graphs, of which it has several if Dynamo breaks it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fxfuse.internals.fakes import has_storage, tensors_in
from fxfuse.internals.tracing import size_hint
from fxfuse.ir.memory import Held, StepMemory, gathered
from fxfuse.step.account import Footprint

ACROSS_A_BREAK = "kept across a graph break"


class _Entry(NamedTuple):
    footprint: Footprint
    kept: list[Held]  # by Python, or by the backward of an earlier graph
    beside_bytes: int  # those, and all that earlier graphs saved


class Ledger:
    def __init__(self, given: Iterable[Tensor] | None = None) -> None:
        """If the tensors from before the call are `given`, any other that a graph reads counts too."""
        self._entries: list[_Entry] = []
        self._alive: dict[StorageWeakRef, Held] = {}
        self._given = None if given is None else {_storage(x) for x in _strided(list(given))}
        self._saved_bytes = self._forward_peak = self._backward_peak = 0

    @property
    def graphs(self) -> int:
        return len(self._entries)

    @property
    def peak_bytes(self) -> int:
        return max(self._forward_peak, self._backward_peak)

    def held_bytes(self) -> int:
        self._alive = {storage: row for storage, row in self._alive.items() if not storage.expired()}
        return self._saved_bytes + _total(self._alive.values())

    def enter(self, footprint: Footprint, inputs: Sequence[Any]) -> None:
        if self._given is not None:
            for tensor in (x for x in _strided(inputs) if _storage(x) not in self._given):
                self._alive.setdefault(_storage(tensor), _as_held(tensor))
        beside = self.held_bytes()
        self._entries.append(_Entry(footprint, list(self._alive.values()), beside))
        self._saved_bytes += _total(footprint.saved)
        self._forward_peak = max(self._forward_peak, beside + max(footprint.forward))
        if footprint.backward:  # the backward of each earlier graph runs beside this one's gradients
            earlier = self._backward_peak and self._backward_peak + _total(footprint.weight_gradients)
            self._backward_peak = max(earlier, beside + max(footprint.backward))

    def leave(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """The outputs may come from a rewritten graph, so their bytes are taken from the footprint."""
        read, rows = set(map(_storage, _strided(inputs))), list(self._entries[-1].footprint.results)
        for tensor in _strided(outputs):
            place = next((n for n, row in enumerate(rows) if row.shape == _shape(tensor)), None)
            row = _as_held(tensor) if place is None else replace(rows.pop(place), why=ACROSS_A_BREAK)
            if _storage(tensor) not in read:
                self._alive.setdefault(_storage(tensor), row)

    def memory(self) -> StepMemory:
        footprints = [entry.footprint for entry in self._entries]
        forward = [entry.beside_bytes + x for entry in self._entries for x in entry.footprint.forward]
        backward, gradients = list[int](), 0
        peaks = [(x.beside_bytes + max(x.footprint.forward), n, False) for n, x in enumerate(self._entries)]
        for number, (footprint, _, beside) in reversed(list(enumerate(self._entries))):
            if footprint.backward:
                backward += [beside + gradients + x for x in footprint.backward]
                peaks.append((beside + gradients + max(footprint.backward), number, True))
                gradients += _total(footprint.weight_gradients)
        peak, number, in_backward = max(peaks, key=lambda each: each[0])
        own, later = footprints[number], footprints[number + 1 :] if in_backward else []
        at_peak = itertools.chain(
            own.at_backward_peak if in_backward else own.at_forward_peak,
            self._entries[number].kept,
            *(x.saved for x in footprints[:number]),
            *(x.weight_gradients for x in later),
        )
        seconds, again = sum(x.seconds for x in footprints), sum(x.recomputing_seconds for x in footprints)
        return StepMemory(
            peak,
            self._entries[-1].beside_bytes + footprints[-1].saved_bytes if backward else 0,
            (*forward, *backward),
            len(forward) if backward else None,
            gathered(at_peak),
            gathered(row for x in footprints for row in x.recomputed),
            again / (seconds - again) if again else 0.0,
        )


def _total(rows: Iterable[Held]) -> int:
    return sum(row.total_bytes for row in rows)


def _as_held(tensor: Tensor) -> Held:
    dtype, size = str(tensor.dtype).removeprefix("torch."), size_hint(tensor.untyped_storage().nbytes())
    return Held(None, None, None, None, "eager code", _shape(tensor), dtype, size or 0, ACROSS_A_BREAK)


def _strided(tree: Any) -> list[Tensor]:
    return [x for x in tensors_in(tree) if has_storage(x)]


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _shape(tensor: Tensor) -> tuple[int | None, ...]:
    return tuple(map(size_hint, tensor.shape))

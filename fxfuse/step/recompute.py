"""Lowers a schedule's peak by dropping tensors and making them again, the cheapest first.

It descends on a soft maximum of the live bytes, so that a drop counts for every moment near the peak that it
relieves. A drop takes in the tensors that its own are made from, back to where keeping them is best.
"""

from __future__ import annotations

import functools
import heapq
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fxfuse.step.fusion import Kernel, Stored
from fxfuse.step.schedule import Buffer, Drop, Schedule

_SOFTNESS = 0.04  # of the peak: a moment that lies so far below it counts 1/e as much
_ROUND_SHARE = 0.05  # of the peak, the most that one round sets out to free
_LEAST_PROGRESS = 0.002  # of the peak: a round that frees less counts as a failure
_SMALL_SHARE = 8  # a tensor so many times smaller than the one to drop is kept
_LEAST_GAIN_SHARE = 16  # a move must free more than the heaviest wait over this
_MUST = 0  # the urgency of a value that cannot be kept
_MOST_SEEDS, _LONGEST_CHAIN, _MOST_FAILURES = 96, 120, 24
_RUNS_PER_ROUND = 2_000  # finding the moves takes about as long as scheduling so many
_MOST_RUNS_TRIED = 600_000  # the search's cap: it counts work, so that the same call gets the same plan


class _State(NamedTuple):
    """Of a value when some kernel is due."""

    can_keep: bool
    can_drop: bool
    kept: float  # the weight of holding it until then, if nothing else does
    freed: float  # the weight of its wait, which dropping it ends


class _Move(NamedTuple):
    gain: float  # in bytes of the soft peak
    seconds: float
    drop: Drop
    kept: frozenset[Stored]

    @property
    def worth(self) -> float:
        return self.gain / self.seconds


def leaner_schedules(schedule: Schedule, most_seconds: float = np.inf) -> Iterator[Schedule]:
    """From the given one on, each has a lower peak than the last."""
    yield schedule
    least, failed, failures, tried = schedule.peak_bytes, set[Drop](), 0, 0
    while failures < _MOST_FAILURES and tried < _MOST_RUNS_TRIED and least:
        softness = _SOFTNESS * schedule.peak_bytes
        moves = _Moves(schedule, softness, failed).best()
        if not moves:
            return
        for some in (moves, moves[:1]) if len(moves) > 1 else (moves,):
            trial = schedule.with_drops((*schedule.drops, *(move.drop for move in some)))
            tried += len(trial.runs) + _RUNS_PER_ROUND
            gain = _soft_peak(schedule, softness) - _soft_peak(trial, softness)
            if trial.is_sound and gain > sum(move.gain for move in some) / 8:
                schedule, failures = trial, 0 if gain > _LEAST_PROGRESS * least else failures + 1
                break
        else:
            failed.add(moves[0].drop)
            failures += 1
        if schedule.seconds > most_seconds:
            return
        if schedule.peak_bytes < least:
            least = schedule.peak_bytes
            yield schedule


def without_needless_drops(schedule: Schedule, most_bytes: int) -> Schedule:
    """A later drop often does the work of an earlier one."""
    drops = sorted(schedule.drops, key=lambda drop: -_seconds({x.maker for x in drop.values}))
    for drop in drops[: _MOST_RUNS_TRIED // 2 // len(schedule.runs)]:
        trial = schedule.with_drops(x for x in schedule.drops if x != drop)
        if trial.peak_bytes <= most_bytes and trial.seconds <= schedule.seconds and trial.is_sound:
            schedule = trial
    return schedule


def _seconds(kernels: set[Kernel | None]) -> float:
    return sum(sorted(kernel.cost.seconds for kernel in kernels if kernel))


def _soft_peak(schedule: Schedule, softness: float) -> float:
    return float(softness * np.logaddexp.reduce(schedule.live / softness))


class _Moves:
    def __init__(self, schedule: Schedule, softness: float, failed: set[Drop]) -> None:
        self._schedule, self._failed = schedule, failed
        weights = np.exp((schedule.live - _soft_peak(schedule, softness)) / softness)
        self._before: list[float] = [0.0, *np.cumsum(weights).tolist()]
        self._state = functools.cache(self._state_at)

    def best(self) -> list[_Move]:
        """The most worthwhile one, and others nearly as good that touch other tensors."""
        seeds = heapq.nlargest(_MOST_SEEDS, self._gaps(), key=lambda gap: gap[0])
        least_gain = seeds[0][0] / _LEAST_GAIN_SHARE if seeds else 0.0
        found = (self._best_from(x, due, flag, least_gain) for _, x, due in seeds for flag in (True, False))
        chosen, dropped, touched = list[_Move](), set[Stored](), set[Stored]()
        gain, enough = 0.0, _ROUND_SHARE * self._schedule.peak_bytes
        for move in sorted(filter(None, found), key=lambda move: -move.worth):
            if chosen and (2 * move.worth < chosen[0].worth or gain > enough):
                break
            if touched.isdisjoint(move.drop.values) and dropped.isdisjoint(move.kept):
                chosen.append(move)
                dropped |= move.drop.values
                touched |= move.drop.values | move.kept
                gain += move.gain
        return chosen

    def _weight(self, buffer: Buffer, after: int, due: int) -> float:
        """Of holding it from a moment until a kernel is due."""
        return buffer.value.bytes * max(self._before[self._schedule.starts[due]] - self._before[after + 1], 0)

    def _gaps(self) -> Iterator[tuple[float, Stored, int]]:
        """Where a buffer waits, with the number of the kernel that it waits for."""
        for buffer in self._schedule.all_buffers():
            maker = buffer.value.maker
            if maker and maker.is_repeatable and not buffer.is_output:
                for after, run in zip((buffer.first, *(run.moment for run in buffer.uses)), buffer.uses):
                    if (weight := self._weight(buffer, after, run.due)) > 0:
                        yield weight, buffer.value, run.due

    def _state_at(self, value: Stored, due: int) -> _State:
        schedule, start = self._schedule, self._schedule.step.backward_starts
        buffer = next((x for x in schedule.buffers[value] if x.due <= due < x.dropped_before), None)
        can_drop = value.maker is not None and value.maker.is_repeatable
        if buffer is None or (buffer.due < start <= due and not value.may_be_saved):
            return _State(False, can_drop, 0.0, 0.0)
        waits = not buffer.is_output and buffer.last >= schedule.starts[due]
        after = max((run.moment for run in buffer.uses if run.due < due), default=buffer.first)
        freed = self._weight(buffer, after, due) if waits else 0.0
        return _State(True, can_drop and buffer.due < due, self._weight(buffer, buffer.last, due), freed)

    def _best_from(self, seed: Stored, due: int, is_dead_first: bool, least_gain: float) -> _Move | None:
        """Takes in one more operand at a time: the latest, or first those that nothing else keeps."""
        best, gain, seconds = None, 0.0, 0.0
        dropped, kept, kernels, serials = set[Stored](), set[Stored](), set[Kernel](), itertools.count()
        pending = [(_MUST, 0, next(serials), seed)]
        while pending and len(dropped) < _LONGEST_CHAIN:
            value = heapq.heappop(pending)[-1]
            assert value.maker is not None
            state = self._state(value, due)
            gain += state.freed + state.kept * (value in kept)
            seconds += value.maker.cost.seconds * (value.maker not in kernels)
            dropped.add(value)
            kept.discard(value)
            kernels.add(value.maker)
            for source in (x for x in value.maker.reads if x not in dropped and x not in kept):
                state = self._state(source, due)
                if not (state.can_keep or state.can_drop):
                    return best
                kept.add(source)
                gain -= state.kept
                if state.can_drop and (not state.can_keep or _SMALL_SHARE * source.bytes > seed.bytes):
                    assert source.maker is not None
                    urgency = 1 + (not (is_dead_first and state.kept)) if state.can_keep else _MUST
                    heapq.heappush(pending, (urgency, -source.maker.number, next(serials), source))
            is_whole = not pending or pending[0][0] != _MUST
            is_better = is_whole and gain > least_gain and (best is None or gain > best.worth * seconds)
            if is_better and (drop := Drop(due, frozenset(dropped))) not in self._failed:
                best = _Move(gain, seconds, drop, frozenset(kept))
        return best

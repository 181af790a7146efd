"""Weighs new code against the code as written, and says why it won or lost."""

from __future__ import annotations

from dataclasses import dataclass

from fxfuse.planner.blocks import CPU_BLOCK_BYTES, block_bytes
from fxfuse.planner.cost import Cost
from fxfuse.planner.machine import Machine
from fxfuse.units import MIB, in_bytes, in_seconds

_LEAST_GAIN, _LEAST_GAIN_SECONDS = 0.2, 20e-6  # a smaller one is within the model's error
_MOST_ERROR = 3  # an estimate is rarely off by a larger factor
WORTH_SAVING_AT_NO_COST = 32 * MIB
WORTH_SOME_TIME, _MOST_SLOWDOWN = 64 * MIB, 1.5
_SAVED_SHARE = 8  # what is saved adds up over layers, so it may grow only by this fraction of a block


def are_close(first: Cost, second: Cost) -> bool:
    """Whether only a timing can tell which is faster."""
    least, most = sorted((first.seconds, second.seconds))
    return _LEAST_GAIN_SECONDS < most < _MOST_ERROR * least


@dataclass(frozen=True)
class Trade:
    before: Cost
    after: Cost
    machine: Machine

    @property
    def _memory(self) -> tuple[tuple[int, int], ...]:
        """What is held at the peak and what is saved for the backward, each before and after."""
        before, after = self.before, self.after
        return (before.scratch_bytes, after.scratch_bytes), (before.saved_bytes, after.saved_bytes)

    @property
    def freed_bytes(self) -> int:
        return max(before - after for before, after in self._memory)

    @property
    def raises_the_peak(self) -> bool:
        # Code may hold one more block. A GPU's is so large that it must be earned.
        block, is_far_faster = block_bytes(self.machine.on_gpu), 2 * self.after.seconds <= self.before.seconds
        allowed = block if is_far_faster else CPU_BLOCK_BYTES, block // _SAVED_SHARE
        return any(after > before + room for (before, after), room in zip(self._memory, allowed))

    @property
    def is_faster(self) -> bool:
        gain = self.before.seconds - self.after.seconds
        return gain >= max(_LEAST_GAIN * self.before.seconds, _LEAST_GAIN_SECONDS)

    @property
    def is_close(self) -> bool:
        return are_close(self.before, self.after) and not self.raises_the_peak

    def _halves_memory(self, least_bytes: int) -> bool:
        return any(before >= max(2 * after, after + least_bytes) for before, after in self._memory)

    def pays(self, prefer: str) -> bool:
        if self.raises_the_peak:
            return False
        if self.after.seconds <= self.before.seconds:
            return self.is_faster or self._halves_memory(WORTH_SAVING_AT_NO_COST)
        is_affordable = self.after.seconds <= _MOST_SLOWDOWN * self.before.seconds
        return prefer == "memory" and is_affordable and self._halves_memory(WORTH_SOME_TIME)

    @property
    def is_worth_telling(self) -> bool:
        """For a rule whose declines are too common to list them all."""
        return self.freed_bytes >= WORTH_SOME_TIME or (self.is_faster and self.raises_the_peak)

    def why_declined(self) -> str:
        option = 'prefer="memory"' if self.pays("memory") else "force=True"
        if self.raises_the_peak:
            added = max(after - before for before, after in self._memory)
            return f"it would hold {in_bytes(added)} more, for {self._times}; {option} applies it"
        freed = in_bytes(self.freed_bytes) if self.freed_bytes > 0 else "no memory"
        return f"no clear gain at these sizes: it would free {freed}, for {self._times}; {option} applies it"

    def price(self) -> str | None:
        if self.after.seconds <= self.before.seconds or self.freed_bytes <= 0:
            return None
        return f"it frees {in_bytes(self.freed_bytes)} at a price in time: {self._times}"

    @property
    def _times(self) -> str:
        after, before = in_seconds(self.after.seconds), in_seconds(self.before.seconds)
        return f"an estimated {after} against {before} as written"

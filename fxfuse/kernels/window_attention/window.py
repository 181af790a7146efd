"""Which keys each query sees."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Window(NamedTuple):
    """Query i sees every `dilation`-th key from `i + first` to `i + last` that exists and is not padding."""

    queries: int
    keys: int
    first: int
    last: int
    dilation: int
    padding: Tensor | None  # [B, H, S, 1]

    @staticmethod
    def of(
        queries: int, keys: int, left: int, right: int, dilation: int, shift: int, padding: Tensor | None
    ) -> Window:
        """Trims the offsets that no query can use, so that all numbers are about as small as the lengths."""
        left = min(left, (shift + queries - 1) // dilation)
        right = min(right, (keys - 1 - shift) // dilation)
        first, last = shift - dilation * left, shift + dilation * right
        if first > last:
            first = last = keys  # out of every query's reach
        return Window(queries, keys, first, last, dilation if first < last else 1, padding)

    @property
    def width(self) -> int:
        return (self.last - self.first) // self.dilation + 1

    @property
    def reach_from_the_end(self) -> tuple[int, int]:
        """Left and right, with the last query's window centred on the last key."""
        centre = self.keys - self.queries
        return centre - self.first, self.last - centre

    @property
    def is_causal(self) -> bool:
        """Whether query i sees the keys up to i, and all of them."""
        is_whole = self.padding is None and self.dilation == 1 and self.first == 1 - self.queries
        return is_whole and self.last == 0

    @property
    def may_be_blind(self) -> bool:
        """False only if every query sees a key."""
        misses_an_end = self.last < 0 or self.queries + self.first > self.keys
        return self.padding is not None or misses_an_end or self.dilation > self.keys

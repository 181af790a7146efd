"""Keeps short the walks that may meet one element on many paths, as in `keep & keep.roll(1)` in a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from fxfuse.ir.terms import Element
from fxfuse.passes.prove.facts import Facts

Walk = TypeVar("Walk", bound=Callable[..., Any])
_MOST_VISITS = 1000  # from one start, by all walks together
_MOST_NESTED = 96


class Memo:
    """What one reader's walks have found."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self._visits, self._nested, self._has_given_up = facts, 0, 0, False
        self._known: dict[Hashable, Any] = {}

    def give_up(self) -> None:
        """No walk of this reader looks any further."""
        self._has_given_up = self._facts.gave_up = True

    def recall(self, walk: Callable[..., Any], owner: Any, element: Element, depth: int) -> Any:
        key = walk, element, depth
        if key in self._known:
            return self._known[key]
        self._visits = self._visits + 1 if self._nested else 0
        if self._visits > _MOST_VISITS or self._nested > _MOST_NESTED:
            self.give_up()
        if self._has_given_up:
            return walk(owner, element, 0)
        self._nested += 1
        try:
            found = self._known[key] = walk(owner, element, depth)
        finally:
            self._nested -= 1
        return found


def remembered(walk: Walk) -> Walk:
    """For `walk(owner, term, depth=most)`, whose owner has a `memo`. At depth 0 it must go no further."""
    (most,) = walk.__defaults__ or ()

    @functools.wraps(walk)
    def recalling(owner: Any, term: Any, depth: int = most) -> Any:
        if isinstance(term, Element) and depth > 0:
            return owner.memo.recall(walk, owner, term, depth)
        return walk(owner, term, max(depth, 0))

    return cast(Walk, recalling)

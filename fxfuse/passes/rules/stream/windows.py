"""The part of a tensor that one block needs, and the parts of the operands that it is made from."""

from __future__ import annotations

from collections.abc import Sequence

from fxfuse.ir.cuts import Cut, Window
from fxfuse.ir.sizes import Size, product, quotient, tidy
from fxfuse.passes.rules.stream.signatures import Form, Signature
from fxfuse.passes.rules.stream.versions import Version


class Straddles(Exception):
    """A reshape merged several dims into the factor that is cut. Each has an `inner` and a size in it."""

    def __init__(self, factors: list[tuple[Size, Size]]) -> None:
        self.factors = factors


def operand_windows(version: Version, signature: Signature, window: Window) -> list[Window | None] | None:
    """None if the op cannot make that window alone. An entry is None for an operand that is not needed."""
    if signature.form in (Form.RESHAPE, Form.REPEAT):
        shape, found = version.value.shape, window
        if signature.form is Form.REPEAT:
            if (spread := spread_windows(signature, window)) is None:
                return None
            shape, found = signature.spread[0], spread[0]
        old = _reshaped(found, shape, version.operands[-1].value.shape)
        return None if old is None else [*[None] * (len(version.operands) - 1), old]
    if any(cut.dim in signature.whole for cut in window):
        return None
    if signature.shift:
        (dim, start), size = signature.shift, version.operands[0].value.shape[signature.shift[0]]
        if size != signature.sizes[dim]:
            if any(cut.dim == dim and cut.size != signature.sizes[dim] for cut in window):
                return None
            shifted = (
                x._replace(size=size, offset=tidy(x.offset + start)) if x.dim == dim else x for x in window
            )
            window = frozenset(shifted)
    windows = [
        None
        if labels is None
        else frozenset(
            cut._replace(dim=dim) for dim, label in enumerate(labels) for cut in window if cut.dim == label
        )
        for labels in signature.operands
    ]
    for slot, _ in signature.counters:
        windows[slot] = None
    return windows


def spread_windows(signature: Signature, window: Window) -> tuple[Window, Window] | None:
    """A repeat's, before and after its broadcast."""
    before, after = signature.spread
    spread = _reshaped(window, signature.sizes, after)
    return None if spread is None else (frozenset(cut for cut in spread if before[cut.dim] != 1), spread)


def _reshaped(window: Window, shape: Sequence[Size], old: Sequence[Size]) -> Window | None:
    cuts = frozenset(filter(None, (_moved(cut, shape, old) for cut in window)))
    return cuts if len(cuts) == len(window) else None


def _moved(cut: Cut, shape: Sequence[Size], old: Sequence[Size]) -> Cut | None:
    step, factors = tidy(cut.inner * product(shape[cut.dim + 1 :])), []
    for dim, size in enumerate(old):
        stride = product(old[dim + 1 :])
        inner = quotient(step, stride)
        if inner is not None and quotient(size, tidy(inner * cut.size)) is not None:
            return cut._replace(dim=dim, inner=inner)
        within = quotient(stride, step)
        if size != 1 and within is not None and quotient(cut.size, tidy(within * size)) is not None:
            factors.append((within, size))
    if factors:
        raise Straddles(factors)
    return None


def are_apart(window: Window) -> bool:
    """Whether the cuts of each dim are of different factors."""

    def lies_outside(outer: Cut, inner: Cut) -> bool:
        return quotient(outer.inner, tidy(inner.inner * inner.size)) is not None

    pairs = ((x, y) for x in window for y in window if x.dim == y.dim and x.axis < y.axis)
    return all(lies_outside(x, y) or lies_outside(y, x) for x, y in pairs)

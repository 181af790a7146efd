"""Integer functions of loop variables: which element of a tensor is meant."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fxfuse.ir.sizes import Size, never_negative, probed, quotient, tidy

Bounds = tuple[Size, Size]
_MOST_ATOMS = 256


class Formula:
    """Prints as mathematics."""

    __slots__ = ()

    def __str__(self) -> str:
        from fxfuse.ir.text import Printer  # it imports every kind of formula

        return Printer().text(self)


class Axis:
    """A loop variable in `range(size)`.

    A reshape may split it into an outer and an inner part. Every index that holds it then holds the parts,
    so take sets of axes, and compare indices, only after the last lifting step.
    """

    _serials = itertools.count()

    def __init__(self, size: Size) -> None:
        self.size = tidy(size)
        self.parts: tuple[Axis, Axis] | None = None
        self.serial = next(self._serials)

    def __repr__(self) -> str:
        return f"a{self.serial}<{self.size}"

    def leaves(self) -> tuple[Axis, ...]:
        """The unsplit axes that this one now consists of, outermost first."""
        return (*self.parts[0].leaves(), *self.parts[1].leaves()) if self.parts else (self,)


@dataclass(frozen=True)
class Quotient:
    inner: Index
    divisor: Size


@dataclass(frozen=True)
class Remainder:
    inner: Index
    divisor: Size


@dataclass(frozen=True)
class Extreme:
    """The larger or the smaller of two indices. Clamps and absolute values are made of these."""

    largest: bool
    first: Index
    second: Index


Atom = Axis | Quotient | Remainder | Extreme


class Index(Formula):
    """A constant plus multiples of atoms, as in `4 * i + j // 2 - 1`.

    Splitting an axis changes how an index is spelled, but not which function it is. So its hash comes from
    the function alone, and an index in a set or a dict is still found after a split.
    """

    __slots__ = ("_atoms", "_axes", "_constant", "_origin", "_terms")

    def __init__(self, constant: Size = 0, terms: Mapping[Atom, Size] | None = None) -> None:
        self._constant = tidy(constant)
        self._terms = {atom: times for atom, raw in (terms or {}).items() if (times := tidy(raw)) != 0}
        self._axes = tuple(dict.fromkeys(axis for atom in self._terms for axis in _axes_of(atom)))
        self._atoms: int = sum(1 + sum(part._atoms for part in _parts_of(atom)) for atom in self._terms)
        self._origin: int | None = None

    @staticmethod
    def over(size: Size) -> Index:
        """A new loop over `range(size)`."""
        return Index() if size == 1 else Index.of(Axis(size))

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(0, {atom: 1})

    def _current(self) -> Index:
        while any(axis.parts for axis in self._axes):
            parts = {a: Index(0, {a.parts[0]: a.parts[1].size, a.parts[1]: 1}) for a in self._axes if a.parts}
            new = _substitute(self._constant, self._terms, parts)
            self._constant, self._terms, self._axes = new._constant, new._terms, new._axes
        return self

    @property
    def constant(self) -> Size:
        return self._current()._constant

    @property
    def terms(self) -> Mapping[Atom, Size]:
        return self._current()._terms

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self._current()._axes

    @property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    @property
    def is_unwieldy(self) -> bool:
        """Too large to work with. Each `abs`, or reshape of a transpose, may double an index."""
        return self._atoms > _MOST_ATOMS

    def lone_atom(self) -> Atom | None:
        """The atom that this index is, with no multiple and no constant."""
        if len(self.terms) == 1 and self.constant == 0 and 1 in self.terms.values():
            return next(iter(self.terms))
        return None

    def __add__(self, other: Index | Size) -> Index:
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, times in other.terms.items():
            terms[atom] = terms.get(atom, 0) + times
        return _recombined(Index(self.constant + other.constant, terms))

    def __mul__(self, times: Size) -> Index:
        return Index(self.constant * times, {atom: own * times for atom, own in self.terms.items()})

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | Size) -> Index:
        return self + other * -1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.at_origin())

    def at_origin(self) -> int:
        """Its value where every axis is 0."""
        if self._origin is None:
            terms = ((atom, times) for atom, times in self._terms.items() if not isinstance(atom, Axis))
            self._origin = probed(self._constant) + sum(probed(n) * _at_origin(atom) for atom, n in terms)
        return self._origin

    def __repr__(self) -> str:
        return " + ".join([*(f"{times}*{atom}" for atom, times in self.terms.items()), str(self.constant)])

    def substitute(self, values: Mapping[Axis, Index]) -> Index:
        return _substitute(self.constant, self.terms, values)

    def bounds(self) -> Bounds | None:
        """A least and a greatest value over the whole range of the axes, perhaps not reached."""
        low = high = self.constant
        for atom, times in self.terms.items():
            ends = _bounds_of(atom)
            if ends is None or not (never_negative(times) or never_negative(-times)):
                return None
            least, most = ends if never_negative(times) else ends[::-1]
            low, high = low + times * least, high + times * most
        return tidy(low), tidy(high)

    def never_negative(self) -> bool:
        ends = self.bounds()
        return ends is not None and never_negative(ends[0])

    def within(self, size: Size) -> bool:
        return self.never_negative() and (-self + size - 1).never_negative()

    def divmod(self, divisor: Size) -> tuple[Index, Index]:
        """Floor division by a positive size. Splits an axis where that keeps both results affine."""
        if divisor == 1:
            return self, Index()
        exact = {a: q for a, times in self.terms.items() if (q := quotient(times, divisor)) is not None}
        carried = _floor(self.constant, divisor)
        whole = Index(carried, exact)
        rest = self - whole * divisor
        for carry in (0, -1, 1):
            if (rest - carry * divisor).within(divisor):
                return whole + carry, rest - carry * divisor
        # A stride of one more than a row walks down a diagonal.
        down = Index(0, {atom: 1 for atom, times in rest.terms.items() if tidy(times - divisor) == 1})
        if down.terms and (rest - down * divisor).within(divisor):
            return whole + down, rest - down * divisor
        for atom, times in rest.terms.items():
            if isinstance(atom, Axis) and _split(atom, quotient(divisor, times)):
                return self.divmod(divisor)
        for atom, times in rest.terms.items():  # `(x % n + 1) % n` is `(x + 1) % n`, as in a loop of rolls
            if isinstance(atom, Remainder) and atom.divisor == divisor:
                laps, remainder = (rest + (atom.inner - Index.of(atom)) * times).divmod(divisor)
                return whole + laps - Index.of(Quotient(atom.inner, divisor)) * times, remainder
        return whole + Index.of(Quotient(rest, divisor)), Index.of(Remainder(rest, divisor))


def extreme(largest: bool, first: Index, second: Index) -> Index:
    if (first - second).never_negative():
        return first if largest else second
    if (second - first).never_negative():
        return second if largest else first
    return Index.of(Extreme(largest, first, second))


def flat_position(index: Iterable[Index], shape: Iterable[Size]) -> Index:
    position = Index()
    for entry, size in zip(index, shape, strict=True):
        position = position * size + entry
    return position


def unflatten(position: Index, shape: tuple[Size, ...]) -> tuple[Index, ...]:
    entries = []
    for size in shape[:0:-1]:
        position, entry = position.divmod(size)
        entries.append(entry)
    return (position, *reversed(entries))[: len(shape)]


def radix_axes(index: Index) -> tuple[Axis, ...] | None:
    """The axes, outermost first, if the index is a slice that is then unflattened."""
    remaining = {axis: times for axis, times in index.terms.items() if isinstance(axis, Axis)}
    if len(remaining) != len(index.terms) or not all(never_negative(t) for t in remaining.values()):
        return None
    outer_of = {times: axis for axis, times in remaining.items()}
    for axis in remaining:
        chain = [axis]
        while (outer := outer_of.get(tidy(remaining[chain[-1]] * chain[-1].size))) and outer not in chain:
            chain.append(outer)
        if len(chain) == len(remaining):
            return tuple(reversed(chain))
    return None if remaining else ()


def axes_in(indices: Iterable[Index]) -> tuple[Axis, ...]:
    """Every axis of these indices once, outermost first."""
    return tuple(dict.fromkeys(axis for index in indices for axis in radix_axes(index) or index.axes))


def bind(loops: Iterable[Index], positions: Iterable[Index]) -> dict[Axis, Index]:
    """What the axes of each loop are when that loop is at the given position."""
    values: dict[Axis, Index] = {}
    for loop, position in zip(loops, positions, strict=True):
        axes = axes_in([loop])
        values.update(zip(axes, unflatten(position, tuple(axis.size for axis in axes))))
    return values


def _split(axis: Axis, inner: Size | None) -> bool:
    if inner is None or inner == 1 or not never_negative(inner):
        return False
    outer = quotient(axis.size, inner)
    if outer is None or outer == 1:
        return False
    axis.parts = Axis(outer), Axis(inner)
    return True


def _floor(size: Size, divisor: Size) -> Size:
    """A multiple of the divisor to take out of `size`."""
    if isinstance(size, int):
        return size // divisor if isinstance(divisor, int) else 0
    return sum(quotient(tidy(term), divisor) or 0 for term in size.as_ordered_terms())


def _recombined(index: Index) -> Index:
    """Undoes a division whose quotient and remainder are put together again."""
    for atom, times in index.terms.items():
        if isinstance(atom, Remainder):
            partner = Quotient(atom.inner, atom.divisor)
            if index.terms.get(partner) == tidy(times * atom.divisor):
                others = {a: t for a, t in index.terms.items() if a not in (atom, partner)}
                return Index(index.constant, others) + atom.inner * times
    return index


def _parts_of(atom: Atom) -> tuple[Index, ...]:
    if isinstance(atom, Axis):
        return ()
    return (atom.first, atom.second) if isinstance(atom, Extreme) else (atom.inner,)


def _axes_of(atom: Atom) -> tuple[Axis, ...]:
    return (
        (atom,) if isinstance(atom, Axis) else tuple(axis for part in _parts_of(atom) for axis in part.axes)
    )


def _substitute(constant: Size, terms: Mapping[Atom, Size], values: Mapping[Axis, Index]) -> Index:
    total = Index(constant)
    for atom, times in terms.items():
        if isinstance(atom, Axis):
            new = values[atom] if atom in values else Index.of(atom)
        elif isinstance(atom, Extreme):
            new = extreme(atom.largest, atom.first.substitute(values), atom.second.substitute(values))
        else:
            new = atom.inner.substitute(values).divmod(atom.divisor)[isinstance(atom, Remainder)]
        total += new * times
    return total


def _bounds_of(atom: Atom) -> Bounds | None:
    if isinstance(atom, Axis):
        return 0, atom.size - 1
    if isinstance(atom, Remainder):
        return 0, atom.divisor - 1
    if isinstance(atom, Quotient):
        ends = atom.inner.bounds()
        if ends is None or not all(isinstance(size, int) for size in (*ends, atom.divisor)):
            return None
        return ends[0] // atom.divisor, ends[1] // atom.divisor
    first, second = atom.first.bounds(), atom.second.bounds()
    if first is None or second is None:
        return None
    sign = 1 if atom.largest else -1
    # Either operand bounds a maximum from below; from above it takes the larger of the two.
    safe, open_ = (0, 1) if atom.largest else (1, 0)
    near = first[safe] if never_negative(sign * (first[safe] - second[safe])) else second[safe]
    for far, other in ((first[open_], second[open_]), (second[open_], first[open_])):
        if never_negative(sign * (far - other)):
            return (near, far) if atom.largest else (far, near)
    return None


def _at_origin(atom: Quotient | Remainder | Extreme) -> int:
    if isinstance(atom, Extreme):
        return (max if atom.largest else min)(atom.first.at_origin(), atom.second.at_origin())
    return divmod(atom.inner.at_origin(), probed(atom.divisor) or 1)[isinstance(atom, Remainder)]

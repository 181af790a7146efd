"""Writes indices, conditions and terms as formulas, such as `sum(l < 16: q[i, l] * k[j, l])`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import Any

from fxfuse.ir.conditions import AllOf, AnyOf, Flag, NotNegative
from fxfuse.ir.index import Axis, Extreme, Index, Quotient, Remainder, axes_in
from fxfuse.ir.terms import AlongAxis, Choice, Element, Gathered, Joined, Number, Pointwise, Position, Reduce
from fxfuse.ir.values import Op, Value

_LETTERS = "ijklmnprstuabcdefgh"
_MOST_PIECES = 3
_SIGNS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==",
    "ne": "!=", "and": "&", "or": "|", "xor": "^", "floor_divide": "//", "remainder": "%",
}  # fmt: skip
_SHOWN_BY_THE_LOOPS = ("dim", "keepdim", "normalized_shape", "num_groups", "reduction")


class Printer:
    """Axes get letters in the order in which they appear, other than those `taken` by tensors."""

    def __init__(
        self, name_of: Callable[[Value], str] = lambda x: str(x.node or x.op), taken: Collection[str] = ()
    ) -> None:
        self._name_of = name_of
        letters = itertools.chain(_LETTERS, (f"i{n}" for n in itertools.count()))
        self._unused = (letter for letter in letters if letter not in taken)
        self._letters: dict[Axis, str] = {}

    def text(self, part: Any) -> str:
        match part:
            case Axis():
                return self._letters.get(part) or self._letters.setdefault(part, next(self._unused))
            case Index():
                return self._index(part)
            case Quotient(inner, divisor) | Remainder(inner, divisor):
                sign = "//" if isinstance(part, Quotient) else "%"
                return f"{self._operand(inner)} {sign} {self._operand(divisor)}"
            case Extreme(largest, first, second):
                return f"{'max' if largest else 'min'}({self._listed((first, second))})"
            case NotNegative(index):
                return self._comparison(index)
            case Flag(element, wanted):
                return "not " * (not wanted) + self.text(element)
            case AllOf(parts) | AnyOf(parts):
                every = isinstance(part, AllOf)
                texts = (
                    f"({self.text(x)})" if isinstance(x, (AllOf, AnyOf)) else self.text(x) for x in parts
                )
                return (" and " if every else " or ").join(texts) or str(every)
            case Element(value, index) | Gathered(value, index):
                return self._name_of(value) + (f"[{self._listed(index)}]" if index else "")
            case Number(value) | Position(value):
                return self.text(value)
            case Pointwise():
                return self._pointwise(part)
            case Reduce(name="sum", axes=()):
                return self.text(part.body)
            case Reduce():
                return self._over(part.name, part.loops, [part.body], part.op)
            case AlongAxis():
                named = [f"{name}={self.text(x)}" for name, x in zip(part.op.tensor_names, part.operands)][1:]
                row = self._over(part.name, part.loops, [part.operands[0], *named], part.op)
                return f"{row}[{self._listed(part.position)}]" if part.position else row
            case Choice(condition, then, otherwise):
                return f"{self._operand(then)} if {self.text(condition)} else {self.text(otherwise)}"
            case Joined():
                return self._joined(part)
        return str(part)

    def _ranges(self, axes: Iterable[Axis]) -> str:
        return ", ".join(f"{self.text(axis)} < {axis.size}" for axis in axes)

    def _listed(self, parts: Iterable[Any]) -> str:
        return ", ".join(map(self.text, parts))

    def _operand(self, part: Any) -> str:
        """In brackets, if it has an operator outside any of its own."""
        text = self.text(part)
        depths = itertools.accumulate((letter in "([") - (letter in ")]") for letter in text)
        return f"({text})" if any(x == " " and not depth for x, depth in zip(text, depths)) else text

    def _index(self, index: Index) -> str:
        alone = index.lone_atom()
        if alone is not None:
            return self.text(alone)
        terms = [
            {1: "", -1: "-"}.get(times, f"{self._operand(times)}*") + self._operand(atom)
            for atom, times in index.terms.items()
        ]
        terms += [str(index.constant)] * (index.constant != 0 or not terms)
        return " + ".join(terms).replace("+ -", "- ")

    def _comparison(self, index: Index) -> str:
        """Each side has only what is positive, as in `j + 3 >= i`."""
        smaller = Index(
            -index.constant if str(index.constant).startswith("-") else 0,
            {atom: -times for atom, times in index.terms.items() if str(times).startswith("-")},
        )
        return f"{self.text(index + smaller)} >= {self.text(smaller)}"

    def _pointwise(self, term: Pointwise) -> str:
        if term.name in _SIGNS:
            return f" {_SIGNS[term.name]} ".join(map(self._operand, term.operands))
        first = term.operands[0]
        is_literal = isinstance(first, Number) and (
            term.dtype.is_floating_point or str(first.value) in ("0", "1")
        )
        if term.name == "cast" and is_literal:
            return self.text(first)
        name = str(term.dtype).removeprefix("torch.") if term.name == "cast" else term.name
        return f"{name}({self._listed((*term.operands, *_options(term.op)))})"

    def _over(self, name: str, loops: Iterable[Index], operands: Iterable[Any], op: Op | None) -> str:
        return f"{name}({self._ranges(axes_in(loops))}: {self._listed((*operands, *_options(op)))})"

    def _joined(self, term: Joined) -> str:
        shown = term.pieces[:_MOST_PIECES]
        reads = [self.text(piece.at(term.position - piece.start)) for piece in shown]
        cases = [f"{x} if {self.text(term.position)} < {p.start + p.size}" for x, p in zip(reads, shown)]
        return " else ".join([*cases[:-1], reads[-1]] if shown == term.pieces else [*cases, "..."])


def _options(op: Op | None) -> list[str]:
    """The scalar arguments that are not at their defaults. Comparing their text guards no symbol."""
    if op is None:
        return []
    given = {name: x for name, x in op.args.items() if not isinstance(x, (Value, list, tuple, type(None)))}
    changed = (name for name, x in given.items() if repr(x) != repr(op.defaults[name]))
    return [f"{name}={op[name]!r}" for name in changed if name not in _SHOWN_BY_THE_LOOPS]

"""One sweep from a stream's results back to its inputs, which gives each tensor its window."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from fxfuse.ir.cuts import WHOLE, Window
from fxfuse.ir.sizes import Size
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.reductions import is_reduced, labels_as_inputs, whole_operands
from fxfuse.passes.rules.stream.signatures import Form
from fxfuse.passes.rules.stream.versions import Version
from fxfuse.passes.rules.stream.windows import Straddles, are_apart, operand_windows

_MOST_PIECES = 600


class Piece(NamedTuple):
    """What one block holds of a tensor. A tensor that two readers cut differently has two."""

    version: Version
    window: Window


class Body:
    """All that a block computes. What it cannot make by the block, or need not, is an input."""

    def __init__(
        self,
        graph: Graph,
        inside: Collection[Version],
        results: Mapping[Version, Window],
        lengths: tuple[Size, ...],
        returned: Collection[Version],
    ) -> None:
        """`returned` are the results that are large themselves, and go to the caller alone."""
        self.returned = returned
        is_compiled_whole = graph.for_inductor and graph.sweep.editor.is_outermost
        self.returned_apart = {x for x in returned if is_compiled_whole and graph.trains(x)}
        self.graph, self.results, self.lengths, self._inside = graph, dict(results), lengths, inside
        self.made: dict[Piece, list[Piece | None]] = {}  # with its operands, which come before it
        self.narrowed: dict[Piece, int] = {}  # the dim along which each is taken from its one operand
        self.inputs: dict[Piece, None] = {}
        self.whole_inputs: dict[Version, None] = {}  # for the code after the loop
        self.finer: list[tuple[Size, Size]] = []  # the factors into which a reshape splits an axis
        self.is_sound = all(self._make(Piece(*result)) for result in self.results.items())
        self.is_sound &= len(self.made) <= _MOST_PIECES

    def read_versions(self) -> list[Version]:
        return list(dict.fromkeys([*(piece.version for piece in self.inputs), *self.whole_inputs]))

    def inner_versions(self) -> set[Version]:
        """Those that it makes for its own use."""
        return {x.version for operands in self.made.values() for x in operands if x and x in self.made}

    def _make(self, piece: Piece) -> bool:
        if piece in self.made:
            return True
        version, signature = piece.version, self.graph.signature(piece.version)
        if signature is None or not are_apart(piece.window) or len(self.made) > _MOST_PIECES:
            return False
        try:
            windows = operand_windows(version, signature, piece.window)
        except Straddles as straddles:
            self.finer += straddles.factors
            return False
        if windows is None:
            return self._narrow(piece)
        reduces = signature.form is Form.CALL and is_reduced(version, piece.window)
        pinned = labels_as_inputs(version) if reduces else ()
        for slot in whole_operands(version) if reduces else ():
            self.whole_inputs[version.operands[slot]] = None
            windows[slot] = windows[slot] if slot in pinned else None
        operands = [None if x is None else Piece(operand, x) for operand, x in zip(version.operands, windows)]
        for slot, operand in enumerate(operands):
            if operand and (slot in pinned or not (self._is_worth_making(operand) and self._make(operand))):
                self.inputs[operand] = None
        self.made[piece] = operands
        return True

    def _narrow(self, piece: Piece) -> bool:
        """A diagonal needs a square, which a softmax cannot make. It can make the rows that hold it."""
        for cut in sorted(piece.window, key=lambda x: x[:2]):
            wider = Piece(piece.version, piece.window - {cut})
            is_alone = all(x.dim != cut.dim for x in wider.window)
            if is_alone and any(x.axis == cut.axis for x in wider.window) and self._make(wider):
                self.made[piece], self.narrowed[piece] = [wider], cut.dim
                return True
        return False

    def _is_worth_making(self, piece: Piece) -> bool:
        graph, version = self.graph, piece.version
        if piece in self.inputs or not graph.may_be_inside(version):
            return False
        if not version.is_view:
            return version in self._inside and piece.window != WHOLE
        # Of a tensor from outside, a slice is less to read, and a broadcast would be more.
        source = version.operands[0]
        is_broadcast = graph.count(version) > graph.count(version.base)
        is_as_large = piece.window != WHOLE and graph.count(version) == graph.count(source)
        return is_broadcast or is_as_large or (version.base in self._inside and piece.window != WHOLE)

"""A graph with no writes in it: each write makes a new version of its tensor, and of every view of that."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from fxfuse.internals.symbols import size_of
from fxfuse.ir.values import Op, Value
from fxfuse.passes.flow.flow import Flow


@dataclass(eq=False, repr=False)
class Version:
    """What a value holds from `time` on. With no `op`, code that the graph does not show put it there.

    Where `part` is set, `op` wrote through that view, and the operands are the value before and the new part.
    """

    value: Value
    op: Op | None
    time: int
    operands: tuple[Version, ...] = ()
    is_view: bool = False
    part: Value | None = None
    users: list[Version] = field(default_factory=list)
    other_readers: list[Op] = field(default_factory=list)  # ops that give no tensor, such as the graph's end
    absorbed: Op | None = None  # a `log_softmax` that `op` alone reads, and that counts as part of it
    serial: int = 0  # operands have lower ones

    @property
    def base(self) -> Version:
        return self.operands[0].base if self.is_view else self

    def views(self) -> Iterator[Version]:
        """Itself too."""
        yield self
        for user in self.users:
            if user.is_view and user.operands[0] is self:
                yield from user.views()

    def consumers(self) -> list[Version]:
        """What is computed from it or from its views."""
        return [user for view in self.views() for user in view.users if not user.is_view]

    def sequels(self) -> list[Version]:
        """The rest of a node whose later calls read only this, as `kl_div` divides its sum by the batch."""
        consumers = self.consumers()
        if self.value.node or len(consumers) != 1 or consumers[0].operands != (self,):
            return []
        own, later = self.op, consumers[0].op
        is_sequel = own and later and later.name and later.node is own.node and len(later.results) == 1
        return [consumers[0], *consumers[0].sequels()] if is_sequel else []

    def is_read_otherwise(self) -> bool:
        return any(view.other_readers for view in self.views())

    def __repr__(self) -> str:
        return f"{self.value}@{self.time}"


class Versions:
    def __init__(self, flow: Flow) -> None:
        self.all: list[Version] = []
        self._flow, self._current = flow, dict[Value, Version]()
        for op in flow.ops:
            if not op.is_view:  # a view is taken when it is read, of what its tensor then holds
                self._add(op)
        for version in reversed(self.all[:]):
            if not self._is_needed(version):
                for operand in dict.fromkeys(version.operands):
                    operand.users.remove(version)
        for version in self.all:
            _absorb_log_softmax(version)
        self.all = list(filter(self._is_needed, self.all))

    def _is_needed(self, version: Version) -> bool:
        op = version.op
        if version.users or version.other_readers or version.is_view or op is None:
            return bool(version.users or version.other_readers)
        return not self._flow.is_removable(op.node) or version.value.storage.is_exposed(version.time)

    def _add(self, op: Op) -> None:
        operands = tuple(self._read(value, op.time) for value in op.reads)
        made = [value for value in dict.fromkeys(op.results) if value.op is op]
        for value in made:
            self._current[value] = self._new(Version(value, op, op.time + 1, operands))
        for value in dict.fromkeys(op.written):
            written = self._new(Version(value, op, op.time + 1, operands))
            while source := _source_of(written.value):
                before = self._read(source, op.time)
                written = self._new(Version(source, op, op.time + 1, (before, written), part=written.value))
            self._current[written.value] = written
        if not op.name or not (made or op.written):
            for operand in operands:
                operand.other_readers.append(op)

    def _read(self, value: Value, time: int) -> Version:
        known, source = self._current.get(value), _source_of(value)
        if source and value.op:
            base = self._read(source, time)
            if known is None or known.operands[0] is not base:
                known = self._new(Version(value, value.op, max(base.time, value.op.time + 1), (base,), True))
        elif known is None or not self._flow.is_unchanged(value, known.time, time):
            is_as_given = known is None and value.op is None and self._flow.is_unchanged(value, 0, time)
            known = self._new(Version(value, None, 0 if is_as_given else time, (known,) if known else ()))
        self._current[value] = known
        return known

    def _new(self, version: Version) -> Version:
        version.serial = len(self.all)
        self.all.append(version)
        for operand in dict.fromkeys(version.operands):
            operand.users.append(version)
        return version


def _source_of(value: Value) -> Value | None:
    """The tensor that a view was taken of."""
    op = value.op
    if not (value.is_view and op and op.is_view):
        return None
    sources = [x for x in op.reads if x.storage is value.storage]
    return sources[value.slot] if len(sources) == len(op.results) > 1 else sources[0]


def _absorb_log_softmax(pick: Version) -> None:
    """A label's log-probability needs no whole row, though the `log_softmax` that it is picked from does."""
    if not (pick.op and pick.op.name == "gather" and not pick.op.written and not pick.op["sparse_grad"]):
        return
    row, index = pick.operands
    op, rank = row.op, row.value.ndim
    if not (op and op.name == "log_softmax" and rank and row.users == [pick] and not row.other_readers):
        return
    (scores,), storage = row.operands, row.operands[0].value.storage
    dims = {size_of(x["dim"]) % rank for x in (op, pick.op)}
    is_same = len(dims) == 1 and op.mode == pick.op.mode and scores.value.dtype == row.value.dtype
    is_written = storage.next_write(op.time) or storage.is_exposed(pick.time) or row.value.storage.writes
    if is_same and not is_written and (pick.users or pick.other_readers) and index.value.ndim == rank:
        pick.operands, pick.absorbed, row.users = (scores, index), op, []
        scores.users[scores.users.index(row)] = pick

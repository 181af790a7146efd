"""Finds the places where a graph gathers values that look alike. Nothing is proved of them yet."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch

from fxfuse.internals.symbols import size_of
from fxfuse.ir.values import Storage, Value
from fxfuse.passes.edit.views import can_be_called_again
from fxfuse.passes.lift.assembly import JOINS
from fxfuse.passes.lift.views import EXPANDS
from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.loops.gathers import Accumulated, Entry, Gather, Joined, Listed, Written
from fxfuse.passes.rules.stream.reductions import SCATTER_ADDS
from fxfuse.passes.rules.stream.signatures import can_be_stored, is_plain
from fxfuse.passes.rules.stream.versions import Version

Outlines = Mapping[Version, int]


def gathers_in(graph: Graph, outlines: Outlines) -> list[Gather]:
    found = [*_joins(graph, outlines), *_accumulators(graph, outlines), *_writes(graph, outlines)]
    found = [x for x in found if len(x) > 1]
    return [*found, *_lists(graph, outlines, {link for x in found for link in x.links})]


def _alike(entries: list[Entry], outlines: Outlines) -> Iterator[list[Entry]]:
    def outline(entry: Entry) -> object:
        op = entry.link.op
        return op and (op.name, op.mode.grad), [(outlines[x], x.value.dtype) for x in entry.parts]

    return (list(group) for _, group in itertools.groupby(entries, outline))


def _is_private(version: Version) -> bool:
    """Whether one op alone reads it, and as one operand."""
    uses = [x for user in version.users for x in user.operands if x is version]
    return len(uses) == 1 and not version.other_readers


def _can_be_replaced(graph: Graph, version: Version) -> bool:
    """Whether later code reaches its memory only through nodes that give this very tensor."""
    op, value, flow = version.op, version.value, graph.flow
    if op is None or flow.value_of(op.node) is not value or not is_plain(version):
        return False
    tuples = (x for x in flow.holders[value] if flow.value_of(x) is None)
    is_unpacked = all(graph.positions[user] <= graph.positions[op.node] for x in tuples for user in x.users)
    return is_unpacked and all(x is value or (x.op and x.op.time > op.time) for x in value.storage.values)


def _joined_dim(version: Version) -> int | None:
    op = version.op
    if not (op and op.name in JOINS and not op.written and type(op["dim"]) is int):
        return None
    return op["dim"] % version.value.ndim


def _is_appended_to(version: Version) -> bool:
    """As in `out = cat([out, part])`."""
    if not _is_private(version) or version.users[0].operands[0] is not version:
        return False
    pair = version, version.users[0]
    if not all(x.op and x.op.name != "stack" and len(x.operands) == 2 for x in pair):
        return False
    first, second = ((_joined_dim(x), x.value.dtype, x.op and x.op.mode.grad) for x in pair)
    return first == second and first[0] is not None


def _joins(graph: Graph, outlines: Outlines) -> Iterator[Gather]:
    for root in graph.versions:
        if (dim := _joined_dim(root)) is None or _is_appended_to(root) or not _can_be_replaced(graph, root):
            continue
        link, pairs = root, []
        while _is_appended_to(link.operands[0]):
            pairs.append((link.operands[1], link))
            link = link.operands[0]
        pairs = [*((x, link) for x in link.operands), *reversed(pairs)]
        every = [Entry((part,), link, None, number) for number, (part, link) in enumerate(pairs)]
        joined = Joined(graph, every, root, dim, every, _reduction(graph, root, dim))
        for group in _alike(every, outlines):
            if group[0].parts[0].value.dtype == root.value.dtype:
                yield joined.during(group[0].number, group[-1].number + 1)


def _reduction(graph: Graph, root: Version, dim: int) -> Version | None:
    if not (_is_private(root) and root.value.dtype.is_floating_point and root.op):
        return None
    (user,), rank = root.users, root.value.ndim
    op = user.op
    if not (op and op.name in ("sum", "mean") and op.mode.grad == root.op.mode.grad and not op.written):
        return None
    dims = [size_of(x) for x in op.args.get("dim") or range(rank)]
    is_along = all(isinstance(x, int) for x in dims) and dim in (x % rank for x in dims)
    return (
        user if is_along and user.value.dtype == root.value.dtype and _can_be_replaced(graph, user) else None
    )


def _adds(version: Version) -> bool:
    op = version.op
    if op is None or version.part or version.value.dtype == torch.bool or op.args.get("out") is not None:
        return False
    if op.name in SCATTER_ADDS:
        sums = op.args.get("reduce", "sum") == "sum" and op.args.get("include_self", True)
        return sums and op.args.get("accumulate", True) and can_be_stored(op)
    return op.name in ("add", "sub") and len(version.operands) == 2 and repr(op["alpha"]) == "1"


def _accumulators(graph: Graph, outlines: Outlines) -> Iterator[Gather]:
    depths: dict[Version, int] = {}  # how many additions lie behind each, so that a total outweighs a part
    for version in graph.versions:
        if _adds(version) and not version.value.is_view and _can_be_replaced(graph, version):
            depths[version] = 1 + max(depths.get(x, 0) for x in version.operands)
    seen: set[Version] = set()
    for last in (x for x in reversed(depths) if x not in seen):
        entries = [_as_entry(last, None, depths, outlines)]
        while (link := entries[-1].before) in depths and link and _is_private(link):
            entry = _as_entry(link, entries[-1], depths, outlines)
            if next(_alike([entry, entries[-1]], outlines))[1:] == [] or not _fits(link.value, last.value):
                break
            entries.append(entry)
        seen.update(x.link for x in entries)
        entries += _first_part(entries[-1], outlines)
        parts = () if last.op and last.op.name in SCATTER_ADDS else (x.parts[0].value for x in entries)
        if all(x.shape == last.value.shape and x.fake.device == last.value.fake.device for x in parts):
            yield Accumulated(graph, entries[::-1])


def _fits(value: Value, total: Value) -> bool:
    return value.shape == total.shape and value.dtype == total.dtype


def _as_entry(link: Version, later: Entry | None, depths: Mapping[Version, int], outlines: Outlines) -> Entry:
    before, *parts = link.operands
    if link.op and link.op.name == "add" and not link.op.written:  # the total may be either operand

        def rank(version: Version) -> tuple[bool, int, int]:
            is_part = later is not None and outlines[version] == outlines[later.parts[0]]
            return not is_part, depths.get(version, 0), -version.time

        before, *parts = sorted(link.operands, key=rank, reverse=True)
    return Entry(tuple(parts), link, before)


def _first_part(second: Entry, outlines: Outlines) -> list[Entry]:
    """The total may start as the first turn's part, or as the `0 + part` of Python's `sum`."""
    link = part = second.before
    if link is None or part is None or not (second.link.op and second.link.op.name == "add"):
        return []
    op = link.op
    if op and op.name == "add" and len(link.operands) == 1 and repr(op["other"]) in ("0", "0.0"):
        is_alike = op.mode.grad == second.link.op.mode.grad and not link.part and _is_private(link)
        part = link.operands[0] if is_alike and _fits(link.operands[0].value, link.value) else link
    return [Entry((part,), link)] if outlines[part] == outlines[second.parts[0]] else []


def _writes(graph: Graph, outlines: Outlines) -> Iterator[Gather]:
    by_op = {x.op: x for x in graph.versions if _writes_a_part(graph, x)}
    for storage in dict.fromkeys(x.value.storage for x in by_op.values()):
        uses = sorted({*storage.uses(), *storage.writes}, key=lambda op: op.time)
        for is_write, ops in itertools.groupby(uses, lambda op: _lies_in(by_op.get(op), storage)):  # noqa: B023
            entries = [Entry(by_op[op].operands[1:], by_op[op]) for op in ops] if is_write else []
            yield from (Written(graph, group) for group in _alike(entries, outlines))


def _lies_in(version: Version | None, storage: Storage) -> bool:
    return version is not None and version.value.storage is storage


def _writes_a_part(graph: Graph, version: Version) -> bool:
    op, target = version.op, version.value
    if not (op and op.written == [target] and target.is_view and not (version.is_view or version.part)):
        return False
    if not ((op.name == "copy" or _adds(version) and op.name not in SCATTER_ADDS) and len(op.reads) == 2):
        return False
    part, view = op.reads[1], target
    while view.is_view:
        if not (view.op and view.op.is_view and can_be_called_again(view.op) and view.op.mode == op.mode):
            return False
        if view.op.name in (*EXPANDS, "unfold", "as_strided"):  # its slices may share memory
            return False
        view = view.op.first
    is_alike = part.shape == target.shape and part.fake.device == target.fake.device
    # A sum would round the part to the total's dtype, where eager adds it as it is.
    is_alike &= part.dtype == target.dtype or (op.name == "copy" and part.is_inexact == target.is_inexact)
    is_alone = sum(bool(x.written) for x in graph.flow.ops_of(op.node)) == 1
    return is_alike and is_alone and part.storage is not target.storage and is_plain(version)


def _lists(graph: Graph, outlines: Outlines, gathered: set[Version]) -> Iterator[Gather]:
    """Values that look alike, where the code that reads them no longer does."""
    kinds: dict[int, list[Version]] = defaultdict(list)
    for version in graph.versions:
        kinds[outlines[version]].append(version)
    for versions in (x for x in kinds.values() if len(x) > 2):
        users = (user for x in versions[1:-1] for user in x.users if user not in gathered)
        if any(len(kinds[outlines[x]]) == 1 for x in users) and all(
            _can_be_listed(graph, x) for x in versions
        ):
            yield Listed(graph, [Entry((x,), x) for x in versions])


def _can_be_listed(graph: Graph, version: Version) -> bool:
    """The entries of a stack share its memory, which a write or the caller would notice."""
    value, storage = version.value, version.value.storage
    if not (version.op and value.node and graph.flow.value_of(value.node) is value) or version.other_readers:
        return False
    return not storage.writes and storage.exposed_at is None

"""Who else reads a value? A rewrite gains nothing by skipping a tensor that other code still needs."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fxfuse.ir.values import Op, Storage
from fxfuse.passes.site import Site


def readers_of(site: Site, storage: Storage, written_at: int) -> list[Op]:
    """The ops that read what was put in the memory at that time, earliest first and once for each use.

    The next write counts, and the readers after it are that write's own. An op that is no longer needed
    does not count, unless new code reads the memory in its place. Nor does a later reader of the site's
    value, which gets the new one.
    """
    editor = site.sweep.editor
    until = storage.next_write(written_at) or site.flow.ops[-1]
    end = site.flow.times[site.node].stop - 1 if storage is site.value.storage else until.time
    dead = () if storage in editor.read_by_new_code else editor.liveness.dead
    uses = (op for op in storage.uses() if written_at < op.time <= min(until.time, end))
    return sorted((op for op in uses if op.node not in dead), key=lambda op: op.time)


def keepers_of(
    site: Site, ops: Iterable[Op], ends: Collection[Op] = (), needed: Collection[Storage] = ()
) -> dict[Op, Op | None]:
    """For each op that a rewrite would replace, a reader that would keep it, directly or through the others.

    The `ends` keep nothing. `needed` is what the rewrite itself reads.
    """
    ops = set(ops)
    keepers: dict[Op, Op | None] = dict.fromkeys(ends)
    for op in sorted(ops, key=lambda op: -op.time):
        storages = () if op.is_view else dict.fromkeys(x.storage for x in (*op.results, *op.written))
        readers = (keepers.get(x, x) for storage in storages for x in readers_of(site, storage, op.time))
        keepers[op] = site.ops[-1] if op.result.storage in needed else next(filter(None, readers), None)
    return {op: keepers[op] for op in ops}


def other_reader(site: Site, ops: Iterable[Op], ends: Collection[Op] = ()) -> Op | None:
    """The first that would keep any of the ops."""
    return min(filter(None, keepers_of(site, ops, ends).values()), key=lambda op: op.time, default=None)


def spared(site: Site, ops: Iterable[Op]) -> list[Op]:
    """Those that go with the site's value. The rest stay for their other readers."""
    return [op for op, keeper in keepers_of(site, ops).items() if keeper is None]

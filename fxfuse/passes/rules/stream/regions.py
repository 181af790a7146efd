"""Grows a region around a large tensor, until what enters and leaves it is small."""

from __future__ import annotations

from collections.abc import Iterable

from fxfuse.passes.rules.stream.graph import Graph
from fxfuse.passes.rules.stream.versions import Version

Region = frozenset[Version]  # it holds no views, which go with the tensors that they are taken of
_MOST_TENSORS, _LONGEST_DETOUR, _LONGEST_TAIL = 160, 12, 24
_LARGE_SHARE, _NEGLIGIBLE_SHARE = 4, 64


def is_large(graph: Graph, version: Version, seed: Version) -> bool:
    return _LARGE_SHARE * graph.count(version) > graph.count(seed)


def sources_of(version: Version) -> list[Version]:
    return [operand.base for operand in version.operands]


def leaves(version: Version, region: Region | set[Version]) -> bool:
    return version.is_read_otherwise() or not region.issuperset(version.consumers())


def regions_around(graph: Graph, seed: Version) -> list[Region]:
    """The least one first. The others take in more, which may save memory and may cost time."""
    core = _closed(graph, _core(graph, seed))
    regions = [core, _closed(graph, _widened(graph, core, graph.count(seed) // _NEGLIGIBLE_SHARE))]
    regions += [_to_scalar(graph, region) for region in regions]
    return list(dict.fromkeys(regions))


def narrow_region(graph: Graph, seed: Version) -> Region:
    """Only the tensors as large as the seed, such as a projection and its gate. Its result is one of them."""
    region, count = [seed], graph.count(seed)
    for version in region:
        near = dict.fromkeys((*sources_of(version), *version.consumers()))
        alike = [x for x in near if x not in region and graph.count(x) == count and _is_free(graph, x)]
        region += alike[: _MOST_TENSORS - len(region)]
    return frozenset(region)


def _is_free(graph: Graph, version: Version) -> bool:
    return version not in graph.taken and graph.signature(version) is not None


def _core(graph: Graph, seed: Version) -> set[Version]:
    """The large tensors that touch one another, and the ops that read them."""
    region, pending = {seed}, [seed]
    for version in pending:
        large = is_large(graph, version, seed)
        sources = [x for x in sources_of(version) if is_large(graph, x, seed)]
        # A scatter or a write through a view is of use only with the tensor that it ends in.
        consumers = [x for x in version.consumers() if large or x.part]
        for near in (*sources, *consumers):
            if near not in region and len(region) < _MOST_TENSORS and _is_free(graph, near):
                region.add(near)
                pending.append(near)
    return region


def _closed(graph: Graph, region: set[Version]) -> Region:
    """With the short detours between its tensors, such as a row's mean on its way back to the row."""
    after, frontier = set[Version](), set(region)
    last = max(version.serial for version in region)
    for _ in range(_LONGEST_DETOUR):
        reached = {x for version in frontier for x in version.consumers() if x.serial < last}
        frontier = {x for x in reached - region - after if _is_free(graph, x) and graph.is_loop(x)}
        after |= frontier
    for version in sorted(after, key=lambda x: -x.serial):
        if not region.isdisjoint(version.consumers()):
            region.add(version)
    return frozenset(region)


def _widened(graph: Graph, core: Region, negligible: int) -> set[Version]:
    """Along chains of middling tensors, up to where they fork or join, as a residual stream does."""
    region = set(core)

    def middling(versions: Iterable[Version]) -> set[Version]:
        return {x for x in versions if graph.count(x) > negligible}

    def enters_from(version: Version) -> bool:
        if leaves(version, region):
            return False
        known = {x for inside in region for x in sources_of(inside)}
        return len(middling(x for x in sources_of(version) if x.op) - known) <= 1

    def leaves_to(version: Version) -> list[Version]:
        outside = [x for x in version.consumers() if x not in region]
        return outside if len({x.op for x in outside}) == 1 and not version.is_read_otherwise() else []

    while len(region) < _MOST_TENSORS:
        sources = middling(x for version in region for x in sources_of(version)) - region
        found = {*filter(enters_from, sources), *(x for y in middling(region) for x in leaves_to(y))}
        if not (found := {x for x in found if _is_free(graph, x)}):
            break
        region |= found
    return region


def _to_scalar(graph: Graph, region: Region) -> Region:
    """Up to the loss, if all that trains ends in one scalar. The forward can then make the gradients."""
    tail, ends = set[Version](), set[Version]()
    pending = sorted((x for x in region if graph.trains(x)), key=lambda x: x.serial)
    for version in pending:
        if graph.count(version) == 1:
            ends.add(version)
            continue
        for consumer in version.consumers():
            if consumer not in region and consumer not in tail and graph.trains(consumer):
                if len(tail) == _LONGEST_TAIL or not _is_free(graph, consumer):
                    return region
                tail.add(consumer)
                pending.append(consumer)
    return region | tail if len(ends) == 1 else region

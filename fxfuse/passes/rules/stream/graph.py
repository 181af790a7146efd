"""What the stream rule knows of each version of a tensor."""

from __future__ import annotations

import functools

from fxfuse.ir.sizes import product
from fxfuse.passes.algebra.as_written import is_loop
from fxfuse.passes.edit.dropout import can_be_drawn_apart, draws_as_eager
from fxfuse.passes.prove.facts import DependsOnData, Facts
from fxfuse.passes.rules.stream.signatures import Signature, signature_of
from fxfuse.passes.rules.stream.versions import Version, Versions
from fxfuse.passes.site import Site, Sweep


class Graph:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.flow = sweep, sweep.editor.flow
        self.versions = Versions(self.flow).all
        self.positions = {node: position for position, node in enumerate(self.flow.times)}
        self.for_inductor = sweep.editor.for_inductor
        self.has_eagers_numbers = draws_as_eager(sweep.editor)
        self.facts: dict[Version, Facts] = {}  # what each signature assumes
        self.example = Facts(sweep.symbols).example
        self.taken: set[Version] = set()  # a stream makes them already
        self.signature = functools.cache(self._signature)
        self.count, self.is_loop = functools.cache(self._count), functools.cache(self._is_loop)

    def site_of(self, version: Version) -> Site:
        assert version.op is not None
        return Site(self.sweep, version.op.node, version.value)

    def bytes(self, version: Version) -> int:
        return self.count(version) * version.value.dtype.itemsize

    def trains(self, version: Version) -> bool:
        return (
            bool(version.op) and version.value.is_inexact and self.site_of(version).needs_grad(version.value)
        )

    def may_train(self, version: Version) -> bool:
        """In the example or in any later call."""
        return (
            bool(version.op) and version.value.is_inexact and self.site_of(version).may_train(version.value)
        )

    def may_have_gradient(self, version: Version) -> bool:
        """For an input, whatever the mode was in which it was made."""
        value = version.value
        sources = [value, *(read for write in value.storage.writes for read in write.reads)]
        return value.is_inexact and (not self.sweep.is_guarded or any(x.fake.requires_grad for x in sources))

    def is_stored(self, version: Version) -> bool:
        """As written. Inductor computes a pointwise value within the loops that read it."""
        if (
            version.is_view
            or version.op is None
            or version.part
            or version.op.written
            and not self.for_inductor
        ):
            return False
        signature = self.signature(version)
        if not self.for_inductor or not signature or not self.is_loop(version) or version.is_read_otherwise():
            return True
        reduces = self.example(signature.work) > self.count(version)
        return reduces or not all(map(self.is_loop, version.consumers()))

    def may_be_inside(self, version: Version) -> bool:
        """Whether a stream may make it for itself. A hook on it would miss that stream's gradient."""
        if version in self.taken or not self.signature(version):
            return False
        value, storage = version.value, version.value.storage
        if not (value.escapes if version.is_view else storage.exposed_at is not None):
            return True
        is_returned = self.for_inductor and storage.exposed_at == len(self.flow.ops) - 1
        return is_returned or not self.may_train(version)

    def _count(self, version: Version) -> int:
        try:
            return self.example(product(version.value.shape))
        except DependsOnData:
            return 0

    def _is_loop(self, version: Version) -> bool:
        return version.op is not None and is_loop(self.site_of(version), version.op)

    def _signature(self, version: Version) -> Signature | None:
        op, sweep = version.op, self.sweep
        is_dropout = op is not None and op.name == "dropout" and not version.part
        if op and is_dropout and not can_be_drawn_apart(sweep.editor, sweep.symbols, op["p"], op.first.fake):
            return None
        return signature_of(version, self.facts.setdefault(version, Facts(sweep.symbols)))

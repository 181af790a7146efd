"""Which nodes are needed, worked out from the end of the graph to its start."""

from __future__ import annotations

from torch.fx import Node

from fxfuse.internals.fakes import tensors_in
from fxfuse.ir.values import Storage
from fxfuse.passes.flow.flow import Flow
from fxfuse.passes.flow.recording import Recordings
from fxfuse.passes.shape_prop import fake_of


class Liveness:
    """Unlike `eliminate_dead_code`, it follows writes through views, and tells elements from metadata."""

    def __init__(self, flow: Flow, recordings: Recordings) -> None:
        self._flow, self._recordings = flow, recordings
        self.live: set[Node] = set()
        self.dead: dict[Node, None] = {}  # latest first
        self.read_later: set[Storage] = set()

    def users(self, node: Node) -> list[Node]:
        return [user for user in node.users if user in self.live]

    def element_users(self, node: Node) -> list[Node]:
        return [user for user in self.users(node) if self._recordings.reads_elements(user, node)]

    def is_needed(self, node: Node) -> bool:
        """For more than its shape and dtype. All later nodes must have been settled."""
        flow = self._flow
        if node not in flow.times or not flow.is_removable(node):
            return True
        if self.element_users(node) if tensors_in(fake_of(node)) else self.users(node):
            return True
        written = (value.storage for op in flow.ops_of(node) for value in op.written)
        return any(
            storage in self.read_later or storage.is_exposed(flow.times[node].start) for storage in written
        )

    def keep(self, node: Node) -> None:
        self.live.add(node)
        for given in node.all_input_nodes:
            if self._recordings.reads_elements(node, given):
                self.read_later.update(value.storage for value in self._flow.values.get(given, ()))

"""Lets the new code of many layers share one copy of a mask, and one pass over it."""

from __future__ import annotations

from collections.abc import Collection

from torch.fx import Node

from fxfuse.passes.edit.editor import Editor
from fxfuse.passes.flow.targets import name_of

_SHARED = (
    "snapshot",
    "clone",
    "tile_bounds",
    "detach",
    "reshape",
    "permute",
    "narrow",
    "expand",
    "getitem",
    "unsqueeze",
)


def share_masks(editor: Editor, old: Collection[Node]) -> None:
    flow, first = editor.flow, dict[str, Node]()
    for node in flow.times:
        value = flow.value_of(node)
        if node in old or name_of(node) not in _SHARED or value is None or value.fake.requires_grad:
            continue
        earlier = first.setdefault(key := repr((node.target, node.args, node.kwargs)), node)
        span = flow.times[earlier].start, flow.times[node].start
        is_same = all(
            flow.is_unchanged(x, *span) for given in node.all_input_nodes for x in flow.values[given]
        )
        is_own = value.is_view or not (value.storage.writes or value.storage.exposed_at is not None)
        if not is_own:
            del first[key]
        elif earlier is not node and is_same:
            editor.redirect(node, earlier, list(node.users))
            editor.has_edited = True

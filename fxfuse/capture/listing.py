"""A graph as plain data: each step with its shape, the memory that it takes, and its source line."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.nn.functional import dropout

from fxfuse.capture.formulas import formulas_of
from fxfuse.internals.fakes import storage_key, tree_leaves
from fxfuse.internals.tracing import size_hint
from fxfuse.passes.shape_prop import fake_of
from fxfuse.passes.source import source_of
from fxfuse.records import Listing, Statement

_IS_ALIAS = "fxfuse_is_alias"


def list_graph(gm: GraphModule, parameters: Sequence[str] = (), lifted: bool = False) -> Listing:
    """`parameters` are the names to show for the positional arguments of the traced call."""
    bodies = {path: body for path, body in gm.named_modules() if isinstance(body, GraphModule)}
    labels, names = dict[Node, str](), dict[Node, str]()
    for path, body in bodies.items():
        own = {node: _label(node, parameters) for node in body.graph.nodes}
        labels |= own
        names |= _names(own, f"{path}." if path else "")
    formulas = formulas_of(gm, names) if lifted else {}
    steps = (step for body in bodies.values() for step in _steps(body, labels, names, formulas))
    return Listing(tuple(steps), gm.print_readable(print_output=False).strip())


def _steps(
    gm: GraphModule,
    labels: Mapping[Node, str],
    names: dict[Node, str],
    formulas: Mapping[Node, tuple[str, ...]],
) -> Iterator[Statement]:
    storages = _storages_by_node(gm)
    results = {key for node in gm.graph.output_node().all_input_nodes for key in storages[node]}
    seen: set[int] = set()
    for node in gm.graph.nodes:
        tensors = _tensors(node)
        fresh = {key: size for key, size in storages[node].items() if key not in seen}
        seen.update(fresh)
        if node.op in ("placeholder", "get_attr"):
            role = "input"
        elif node.op == "output" or not tensors:
            role = "other"
        else:
            role = "view" if not fresh else "result" if results & fresh.keys() else "temporary"
        shown = tensors[0] if tensors and role != "other" else None
        file, line = (None, None) if role == "input" else source_of(node)
        yield Statement(
            name=names[node],
            op=labels[node],
            arguments=_arguments(node, names),
            inputs=tuple(names[source] for source in node.all_input_nodes),
            role=role,
            shape=None if shown is None else tuple(map(size_hint, shown.shape)),
            dtype=None if shown is None else str(shown.dtype).removeprefix("torch."),
            bytes=sum(fresh.values()),
            file=file,
            line=line,
            lifted=formulas.get(node, ()),
        )


def _storages_by_node(gm: GraphModule) -> dict[Node, dict[int, int]]:
    """After a rewrite, the fake of a later view still has the storage of the tensor that was replaced."""
    found: dict[Node, dict[int, int]] = {}
    for node in gm.graph.nodes:
        own, sources = {} if node.op == "output" else _storages(node), node.all_input_nodes
        is_alias = bool(own and sources) and own.keys() == _storages(sources[0]).keys()
        node.meta.setdefault(_IS_ALIAS, is_alias or _is_idle_dropout(node))  # the first listing knows best
        found[node] = found[sources[0]] if node.meta[_IS_ALIAS] else own
    return found


def _names(labels: dict[Node, str], prefix: str) -> dict[Node, str]:
    wanted = {node: label if node.op == "placeholder" else node.name for node, label in labels.items()}
    uses = Counter(wanted.values())
    return {node: prefix + (name if uses[name] == 1 else node.name) for node, name in wanted.items()}


class _Unquoted(str):
    __repr__ = str.__str__


def _arguments(node: Node, names: dict[Node, str]) -> str:
    args: Any = map_arg(node.args, lambda source: _Unquoted(names[source]))
    kwargs: Any = map_arg(node.kwargs, lambda source: _Unquoted(names[source]))
    return ", ".join([*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())])


def _is_idle_dropout(node: Node) -> bool:
    """It returns its input, though on fake tensors it makes a copy."""
    if node.target is not dropout:
        return False
    given = inspect.signature(dropout).bind(*node.args, **node.kwargs).arguments
    return given.get("p") == 0 or given.get("training") is False


def _tensors(node: Node) -> list[Tensor]:
    """Under vmap, those that hold the whole batch."""
    tensors = (torch.func.debug_unwrap(x) for x in tree_leaves(fake_of(node)) if isinstance(x, Tensor))
    return [x for x in tensors if x.layout == torch.strided and not x.is_nested]


def _storages(node: Node) -> dict[int, int]:
    return {storage_key(x): size_hint(x.untyped_storage().nbytes()) or 0 for x in _tensors(node)}


def _label(node: Node, parameters: Sequence[str]) -> str:
    target: Any = node.target
    if node.op == "placeholder":  # Dynamo spells self.out.weight as L_self_modules_out_parameters_weight_
        name = re.sub(r"^[LG]_(self_|kwargs_)?|(modules|parameters|buffers)_|_$", "", target) or target
        return {f"args_{place}": each for place, each in enumerate(parameters)}.get(name, name)
    if isinstance(target, str):
        return target
    if getattr(target, "namespace", None) in ("aten", "fxfuse"):
        return target.name().removeprefix("aten::").split(".")[0].replace("::", ".")
    return getattr(target, "__name__", str(target))

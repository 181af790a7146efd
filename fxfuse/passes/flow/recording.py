"""The ATen calls behind one node."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from fxfuse.internals.aten import AtenCall, changes_metadata, record_calls
from fxfuse.internals.fakes import FakeTensorMode, is_ordinary, storage_key, tensors_in
from fxfuse.internals.symbols import expression_of
from fxfuse.ir.values import Mode, Op
from fxfuse.passes.flow import targets
from fxfuse.passes.flow.spellings import spelling_of
from fxfuse.passes.shape_prop import fake_of

_SHAPED_BY_OTHER = {"type_as", "view_as", "reshape_as", "expand_as"}
_DROPOUTS = {"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"}
_NEVER_NARROWED = (torch.nn.functional.kl_div, torch.nn.functional.normalize)  # by autocast
_UNDECLARED_WRITERS = ("batch_norm", "instance_norm", "rrelu", "fake_quant")


class Effect(Enum):
    CALLS = auto()  # exactly those of its calls
    READS = auto()  # reads its arguments, and must stay
    UNKNOWN = auto()  # may write or keep whatever it can reach


@dataclass(frozen=True)
class Recording:
    """`inputs` go by position, so a recording outlives the swap of an argument for one just like it."""

    effect: Effect
    inputs: list[Any]
    result: Any
    calls: list[AtenCall] = field(default_factory=list)
    unread: frozenset[int] = frozenset()  # ids of the inputs whose elements it does not read


def argument_nodes(node: Node) -> list[Node]:
    """With repeats, unlike `all_input_nodes`."""
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def read_arguments(call: AtenCall | Op) -> dict[str, Any]:
    """The arguments whose elements count."""
    name = call.name
    unread = "other" if name in _SHAPED_BY_OTHER else "out"
    if name.startswith("new_") or name.endswith("_like"):
        unread = "self"
    return {key: argument for key, argument in call.args.items() if key != unread}


def is_idle_dropout(call: AtenCall) -> bool:
    return call.name in _DROPOUTS and (not call.args["train"] or expression_of(call.args["p"]) == 0)


def draws_random_numbers(call: AtenCall) -> bool:
    return call.is_random and not is_idle_dropout(call) and expression_of(call.args.get("dropout_p")) != 0


class Recordings(dict[Node, Recording]):
    def __init__(self, module: GraphModule, fake_mode: FakeTensorMode) -> None:
        self.module, self.fake_mode = module, fake_mode
        # `unsqueeze_` and its kin changed these fakes after earlier nodes had used them.
        self._reshaped = {
            id(fake_of(node.all_input_nodes[0]))
            for node in module.graph.nodes
            if node.all_input_nodes and changes_metadata(targets.name_of(node))
        }

    def add(self, node: Node, mode: Mode) -> Recording:
        if node not in self:
            self[node] = self._record(node, mode)
        return self[node]

    def reads_elements(self, user: Node, node: Node) -> bool:
        if user not in self:
            return True
        recording = self[user]
        used = (fake for given, fake in zip(argument_nodes(user), recording.inputs) if given is node)
        return any(id(fake) not in recording.unread for fake in used)

    def _record(self, node: Node, mode: Mode) -> Recording:
        inputs, expected = [fake_of(given) for given in argument_nodes(node)], fake_of(node)
        taken, given = [x for fake in inputs for x in tensors_in(fake)], tensors_in(expected)
        unknown = Recording(Effect.UNKNOWN, inputs, expected)
        if not all(is_ordinary(x) and id(x) not in self._reshaped for x in (*taken, *given)):
            return unknown
        if node.op == "call_module":
            quiet = targets.only_reads(self.module.get_submodule(str(node.target)))
            return Recording(Effect.READS, inputs, expected) if quiet else unknown
        if not given and (targets.reads_metadata(node) or (not taken and targets.is_scalar_arithmetic(node))):
            return Recording(Effect.CALLS, inputs, expected, unread=frozenset(map(id, inputs)))
        if not given and targets.is_bookkeeping(node):
            return Recording(Effect.READS, inputs, expected)
        if not targets.can_be_run_again(node):
            return unknown
        in_steps = targets.looks_at_intermediates(node) or spelling_of(node) is not None
        recorded = record_calls(lambda: _run(node), expected, self.fake_mode, is_one_call=not in_steps)
        if recorded is None or not _accounts_for(*recorded, taken, given):
            return unknown
        calls, result = [call for call in recorded[0] if not _copies_onto_itself(call)], recorded[1]
        if targets.is_setitem(node) and not any(call.written for call in calls):
            return Recording(Effect.CALLS, inputs, expected, unread=frozenset(map(id, inputs)))
        if len(calls) > 1 and not targets.is_setitem(node):
            if any(call.written for call in calls):
                return unknown
            recast = any(x.dtype != y.dtype for x, y in zip(tensors_in(result), given))
            is_wide = node.target in _NEVER_NARROWED and all(x.dtype == torch.float32 for x in taken)
            if (
                recast
                or (mode.autocast and not (in_steps or is_wide))
                or any(map(draws_random_numbers, calls))
            ):
                return Recording(Effect.READS, inputs, expected)
        return Recording(Effect.CALLS, inputs, result, calls, _unread(node, calls, inputs, result))


def _run(node: Node) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), fake_of)
    if spelling := spelling_of(node):
        return spelling(fake_of(node), *args)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _accounts_for(calls: list[AtenCall], result: Any, taken: list[Tensor], given: list[Tensor]) -> bool:
    """Whether the calls explain the node's result and all of its writes."""
    known = {id(x) for x in taken}
    for call in calls:
        only_reads = call.name == "batch_norm" and call.args["training"] is False
        if any(word in call.name for word in _UNDECLARED_WRITERS) and not only_reads:
            return False
        is_literal = call.name.startswith("lift_fresh")
        if not is_literal and not known.issuperset(map(id, tensors_in(call.args))):
            return False
        known.update(map(id, tensors_in(call.result)))
    results = tensors_in(result)
    return len(results) == len(given) and all(
        id(x) in known and x.ndim == y.ndim for x, y in zip(results, given)
    )


def _copies_onto_itself(call: AtenCall) -> bool:
    """`x[a:b] *= w` ends with such a copy."""

    def place(x: torch.Tensor) -> list[Any]:
        return [storage_key(x), x.dtype, *map(expression_of, (x.storage_offset(), *x.shape, *x.stride()))]

    if call.name != "copy" or not call.written or not isinstance(call.args["src"], Tensor):
        return False
    target, source = call.args["self"], call.args["src"]
    same_bits = target.is_conj() == source.is_conj() and target.is_neg() == source.is_neg()
    return same_bits and target.requires_grad <= source.requires_grad and place(target) == place(source)


def _unread(node: Node, calls: list[AtenCall], inputs: list[Any], result: Any) -> frozenset[int]:
    passed = {id(x) for call in calls for x in tensors_in(call.args)}
    if targets.name_of(node) == "to":  # `x.to(other)` passes on only the dtype and device
        passed.update(map(id, inputs))
    read = {id(x) for call in calls for x in tensors_in((read_arguments(call), call.written))}
    return frozenset(passed - read - set(map(id, tensors_in(result))))

"""Keeps in one graph, with symbolic sizes, what Dynamo would break on or specialise."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import opt_einsum
import sympy
import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch._dynamo.variables import NumpyNdarrayVariable, TorchInGraphFunctionVariable, UserFunctionVariable
from torch._guards import TracingContext
from torch._subclasses import fake_impls
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxfuse.internals.resumes import freeing_at_breaks
from fxfuse.internals.scopes import any_globals
from fxfuse.internals.symbols import Symbols, expression_of

_get_shape, _learn = opt_einsum.parser.get_shape, ShapeEnv._maybe_guard_rel


@contextmanager
def wider_capture() -> Iterator[None]:
    repeated, call_backend = _RepeatedSizes(), OutputGraph.call_user_compiler
    fake_ops = fake_impls.op_implementations_dict

    def call_user_compiler(*args: Any, **kwargs: Any) -> Any:
        repeated.before_backend()
        return call_backend(*args, **kwargs)

    def learn(shape_env: ShapeEnv, fact: sympy.Basic) -> None:
        _learn(shape_env, fact)
        repeated.learn(shape_env, fact)

    with (
        einsum_paths_from_hints(),
        any_globals(),
        freeing_at_breaks(),
        _entry(get_torch_obj_rule_map(), opt_einsum.contract, _ContractAsOneNode),
        _entry(fake_ops, torch.ops.aten.repeat_interleave.Tensor, repeated.repeat_interleave),
        mock.patch.object(OutputGraph, "call_user_compiler", call_user_compiler),
        mock.patch.object(ShapeEnv, "_maybe_guard_rel", learn),
    ):
        yield


@contextmanager
def _entry(table: dict[Any, Any], key: Any, value: Any) -> Iterator[None]:
    """Unlike `mock.patch.dict`, keeps what torch adds to the table meanwhile."""
    previous = {key: table[key]} if key in table else {}
    table[key] = value
    try:
        yield
    finally:
        del table[key]
        table.update(previous)


def size_hint(size: int | torch.SymInt) -> int | None:
    """A size's value in the example, with no guard on it, or None where it depends on data."""
    return size if isinstance(size, int) else Symbols(size.node.shape_env).example(size.node.expr)


def einsum_paths_from_hints() -> AbstractContextManager[Any]:
    """opt_einsum, which `torch.einsum` asks for a path, would pin every size by calling `int` on it."""
    return mock.patch.object(opt_einsum.parser, "get_shape", _shape_from_hints)


def _shape_from_hints(operand: Any) -> tuple[int, ...]:
    hints = map(size_hint, _get_shape(operand))
    return tuple(1 if hint is None else hint for hint in hints)  # 1 agrees with any other size


class _ContractAsOneNode(UserFunctionVariable):
    """Dynamo cannot trace the path search of `opt_einsum.contract`, but fake tensors can run through it."""

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        if any(isinstance(x, NumpyNdarrayVariable) for x in args):  # a node would return a tensor
            return super().call_function(tx, args, kwargs)
        return TorchInGraphFunctionVariable(self.fn).call_function(tx, args, kwargs)


class _RepeatedSizes:
    """`capture_dynamic_output_shape_ops` for `repeat_interleave` alone, where its size proves to be known.

    It does when the result meets a packed tensor. Any other breaks the graph, as under `torch.compile`,
    since Inductor cannot lower every op for a size that depends on data.
    """

    def __init__(self) -> None:
        self.made: list[tuple[str, int | torch.SymInt]] = []
        self.refused_stacks: set[str] = set()

    def repeat_interleave(self, fake_mode: Any, *args: Any, **kwargs: Any) -> Any:
        shape_env, stack = fake_mode.shape_env, str(TracingContext.extract_stack())
        if shape_env is None or shape_env.allow_dynamic_output_shape_ops or stack in self.refused_stacks:
            return fake_impls.repeat_interleave_tensor(fake_mode, *args, **kwargs)
        settings = dataclasses.replace(shape_env.settings, allow_dynamic_output_shape_ops=True)
        with mock.patch.object(shape_env, "settings", settings):
            indices = fake_impls.repeat_interleave_tensor(fake_mode, *args, **kwargs)
        self.made.append((stack, indices.shape[0]))
        return indices

    def learn(self, shape_env: ShapeEnv, fact: sympy.Basic) -> None:
        """torch itself equates the size with a known one only if that holds no division."""
        if isinstance(fact, sympy.Eq):
            for size, other in (fact.args, fact.args[::-1]):
                is_ours = size.is_Symbol and any(expression_of(made) == size for _, made in self.made)
                example = Symbols(shape_env).example
                if is_ours and example(size) is None and example(other) is not None:
                    shape_env.size_like.discard(size)  # or torch would insist on a least value of 2
                    shape_env._set_replacement(size, other, "repeat_interleave")

    def before_backend(self) -> None:
        unknown = {stack for stack, size in self.made if size_hint(size) is None}
        self.made.clear()
        if unknown - self.refused_stacks:
            self.refused_stacks |= unknown
            raise RestartAnalysis(restart_reason="the size of a repeat_interleave depends on data")
        self.refused_stacks.clear()  # the backend traces what is left once more

"""Hears where and why Dynamo breaks a graph, fixes a size or fails."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from traceback import FrameSummary
from types import CodeType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._guards import CompileContext, TracingContext
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.fx import GraphModule

NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
_WRAPPED_ERROR = re.compile(r"with fake tensors: .*?: got (\w+)\(['\"](.*)['\"]\)")
_END_OF_MESSAGE = re.compile(r"\n\n|\nException raised from ")  # the second starts a C++ stack
Stack = Sequence[FrameSummary]


@contextmanager
def observing(
    on_break: Callable[[Stack, str], None], on_fixed_size: Callable[[Stack], None]
) -> Iterator[None]:
    """Calls back with the user's stack, and for a break with Dynamo's reason."""
    thread = threading.get_ident()

    def log_graph_break(tracer: Any, code_options: Any, reason: str, exc: Any) -> None:
        if threading.get_ident() == thread:
            cause = exc
            while getattr(cause.__context__, "real_stack", None):  # a break in a loop wraps its own cause
                cause = cause.__context__
            on_break(getattr(cause, "real_stack", None) or TracingContext.extract_stack(), str(cause))
        log(tracer, code_options, reason, exc)

    def evaluate_expr(variable: Any, *args: Any, **kwargs: Any) -> Any:
        size = variable.sym_num
        was_symbolic = isinstance(size, torch.SymInt) and size.node.expr.free_symbols
        value = evaluate(variable, *args, **kwargs)
        if was_symbolic and threading.get_ident() == thread:
            on_fixed_size(TracingContext.extract_stack())
        return value

    with compile_lock:  # two observers at once would put back each other's patches
        log, evaluate = InstructionTranslatorBase.log_graph_break, SymNodeVariable.evaluate_expr
        with (
            mock.patch.object(InstructionTranslatorBase, "log_graph_break", log_graph_break),
            mock.patch.object(SymNodeVariable, "evaluate_expr", evaluate_expr),
        ):
            yield


@contextmanager
def observing_limit(on_limit: Callable[[], None]) -> Iterator[None]:
    """Calls back if Dynamo refuses to compile a frame once more. Hold Dynamo's lock."""
    exceeds = convert_frame.exceeds_recompile_limit

    def exceeds_recompile_limit(*args: Any, **kwargs: Any) -> Any:
        verdict = exceeds(*args, **kwargs)
        if verdict[0]:
            on_limit()
        return verdict

    with mock.patch.object(convert_frame, "exceeds_recompile_limit", exceeds_recompile_limit):
        yield


class Compilation(NamedTuple):
    """What a backend can tell of the graph that it is given."""

    key: str  # the same where Dynamo starts a frame again, and throws away what the backend made
    attempt: int
    stack: Stack  # of the function that is compiled
    is_last_allowed: bool
    ended_by: tuple[Stack, str] | None  # a graph break


def compilation_of(gm: GraphModule) -> Compilation:
    trace, context = CompileContext.current_trace_id(), TracingContext.try_get()
    reason = getattr(gm, "compile_subgraph_reason", None)
    if trace is None or context is None:  # the backend was called by hand
        return Compilation("", 0, (), False, None)
    return Compilation(
        str(trace.compile_id),
        trace.attempt,
        [frame_of(code) for code in context.traced_code[:1]],
        (trace.compile_id.frame_compile_id or 0) + 1 >= config.recompile_limit,
        (reason.user_stack, reason.reason) if reason and reason.graph_break and reason.user_stack else None,
    )


def frame_of(code: CodeType) -> FrameSummary:
    return FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)


def cause_of(error: BaseException) -> tuple[str, str, Stack]:
    """The class name and message of the error inside Dynamo's wrapping, and the stack that it was tracing."""
    stack = getattr(error, "real_stack", None) or ()
    if wrapped := _WRAPPED_ERROR.search(str(error)):
        return wrapped[1], wrapped[2], stack
    inner = getattr(error, "inner_exception", error)
    return type(inner).__name__, _END_OF_MESSAGE.split(str(inner).strip())[0], stack

"""Frees at a graph break the tensors that eager would have freed.

After a break Dynamo calls the rest of the function as a new one, from the old frame. So every tensor that
was alive at any break stays until the function returns. Here the old frame returns first.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, suppress
from types import MethodType
from typing import Any
from unittest import mock

from torch._dynamo import resume_execution
from torch._dynamo.bytecode_transformation import (
    Instruction,
    create_call_function_ex,
    create_instruction,
    create_swap,
)
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import ExactWeakKeyDictionary

_calling_the_rest = InstructionTranslatorBase.create_call_resume_at
# Before torch 2.13, the tensors that were alive at a frame's latest break stay until its next one is over.
CAN_FREE_ARGUMENTS = hasattr(resume_execution.ResumeFunctionMetadata, "boxed_call")


class _Rest(list[Any]):
    """The rest of a function, and its arguments. It has no Python code, which Dynamo would trace."""


def resume(call: list[Any]) -> Any:
    """Runs the rest of a function. A frame that this very loop has called hands its rest back instead."""
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_code is resume.__code__:
        return _Rest(call)
    del caller
    while True:
        result = call[0](*call[1])
        if type(result) is not _Rest:
            return result
        call[:] = result
        del result


skip_code(resume.__code__)


class _Boxed(resume_execution.ResumeFunctionMetadata):
    """The rest takes its arguments in a list, which it empties. Torch 2.13 does so only before a `del`."""

    boxed_call = property(lambda _: True, lambda *_: None)


def _own_rests() -> Any:
    """Apart from those of `torch.compile`, but within Dynamo's cache, which a reset clears."""
    cache = resume_execution.ContinueExecutionCache.cache
    if resume.__code__ not in cache:
        cache[resume.__code__] = ExactWeakKeyDictionary()
    return cache[resume.__code__]


def _handing_over_the_rest(frame: Any, *args: Any, **kwargs: Any) -> list[Instruction]:
    with (
        mock.patch.object(resume_execution, "ResumeFunctionMetadata", _Boxed),
        mock.patch.object(resume_execution.ContinueExecutionCache, "cache", _own_rests()),
    ):
        instructions = _calling_the_rest(frame, *args, **kwargs)
    ending = [x.opname for x in create_call_function_ex(False, True)] + ["RETURN_VALUE"]
    if [x.opname for x in instructions[-len(ending) :]] != ending:
        return instructions
    code = PyCodegen(frame.output.root_tx)
    code.extend_output([create_instruction("BUILD_LIST", arg=2), create_instruction("BUILD_LIST", arg=1)])
    code.load_import_from(__name__, resume.__name__)
    code.extend_output(create_swap(2))
    return [*instructions[: -len(ending)], *code.get_instructions(), *instructions[-len(ending) :]]


def freeing_at_breaks() -> AbstractContextManager[Any]:
    """For every frame that Dynamo compiles within the block."""
    return mock.patch.object(InstructionTranslatorBase, "create_call_resume_at", _handing_over_the_rest)


def free_at_this_break() -> None:
    """For the frame whose graph a backend is compiling, if there is one."""
    with suppress(AttributeError):
        frame: Any = InstructionTranslator.current_tx()
        frame.create_call_resume_at = MethodType(_handing_over_the_rest, frame)

"""Takes the views of a tensor again, from the new tensor that replaces it."""

from __future__ import annotations

from torch import Tensor

from fxfuse.internals.aten import call_again
from fxfuse.internals.fakes import tensors_in
from fxfuse.ir.program import mapped
from fxfuse.ir.values import Op, Value
from fxfuse.passes.edit.emitter import Emitter
from fxfuse.passes.lift.views import EXPANDS, RESHAPES


def can_be_called_again(view: Op) -> bool:
    return view.name in (*RESHAPES, *EXPANDS) or (len(view.reads) == 1 and view.first is view.reads[0])


def taken_again(emit: Emitter, value: Value, tensors: dict[Value, Tensor]) -> Tensor:
    """`tensors` has the new tensor, and gets each view on the way from it."""
    if value not in tensors:
        op, shape = value.op, [emit.size(size) for size in value.shape]
        assert op is not None
        source = taken_again(emit, op.first, tensors)
        source = source if op.mode.grad else source.detach()
        if op.name in (*RESHAPES, *EXPANDS) and source.dtype == value.dtype:
            tensors[value] = source.expand(shape) if op.name in EXPANDS else source.view(shape)
        else:
            tensors[value] = called_again(value, source)
    return tensors[value]


def called_again(value: Value, operand: Tensor) -> Tensor:
    assert value.op is not None
    args = mapped(lambda x: operand if isinstance(x, Value) else x, value.op.args)
    return tensors_in(call_again(value.op.target, args))[value.slot]

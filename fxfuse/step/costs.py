"""The time of one kernel, and what it allocates inside."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch.fx import Node, map_arg
from torch.utils.flop_counter import flop_registry

from fxfuse.internals.aten import arguments_of
from fxfuse.internals.fakes import tensors_in
from fxfuse.internals.tracing import size_hint
from fxfuse.ir.program import Program
from fxfuse.passes.edit.prices import price_of
from fxfuse.planner.blocks import block_bytes, step_bytes
from fxfuse.planner.cost import Cost, loop_cost, matmul_cost
from fxfuse.planner.machine import Machine
from fxfuse.step.calls import is_ours, name_of, value_of

_FORWARD_SHARE = 0.25  # of the time of an op whose backward makes its blocks again
_UNPRICED_PASSES = 4  # over its operands, for an op that no rule put there
# A stream's scratch over its price. The most that was measured is 1.5 in a backward, and a limit must hold.
_STREAM_BACKWARD, _ATTENTION_FORWARD = 1.75, 0.7
_LOOP_FLOPS = 4
_MATMULS = ("mm", "addmm", "bmm", "baddbmm")
# These CPU kernels work on a copy of their operands, and some of their result.
_COPYING = ("convolution", "convolution_backward", "sort")
_WITHOUT_BLOCKS = ("snapshot", "tile_bounds", "tile_lists", "segment_offsets")


def library_cost(node: Node, machine: Machine, read_bytes: int, written_bytes: int, trains: bool) -> Cost:
    name, moved = name_of(node), loop_cost(machine, read_bytes, written_bytes)
    if name in _MATMULS:
        left, right = (value_of(x) for x in list[Any](node.args)[-2:])
        *batch, rows, depth, columns = (size_hint(x) or 1 for x in (*left.shape, right.shape[-1]))
        return matmul_cost(machine, left.dtype, math.prod(batch), rows, columns, depth)
    if is_ours(node) and name not in _WITHOUT_BLOCKS:
        return _our_cost(node, machine, moved, read_bytes + written_bytes, trains)
    scratch = (read_bytes + written_bytes) * (name in _COPYING and not machine.on_gpu)
    tensors = tensors_in(value_of(node))
    arithmetic = _flops(node) / machine.matmul_rate(tensors[0].dtype) if tensors else 0.0
    return Cost(moved.seconds + arithmetic, scratch_bytes=scratch)


def fused_cost(nodes: Sequence[Node], machine: Machine, read_bytes: int, written_bytes: int) -> Cost:
    counts = (size_hint(x.numel()) or 0 for node in nodes for x in tensors_in(value_of(node))[:1])
    return loop_cost(machine, read_bytes, written_bytes, _LOOP_FLOPS * sum(counts))


def _our_cost(node: Node, machine: Machine, moved: Cost, operand_bytes: int, trains: bool) -> Cost:
    name, price = name_of(node), price_of(node)
    if price is None:
        scratch = min(block_bytes(machine.on_gpu), operand_bytes)
        return Cost(_UNPRICED_PASSES * moved.seconds, scratch_bytes=scratch)
    is_backward = name.endswith("backward")
    share = 1 - _FORWARD_SHARE if is_backward else _FORWARD_SHARE if trains else 1
    # A price of none leaves out the few steps of scores that an attention's PyTorch path holds.
    steps = min(step_bytes(machine.on_gpu) * (4 if is_backward else 2), operand_bytes)
    scratch = price.scratch_bytes or steps
    if name == "stream_backward":
        scratch = int(scratch * _STREAM_BACKWARD)
    elif name == "stream" and Program.from_text(arguments_of(node)["program"]).attention:
        scratch = int(scratch * _ATTENTION_FORWARD)
    return Cost(price.seconds * share, scratch_bytes=scratch)


def _flops(node: Node) -> int:
    """By torch's formulas, for convolutions and attention."""
    packet = getattr(node.target, "overloadpacket", None)
    if packet not in flop_registry:
        return 0
    args: Any = map_arg(node.args, value_of)
    kwargs: Any = map_arg(node.kwargs, value_of)
    return size_hint(flop_registry[packet](*args, **kwargs, out_val=value_of(node))) or 0

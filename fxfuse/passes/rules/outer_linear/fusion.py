"""One call of `outer_linear` that stands for all the chunks of a loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fxfuse.ir.index import Axis, Index, axes_in
from fxfuse.ir.terms import Element
from fxfuse.kernels.dtypes import wide_dtype
from fxfuse.kernels.outer_linear.op import outer_linear
from fxfuse.options import Options
from fxfuse.passes.algebra.expander import Expander
from fxfuse.passes.algebra.product import Product
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.rules.outer_linear.descent import Chunk
from fxfuse.passes.rules.outer_linear.roles import DIMS, Roles, spans


@dataclass(frozen=True)
class Fusion:
    """`cut` is the role of the dim that the loop runs over, such as "i" for chunks of rows.

    Operands that have that dim are joined along it. The others are the same in every chunk.
    """

    chunks: tuple[Roles, ...]
    cut: str
    output: dict[str, tuple[Axis, ...]]  # the result's axes, by role
    addends: tuple[Product, ...]  # those that are no bias

    def build(self, emit: Emitter, dtype: torch.dtype, options: Options) -> Labeled:
        first = self.chunks[0].operands
        a, b, weight = (self._operand(emit, name, dtype) for name in ("a", "b", "weight"))
        bias = self._operand(emit, "bias", dtype) if "bias" in first else None
        masks = any(chunk.operands["between"].may_be_zero for chunk in self.chunks)
        divides = not masks and not all(chunk.operands["between"].is_one for chunk in self.chunks)
        result = outer_linear(
            a,
            b,
            weight.flatten(1),
            None if masks else bias,
            self._operand(emit, "between", wide_dtype(dtype), inverts=True) if divides else None,
            kernels=options.kernels,
            memory_budget=options.memory_budget,
        )
        if masks:
            result = result * self._operand(emit, "between", wide_dtype(dtype)).unsqueeze(-1)
            result = result if bias is None else result + bias
        groups = [self.output[role] for role in "nijz"]
        for addend in self.addends:
            result = result + addend.tensor(emit, groups, result)
        if any(chunk.operands["after"].may_be_zero for chunk in self.chunks):
            result = result * self._operand(emit, "after", wide_dtype(dtype))
        elif not all(chunk.operands["after"].is_one for chunk in self.chunks):
            result = result / self._operand(emit, "after", wide_dtype(dtype), inverts=True)
        return emit.ungrouped(result, groups)

    def _operand(self, emit: Emitter, name: str, dtype: torch.dtype, inverts: bool = False) -> Tensor:
        dims, main = DIMS[name], self.chunks[0].operands["a"].factors[0]
        like = emit.tensor(main.value, main.time)
        parts = []
        for chunk in self.chunks if self.cut in dims else self.chunks[:1]:
            product = chunk.operands[name].inverse() if inverts else chunk.operands[name]
            parts.append(product.tensor(emit, [chunk.axes(role) for role in dims], like, dtype))
        return torch.cat(parts, dims.index(self.cut)) if parts[1:] else parts[0]


def fusion_of(expander: Expander, chunks: Sequence[Chunk], order: Sequence[Index]) -> Fusion | None:
    """`order` is the result's index, outermost first."""
    for chunk in chunks if chunks[1:] else ():  # lifting splits axes, so it comes before their roles
        for product in (chunk.product, chunk.after, *chunk.addends):
            for element in product.reads:
                _origin(expander, element)
    axes = axes_in(order)
    arranged = [_arranged(chunk, axes) for chunk in chunks]
    found = [pair[0] for pair in arranged if pair]
    if len(found) < len(chunks) or not (chunks[1:] or found[0].is_full) or not arranged[0]:
        return None
    joined, addends = chunks[0].joined, arranged[0][1]
    if any(pair and pair[1] for pair in arranged) and (joined or not chunks[1:]):
        return None
    for cut in "ij" if joined else "cem":
        keys = [_signature(expander, roles, chunk, found[0], cut) for roles, chunk in zip(found, chunks)]
        if not chunks[1:] or (keys[0] is not None and all(key == keys[0] for key in keys)):
            output = {role: found[0].axes(role) for role in "nijz"}
            if joined:
                output[cut] = (*axes_in([joined]), *output[cut][len(chunks[0].loop.axes) :])
            is_outer = all(role == cut and chunks[1:] or found[0].groups[role] for role in "ijce")
            return Fusion(tuple(found), cut, output, addends) if is_outer else None
    return None


def _arranged(chunk: Chunk, order: Sequence[Axis]) -> tuple[Roles, tuple[Product, ...]] | None:
    """Its roles in the result's order, and the addends that are no bias."""
    roles, loop = chunk.roles(), axes_in([chunk.loop]) if chunk.joined else ()
    if roles is None:
        return None
    cut = order.index(chunk.joined.axes[0]) if chunk.joined else len(order)

    def rank(axis: Axis) -> int:
        return order.index(axis) if axis in order else cut

    groups = dict(roles.groups)
    for role in "nijz":
        groups[role] = tuple(sorted(groups[role], key=lambda axis: -1 if axis in loop else rank(axis)))
    present = {axis for role in "nijz" for axis in groups[role]}
    outside = [x for product in (chunk.after, *chunk.addends) for x in product.reads]
    if not all(set(x.axes) <= present for x in outside):
        return None
    roles = replace(roles, groups=groups).with_operands(after=chunk.after)
    if min(map(rank, groups["j"]), default=cut) < min(map(rank, groups["i"]), default=cut):
        roles = roles.mirrored()
    for bias in chunk.addends:
        if bias.factors and all(spans(groups, "bias", x.axes) for x in bias.reads):
            return roles.with_operands(bias=bias), tuple(x for x in chunk.addends if x is not bias)
    return roles, chunk.addends


def _origin(expander: Expander, element: Element) -> Element:
    return expander.before_moves(element, expander.source(element).moves) or element


def _signature(expander: Expander, roles: Roles, chunk: Chunk, first: Roles, cut: str) -> object:
    """All that must be the same in every chunk, over the first one's axes. None if the loop is not `cut`."""
    loop = axes_in([chunk.loop]) if chunk.joined else ()
    if roles.axes(cut)[: len(loop)] != loop:
        return None
    summed = [role for role in "mce" if role != cut]
    sizes = [[axis.size for axis in roles.axes(role)] for role in summed]
    names = {x: Index.of(y) for role in summed for x, y in zip(roles.axes(role), first.axes(role))}

    def key(element: Element) -> object:
        origin = _origin(expander, element).substitute(names)
        return origin.value, origin.index, origin.value.storage.last_write(origin.time), element.dtype

    shared = {
        name: ([*map(key, x.factors)], [*map(key, x.divisors)], x.scale, [repr(n) for n in x.symbolic])
        for name, x in roles.operands.items()
        if cut not in DIMS[name]
    }
    output = [roles.axes(role)[len(loop) if role == cut else 0 :] for role in "nijz"]
    return sizes, shared, output

"""A rewrite's new code, and the code that it would replace, as functions at the example's sizes."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.internals.aten import call_again
from fxfuse.internals.fakes import new_fake_mode, tensors_in, tree_map_only
from fxfuse.internals.symbols import SYMBOLIC, ExampleSymbols
from fxfuse.ir.index import axes_in
from fxfuse.ir.values import Op, Storage, Value
from fxfuse.passes.algebra.readers import spared
from fxfuse.passes.edit.emitter import Emitter, Labeled
from fxfuse.passes.edit.layout import laid_out_like
from fxfuse.passes.lift.origins import values_behind
from fxfuse.passes.site import Proposal, Site

Read = Callable[[Value], Tensor]


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    trains: bool

    def made(self) -> Tensor:
        """Near 1, so that no arithmetic meets a slow special value."""
        span = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        memory = torch.linspace(0.5, 1, span, device=self.device).to(self.dtype)
        return memory.as_strided(self.shape, self.strides).detach().requires_grad_(self.trains)


class Candidate:
    def __init__(self, site: Site, compute: Callable[[Read], Tensor]) -> None:
        self._compute, symbols = compute, ExampleSymbols(site.sweep.symbols)
        self.inputs: dict[Value, Input] = {}

        def noted(value: Value) -> Tensor:
            shape, strides = (tuple(map(symbols.passed, x)) for x in (value.fake.shape, value.fake.stride()))
            self.inputs[value] = Input(shape, strides, value.dtype, value.fake.device, site.needs_grad(value))
            return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.fake.device)

        with new_fake_mode():
            compute(noted)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return [self._compute(dict(zip(self.inputs, tensors, strict=True)).__getitem__)]

    @property
    def can_run(self) -> bool:
        """Made-up indices could be out of range."""
        return all(value.is_inexact or value.dtype == torch.bool for value in self.inputs)


def as_proposed(site: Site, proposal: Proposal) -> Candidate:
    symbols, root = ExampleSymbols(site.sweep.symbols), proposal.root

    def compute(read: Read) -> Tensor:
        emit = Emitter(symbols, lambda value, _: read(value))
        result = proposal.build(emit)
        if isinstance(result, Labeled):
            result = emit.grouped(result, [axes_in([entry]) for entry in root.index])
        return laid_out_like(result, root.value.fake, symbols)

    return Candidate(site, compute)


def as_written(site: Site, proposal: Proposal, needed: Collection[Storage]) -> Candidate | None:
    """The ops that the proposal would remove. `needed` is what its new code reads."""
    root, symbols = proposal.root, ExampleSymbols(site.sweep.symbols)

    def behind(passes: Callable[[Value, Op], bool]) -> set[Op]:
        return {op for x, op in values_behind([root.value], root.time, passes) if op and passes(x, op)}

    gone = set(spared(site, behind(lambda value, op: bool(op.name) and value.storage not in needed)))
    ops = sorted(behind(lambda _, op: op in gone), key=lambda op: op.time)
    made = {value.storage for op in ops if not (op.is_view or op.written) for value in op.results}
    if any(op.name == "literal" or not made.issuperset(x.storage for x in op.written) for op in ops):
        return None

    def compute(read: Read) -> Tensor:
        tensors: dict[Value, Tensor] = {}
        for op in ops:
            args: Any = tree_map_only(SYMBOLIC, symbols.passed, op.args)
            args = tree_map_only(Value, lambda x: tensors[x] if x in tensors else read(x), args)
            device = root.value.fake.device
            dtype = op.mode.autocast_dtype(device)
            with torch.autocast(device.type, dtype, enabled=dtype is not None):
                tensors.update(zip(op.results, tensors_in(call_again(op.target, args))))
        return tensors[root.value]

    return Candidate(site, compute)

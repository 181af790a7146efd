"""What a program computes on one block, as ordinary PyTorch. With whole tensors, this is its definition."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fxfuse.ir.program import Count, Device, Program, Ref, Result, Step, mapped
from fxfuse.kernels.stream.combiners import COMBINERS, Parts
from fxfuse.kernels.stream.functions import call


class Block:
    """Runs the steps. The first of `sizes` are the block's lengths."""

    def __init__(
        self,
        program: Program,
        sizes: Sequence[Any],
        reads: Sequence[Tensor],
        device: torch.device,
        runs: bool = True,
    ) -> None:
        """Unless it `runs` them all now, a step runs when its value is first needed."""
        self.sizes, self.device, self._values = sizes, device, dict[int, Any](enumerate(reads))
        self._steps = dict(enumerate(program.steps, len(reads)))
        for number in self._steps if runs else ():
            self._run(number)

    def __getitem__(self, ref: Ref) -> Tensor:
        if ref.number not in self._values:
            self._run(ref.number)
        value = self._values[ref.number]
        return value if ref.slot is None else value[ref.slot]

    def _run(self, number: int) -> None:
        step = self._steps[number]
        self._values[number] = self.called(step, self.given(step.args))

    def called(self, step: Step, args: Any) -> Any:
        with (
            torch.autocast(self.device.type, step.autocast, cache_enabled=False)
            if step.autocast
            else nullcontext()
        ):
            if not step.grad:
                args = mapped(lambda x: x.detach() if isinstance(x, Tensor) else x, args)
            return call(step.function, args)

    def parts(self, result: Result) -> Iterator[Tensor]:
        parts = COMBINERS[result.combiner].partial(self[result.value], **self.given(result.args))
        return (x.to(dtype) for x, dtype in zip(parts, result.dtypes, strict=True))

    def gradient(self, result: Result, parts: Parts, grad: Tensor) -> Tensor:
        """Of the result's value in this block."""
        x = self[result.value].detach()
        return COMBINERS[result.combiner].gradient(x, parts, grad, **self.given(result.args)).to(x.dtype)

    def given(self, args: Any, value_of: Callable[[Ref], Any] | None = None) -> Any:
        def given(x: Any) -> Any:
            if isinstance(x, Ref):
                return value_of(x) if value_of else self[x]
            return x.at(self.sizes) if isinstance(x, Count) else self.device if isinstance(x, Device) else x

        return mapped(given, args)

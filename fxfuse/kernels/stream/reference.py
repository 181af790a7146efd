"""What a program computes on one block, as ordinary PyTorch. With whole tensors, this is its definition."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from fxfuse.ir.program import Count, Device, Program, Ref, Result, mapped
from fxfuse.kernels.stream.combiners import COMBINERS, Parts
from fxfuse.kernels.stream.functions import call


class Block:
    """Runs the steps. The first of `sizes` are the block's lengths."""

    def __init__(
        self, program: Program, sizes: Sequence[Any], reads: Sequence[Tensor], device: torch.device
    ) -> None:
        self._sizes, self._device, self._values = sizes, device, list[Any](reads)
        for step in program.steps:
            with (
                torch.autocast(device.type, step.autocast, cache_enabled=False)
                if step.autocast
                else nullcontext()
            ):
                args = self._given(step.args)
                if not step.grad:
                    args = mapped(lambda x: x.detach() if isinstance(x, Tensor) else x, args)
                self._values.append(call(step.function, args))

    def __getitem__(self, ref: Ref) -> Tensor:
        value = self._values[ref.number]
        return value if ref.slot is None else value[ref.slot]

    def parts(self, result: Result) -> Iterator[Tensor]:
        parts = COMBINERS[result.combiner].partial(self[result.value], **self._given(result.args))
        return (x.to(dtype) for x, dtype in zip(parts, result.dtypes, strict=True))

    def gradient(self, result: Result, parts: Parts, grad: Tensor) -> Tensor:
        """Of the result's value in this block."""
        x = self[result.value].detach()
        return COMBINERS[result.combiner].gradient(x, parts, grad, **self._given(result.args)).to(x.dtype)

    def _given(self, args: Any) -> Any:
        def given(x: Any) -> Any:
            if isinstance(x, Ref):
                return self[x]
            return x.at(self._sizes) if isinstance(x, Count) else self._device if isinstance(x, Device) else x

        return mapped(given, args)

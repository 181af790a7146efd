"""The call that is measured."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.capture.snapshot import Snapshot
from fxfuse.internals.fakes import tensors_in, tree_map_only

Contender = Callable[..., Any]


class Step:
    """One call, forward or forward and backward, that any contender can make.

    With `accumulates`, it calls `backward()` as a training loop does, which a reentrant checkpoint needs.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        parameters: list[Tensor],
        backward: bool,
        check_result: Callable[[Any], None] = lambda _: None,
        input_gradients: bool = True,
        accumulates: bool = False,
    ) -> None:
        self.args = with_gradients(args) if backward and input_gradients else args
        self.kwargs = with_gradients(kwargs) if backward and input_gradients else kwargs
        self.leaves = [x for x in tensors_in((self.args, self.kwargs, parameters)) if x.requires_grad]
        self.backward, self.check_result, self.accumulates = backward, check_result, accumulates
        self.output_gradients: list[Tensor] = []

    def __call__(self, contender: Contender) -> list[Tensor]:
        with torch.set_grad_enabled(self.backward):
            result = contender(*self.args, **self.kwargs)
        self.check_result(result)
        outputs = tensors_in(result)
        return [*outputs, *self.gradients(outputs)] if self.backward else outputs

    def gradients(self, outputs: list[Tensor]) -> Sequence[Tensor]:
        outputs = [x for x in outputs if x.requires_grad]
        if not outputs:
            raise ValueError("there is no backward pass to measure: no output of the model needs a gradient")
        self.output_gradients = self.output_gradients or [torch.randn_like(x) for x in outputs]
        if not self.accumulates:
            return torch.autograd.grad(outputs, self.leaves, self.output_gradients, materialize_grads=True)
        earlier = [x.grad for x in self.leaves]
        try:
            for leaf in self.leaves:
                leaf.grad = None
            torch.autograd.backward(outputs, self.output_gradients)
            return [torch.zeros_like(x) if x.grad is None else x.grad for x in self.leaves]
        finally:
            for leaf, gradient in zip(self.leaves, earlier):
                leaf.grad = gradient

    def undone(self, contender: Contender) -> Snapshot:
        """A model may write to its inputs or buffers, and each contender must start from the same ones."""
        snapshot = Snapshot(contender, self.args, self.kwargs)
        snapshot.save_values()
        return snapshot

    def results(self, contender: Contender, seed: int) -> list[Tensor]:
        with self.undone(contender):
            torch.manual_seed(seed)
            return [x.detach().to("cpu", copy=True) for x in self(contender)]


def with_gradients(inputs: Any) -> Any:
    def leaf(x: Tensor) -> Tensor:
        return x.detach().requires_grad_() if x.is_floating_point() or x.is_complex() else x

    return tree_map_only(Tensor, leaf, inputs)

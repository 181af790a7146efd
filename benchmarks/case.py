"""What a benchmark is made of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch._functorch.config
from torch import Tensor

import fxfuse
from fxfuse.measure.step import Contender

EAGER, COMPILED, OURS = "eager", "torch.compile", "fxfuse"
BUDGETED, ACTIVATION_MEMORY_BUDGET = "memory budget", 0.5


@dataclass(frozen=True)
class Setting:
    """What all cases of one results file share."""

    size: str
    device: str
    lower: str = "inductor"

    @property
    def on_gpu(self) -> bool:
        return torch.device(self.device).type == "cuda"


@dataclass(frozen=True)
class Subject:
    """A model and its inputs. `flops` is the least that the forward pass needs, where that is known."""

    model: Contender
    args: tuple[Tensor, ...]
    flops: int | None = None
    writes_inputs: bool = False
    is_random: bool = False


class Entrant(NamedTuple):
    """Makes one contender."""

    make: Callable[[Subject], Contender]
    compiles: bool = False


@dataclass(frozen=True)
class Case:
    """With `apart`, each contender that compiles is a job of its own."""

    suite: str
    name: str
    training: bool
    builder: Callable[..., Subject]
    sizes: Mapping[str, Any]
    dtype: torch.dtype
    entrants: Mapping[str, Entrant]
    apart: bool = False

    @property
    def key(self) -> str:
        return f"{self.suite}/{self.name}/{'training' if self.training else 'forward'}"

    def build(self, device: str, **other_sizes: int) -> Subject:
        torch.manual_seed(0)
        usual = torch.get_default_dtype()
        torch.set_default_dtype(self.dtype)
        try:
            with torch.device(device):
                return self.builder(**{**self.sizes, **other_sizes})
        finally:
            torch.set_default_dtype(usual)


def named_sizes(builder: Callable[..., Subject], sizes: Sequence[int]) -> dict[str, int]:
    return dict(zip(inspect.signature(builder).parameters, sizes))


def stock_ways(setting: Setting, training: bool = False) -> dict[str, Entrant]:
    """With fxfuse. In training, torch.compile may also trade saved activations for time."""
    entrants = {
        EAGER: Entrant(lambda subject: subject.model),
        COMPILED: Entrant(lambda subject: torch.compile(subject.model), compiles=True),
        OURS: Entrant(lambda subject: fxfuse.optimize(subject.model, lower=setting.lower), compiles=True),
    }
    return entrants | ({BUDGETED: Entrant(_within_a_budget, compiles=True)} if training else {})


def _within_a_budget(subject: Subject) -> Contender:
    def backend(gm: torch.fx.GraphModule, inputs: list[Tensor]) -> Contender:
        with torch._functorch.config.patch(activation_memory_budget=ACTIVATION_MEMORY_BUDGET):
            return torch._inductor.compile(gm, inputs)

    return torch.compile(subject.model, backend=backend)

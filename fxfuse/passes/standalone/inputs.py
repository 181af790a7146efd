"""Stand-ins for a graph's example inputs, with symbols for their sizes and numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fxfuse.internals.fakes import FakeTensorMode, faking, new_fake_mode, tree_leaves, tree_map_only
from fxfuse.internals.symbols import SYMBOLIC, Symbols, expression_of
from fxfuse.internals.tracing import size_hint
from fxfuse.passes.edit.layout import memory_order
from fxfuse.passes.shape_prop import flat_inputs

Values = Mapping[sympy.Symbol, Any]
_CONSTANTS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device)


class Freedom(Enum):
    """Which sizes become symbols. torch takes a symbol to be 2 or more."""

    WITH_BATCH_OF_ONE = auto()  # a first dim of size 1 too, traced as 2
    ABOVE_ONE = auto()
    NONE = auto()


def plain_inputs(gm: GraphModule, args: Sequence[Any]) -> list[Any]:
    """One for each placeholder, with plain numbers and sizes."""
    given = flat_inputs(gm, args)
    for leaf in tree_leaves(given):
        if not isinstance(leaf, (Tensor, *SYMBOLIC, *_CONSTANTS)):
            raise TypeError(f"an example input holds a {type(leaf).__name__}, not a tensor or a plain value")
    return tree_map_only(SYMBOLIC, size_hint, given)


class SymbolicInputs:
    """`fakes` are like the inputs, and `example` has the true value of each symbol in them."""

    def __init__(self, inputs: list[Any], freedom: Freedom, device: torch.device) -> None:
        self.mode, self.example = new_fake_mode(), dict[sympy.Symbol, Any]()
        self.symbols, self._freedom, self._device = Symbols(self.mode.shape_env), freedom, device
        self.fakes: list[Any] = tree_map_only((Tensor, int, float), self._stand_in, inputs)

    def at(self, values: Values) -> list[Any]:
        """The inputs with these numbers for the symbols."""
        mode = new_fake_mode()

        def evaluated(fake: Any) -> Any:
            if not isinstance(fake, Tensor):
                return value_of(fake, values)
            return _like(fake, mode, fake.device, lambda size: value_of(size, values))

        return tree_map_only((Tensor, *SYMBOLIC), evaluated, self.fakes)

    def _stand_in(self, given: Any) -> Any:
        is_fixed = self._freedom is Freedom.NONE or isinstance(given, (bool, nn.Parameter))
        if not isinstance(given, Tensor):
            return given if is_fixed else self._note(self.symbols.new_number(given, self._name()), given)
        if given.layout != torch.strided or given.is_nested:
            raise TypeError("rewrite takes plain strided tensors, not sparse or nested ones")
        fake = _like(given, self.mode, self._device if given.is_meta else given.device, size_hint)
        if is_fixed:
            return fake
        shape = [self._size(size, dim) for dim, size in enumerate(fake.shape)]
        with faking(self.mode):
            order = memory_order(fake, self.symbols)
            dense = torch.empty_permuted(shape, order, dtype=fake.dtype, device=fake.device)
        return _with_grad_like(dense, given)

    def _size(self, size: int, dim: int) -> Any:
        is_batch = size == 1 and dim == 0 and self._freedom is Freedom.WITH_BATCH_OF_ONE
        if size < 2 and not is_batch:
            return size
        return self._note(self.symbols.new_size(max(size, 2), self._name()), size)

    def _name(self) -> str:
        return f"input{len(self.example)}"

    def _note(self, scalar: Any, value: Any) -> Any:
        if isinstance(scalar, SYMBOLIC):
            self.example[expression_of(scalar)] = value
        return scalar


def value_of(scalar: Any, values: Values) -> Any:
    """None where it depends on data."""
    if not isinstance(scalar, SYMBOLIC):
        return scalar
    number = sympy.sympify(expression_of(scalar).xreplace(values))
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(scalar)]
    return None if number.free_symbols else kind(number)


def _like(tensor: Tensor, mode: FakeTensorMode, device: torch.device, number: Callable[[Any], Any]) -> Tensor:
    shape, strides = ([number(size) for size in sizes] for sizes in (tensor.shape, tensor.stride()))
    with mode:
        return _with_grad_like(torch.empty_strided(shape, strides, dtype=tensor.dtype, device=device), tensor)


def _with_grad_like(fake: Tensor, tensor: Tensor) -> Tensor:
    """The graph may write to an input that needs a gradient only if that is no leaf."""
    fake.requires_grad_(tensor.requires_grad)
    return fake if tensor.is_leaf else fake.clone()

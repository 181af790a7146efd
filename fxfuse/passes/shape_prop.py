"""Gives every node a shape, dtype and strides without computing anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from fxfuse.errors import ShapeError
from fxfuse.internals.aten import changes_metadata
from fxfuse.internals.fakes import (
    FakeTensor,
    FakeTensorMode,
    fake_mode_of,
    faking,
    new_fake_mode,
    tensor_metadata,
    tree_leaves,
    tree_map_only,
)
from fxfuse.internals.symbols import Symbols, expression_of
from fxfuse.ir.equation import einsum_shape
from fxfuse.passes.flow.targets import name_of

_FAKE = "fxfuse_fake"
_DYNAMO_FAKE = "example_value"


def fake_of(node: Node) -> Any:
    """The node's value with fake tensors in it, or None."""
    return node.meta.get(_FAKE, node.meta.get(_DYNAMO_FAKE))


def annotate(node: Node, fake: Any) -> None:
    node.meta[_FAKE] = fake
    if isinstance(fake, torch.Tensor):
        node.meta["tensor_meta"] = _metadata(fake)
    elif any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(fake)):
        node.meta["tensor_meta"] = tree_map_only(torch.Tensor, _metadata, fake)


def annotate_new(node: Node, fake: Any) -> None:
    """Inductor's cache and DDP's splitter expect Dynamo's annotation on every node."""
    annotate(node, fake)
    node.meta[_DYNAMO_FAKE] = fake


def forget_fakes(module: GraphModule) -> None:
    for node in module.graph.nodes:
        node.meta.pop(_FAKE, None)
        node.meta.pop(_DYNAMO_FAKE, None)


def _metadata(tensor: torch.Tensor) -> Any:
    return None if tensor.is_nested else tensor_metadata(tensor, include_contiguity=False)


class EfficientShapeProp(Interpreter):
    """Sets `node.meta["tensor_meta"]` (`.shape`, `.dtype`, `.stride`) on every node that gives tensors.

    It takes graphs from `symbolic_trace`, Dynamo and export, and real, meta or fake inputs. No
    intermediate is allocated, and the module and the inputs stay as they are. The hooks of a layer
    that the graph calls run, on fake tensors, since they may change its result.
    """

    module: GraphModule

    def __init__(self, gm: GraphModule) -> None:
        if not isinstance(gm, GraphModule):
            raise TypeError(f"EfficientShapeProp needs a torch.fx.GraphModule, not {type(gm).__name__}")
        super().__init__(gm)
        self.extra_traceback = False

    def propagate(self, *args: Any) -> Any:
        """Annotates the graph for these inputs, and returns its result as fake tensors."""
        if not was_traced_with(self.module, args):
            return self.graph.process_outputs(self.propagate_flat(flat_inputs(self.module, args)))
        if any(changes_metadata(name_of(node)) for node in self.graph.nodes):  # it changed earlier fakes
            return self.propagate_flat(_traced_inputs(self.module))
        return self.reuse()

    def propagate_flat(self, args: Sequence[Any]) -> Any:
        """For inputs that go one to a placeholder, which an exported module's nested ones do not."""
        self._mode: FakeTensorMode = fake_mode_of(args) or new_fake_mode()
        self._fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        tensors = [*tree_leaves(args), *self.module.parameters(), *self.module.buffers()]
        devices = (x.device for x in tensors if isinstance(x, torch.Tensor) and not x.is_meta)
        self._device = next(devices, torch.device("cpu"))
        inputs = self._faked(args)
        # The graph may switch either of these and then fail.
        with faking(self._mode), torch.set_grad_enabled(torch.is_grad_enabled()):
            return self.run(*inputs, enable_io_processing=False)

    def reuse(self) -> Any:
        """Annotates a Dynamo graph from the fake values and symbolic sizes that it holds."""
        for node in self.graph.nodes:
            if node.op == "output":
                annotate(node, torch.fx.map_arg(node.args[0], fake_of))
            else:
                annotate(node, node.meta.get(_DYNAMO_FAKE))
        return fake_of(self.graph.output_node())

    def run_node(self, n: Node) -> Any:
        try:
            result = super().run_node(n)
        except Exception as error:
            cause = self._einsum_fault(n) or error
            raise ShapeError(f"shapes cannot be propagated through {n.format_node()}: {cause}") from error
        annotate(n, result)
        return result

    def placeholder(self, target: Any, args: Any, kwargs: Any) -> Any:
        return next(self.args_iter)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        return self._faked(super().get_attr(target, args, kwargs))

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        original = self.fetch_attr(target)
        module = object.__new__(type(original))  # takes any attribute that the call sets
        vars(module).update(vars(original))  # a parametrized layer refuses copy.copy
        state = self._faked({**dict(module.named_parameters()), **dict(module.named_buffers())})
        return torch.func.functional_call(module, state, args, kwargs)

    def _einsum_fault(self, node: Node) -> ValueError | None:
        if node.target is torch.einsum and isinstance(node.args[0], str):
            equation, *operands = tree_leaves(self.fetch_args_kwargs_from_env(node)[0])
            try:
                einsum_shape(equation, *(operand.shape for operand in operands))
            except ValueError as fault:
                return fault
        return None

    def _faked(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, self._fake, tree)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._fakes:
            # A fake is copied too, as the graph may reshape it in place.
            if tensor.is_meta or isinstance(tensor, FakeTensor):
                device = self._device if tensor.is_meta else tensor.device
                with faking(self._mode):
                    fake = torch.empty_strided(
                        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device
                    )
                    fake.requires_grad_(tensor.requires_grad)
                    fake = fake if tensor.is_leaf else fake.clone()
            else:
                fake = self._mode.from_tensor(tensor, static_shapes=True)
            self._fakes[id(tensor)] = tensor, fake
        return self._fakes[id(tensor)][1]


def flat_inputs(gm: GraphModule, args: Sequence[Any]) -> list[Any]:
    """One for each placeholder."""
    placeholders = gm.graph.find_nodes(op="placeholder")
    given = list(gm.graph.process_inputs(*args))
    names = [str(node.target) for node in placeholders]
    named = [node for node in placeholders if not str(node.target).startswith("*")]
    given += [node.args[0] for node in named[len(given) :] if node.args]
    takes_more = any(name.count("*") == 1 for name in names)
    if len(given) < len(named) or (len(given) > len(named) and not takes_more):
        raise TypeError(
            f"the graph takes {len(named)} inputs ({', '.join(names)}), but the example has {len(args)}"
        )
    values, more = dict(zip(named, given)), given[len(named) :]
    return [values.get(node, {} if name[:2] == "**" else more) for node, name in zip(placeholders, names)]


def _traced_inputs(gm: GraphModule) -> list[Any]:
    return [node.meta.get(_DYNAMO_FAKE) for node in gm.graph.find_nodes(op="placeholder")]


def was_traced_with(gm: GraphModule, args: Sequence[Any]) -> bool:
    """Whether Dynamo's fakes in the graph are those of these inputs."""
    traced = _traced_inputs(gm)
    mode = fake_mode_of(traced)
    if mode is None or len(traced) != len(args):
        return False
    symbols = Symbols(mode.shape_env)

    def describe(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return symbols.example(expression_of(value))
        return value.dtype, [describe(size) for size in (*value.shape, *value.stride())]

    return all(describe(fake) == describe(given) for fake, given in zip(traced, args))

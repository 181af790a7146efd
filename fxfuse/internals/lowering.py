"""The graphs of ATen calls that AOTAutograd makes of Dynamo's, between its partitioner and their compiler."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch import nn
from torch.autograd import Function
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

# Otherwise autograd holds the gradients of the results until the whole backward has run.
FREES_TANGENTS = hasattr(Function, "boxed_grads_call")


class Lowered(NamedTuple):
    """The forward gives `results` values to its caller, and then all that it saves."""

    forward: GraphModule
    backward: GraphModule | None
    results: int
    weights: Collection[int] = ()  # which of the forward's inputs are parameters
    copies_images: bool = False  # Inductor copies a convolution's inputs to put their channels last


class Edits(NamedTuple):
    """Each may change what it is given."""

    whole: Callable[[GraphModule], None] = lambda _: None  # both passes in one graph, before they are parted
    parted: Callable[[Lowered], None] = lambda _: None


class _Traced(BaseException):
    """Ends a compile. It is no `Exception`, so that nothing reports it as a failure."""


def by_inductor(
    gm: GraphModule,
    inputs: Sequence[Any],
    config: Mapping[str, Any],
    edits: Edits,
    key: str,
    compile_graph: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """`key` tells the cache what the edits would do."""
    from torch._inductor import compile_fx
    from torch._inductor import config as defaults

    from fxfuse.internals.scheduler import Partitioner, config_for

    copies_images, parted = config.get("layout_optimization", defaults.layout_optimization), edits.parted
    edits = edits._replace(parted=lambda graphs: parted(graphs._replace(copies_images=copies_images)))

    def compile_one(graph: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("is_inference"):
            _edit_inference(graph, edits)
        with defaults.patch(config_for(graph)):
            return (compile_graph or compile_fx.compile_fx_inner)(graph, *args, **kwargs)

    theirs = config.get("custom_partitioner_fn") or defaults.custom_partitioner_fn
    partitioner = Partitioner(_then(theirs or _min_cut, edits, inputs), (key, theirs and theirs.uuid()))
    patches = {**config, "custom_partitioner_fn": partitioner}
    compiled: Any = compile_fx.compile_fx(gm, list(inputs), inner_compile=compile_one, config_patches=patches)
    return compiled


def by_aten(gm: GraphModule, inputs: Sequence[Any], edits: Edits) -> Callable[..., Any]:
    """Runs each call as it is, and saves what eager would unless the edits change that."""
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._functorch.aot_autograd import aot_module_simplified
    from torch._functorch.partitioners import default_partition

    def for_inference(graph: GraphModule, examples: Any) -> Any:
        _edit_inference(graph, edits)
        return boxed_nop(graph, examples)

    compilers: dict[str, Any] = {"fw_compiler": boxed_nop, "inference_compiler": for_inference}
    partition = _then(default_partition, edits, inputs)
    return aot_module_simplified(
        gm, list(inputs), partition_fn=partition, keep_inference_input_mutations=True, **compilers
    )


def traced(gm: GraphModule, inputs: Sequence[Any], config: Mapping[str, Any] | None, edits: Edits) -> Lowered:
    """What Inductor would be given under `config`, or without one what eager runs. Nothing is compiled."""
    from torch._functorch import config as autograd_config

    found: list[Lowered] = []

    def stop(*_: Any, **__: Any) -> None:
        raise _Traced

    def keep_and_stop(graphs: Lowered) -> None:
        found.append(graphs)
        stop()

    with suppress(_Traced), autograd_config.patch(enable_autograd_cache=False):
        if config is None:
            by_aten(gm, inputs, edits._replace(parted=keep_and_stop))
        else:
            by_inductor(gm, inputs, config, edits._replace(parted=found.append), "", stop)
    return found[-1]


def copy_for_backend(gm: GraphModule) -> GraphModule:
    """It has its own graph and bodies, and all that a backend reads from one of Dynamo's."""
    copied = GraphModule(gm, copy.deepcopy(gm.graph))
    vars(copied).update({name: x for name, x in vars(gm).items() if name not in (*vars(copied), "forward")})
    copied.meta = dict(gm.meta)
    for old, new in zip(gm.graph.nodes, copied.graph.nodes):
        if hasattr(old, "_dynamo_source"):
            new._dynamo_source = old._dynamo_source
    for name, body in list(copied.named_children()):
        if isinstance(body, GraphModule):
            setattr(copied, name, copy_for_backend(body))
    return copied


def _edit_inference(graph: GraphModule, edits: Edits) -> None:
    edits.whole(graph)
    edits.parted(Lowered(graph, None, len(outputs_of(graph))))


def _min_cut(*args: Any, **kwargs: Any) -> Any:
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    return min_cut_rematerialization_partition(*args, **kwargs)


def _then(partition: Callable[..., Any], edits: Edits, inputs: Sequence[Any]) -> Callable[..., Any]:
    def partitioned(joint: GraphModule, *args: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        edits.whole(joint)
        forward, backward = partition(joint, *args, **kwargs)
        # AOTAutograd merges inputs that share memory, and takes tensor subclasses apart.
        are_alike = len(forward.graph.find_nodes(op="placeholder")) == len(inputs)
        weights = {n for n, x in enumerate(inputs) if are_alike and isinstance(x, nn.Parameter)}
        edits.parted(Lowered(forward, backward, kwargs["num_fwd_outputs"], weights))
        return forward, backward

    return partitioned


def outputs_of(graph: GraphModule) -> list[Any]:
    return list(list[Any](graph.graph.output_node().args)[0])


def original_op_of(node: Node) -> str | None:
    """The ATen op whose decomposition has this call."""
    name = getattr(node.meta.get("original_aten"), "__name__", "")
    return name.split(".")[0].strip("_").removeprefix("native_") or None


def never_save(node: Node) -> None:
    """Tells the partitioner so, unless a checkpoint of the user's has decided."""
    node.meta.setdefault("recompute", CheckpointPolicy.PREFER_RECOMPUTE)


def is_tangent(node: Node) -> bool:
    return node.op == "placeholder" and "tangents" in str(node.target)


def is_saved_unchecked(node: Node) -> bool:
    """As `ctx.x = x` saves it. AOTAutograd finds those by their place among the saved tensors."""
    return bool(node.meta.get("saved_tensor_with_no_vc_check"))

"""Dynamo and Inductor, as the backend drives them."""

from __future__ import annotations

import ctypes
import functools
import inspect
import itertools
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
import torch._dynamo
from torch._dynamo import cache_size, pgo
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import ShortenTraceback
from torch._dynamo.utils import get_optimize_ddp_mode
from torch.fx import GraphModule
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, noop_context_fn

from fxfuse.internals.lowering import Edits, by_inductor
from fxfuse.internals.tracing import wider_capture

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
AroundFrame = Callable[[types.CodeType], AbstractContextManager[Any]]  # entered while Dynamo compiles it

# For a subclass's namespace. What Module.compile stores on the instance would be called instead of forward.
IGNORING_MODULE_COMPILE = {"_compiled_call_impl": property(lambda _: None, lambda *_: None)}

_NO_EDITS = Edits()
_serial_numbers = itertools.count()
_ddp_bucket_bytes: ContextVar[int | None] = ContextVar("ddp_bucket_bytes", default=None)
_CAN_ISOLATE = "isolate_recompiles" in inspect.signature(torch.compile).parameters


def compile_apart(
    entry: Any, backend: Compiler, *, dynamic: bool | None, fullgraph: bool, around: AroundFrame = nullcontext
) -> Callable[..., Any]:
    """`torch.compile` of a plain function, with fxfuse's settings and a recompile limit of its own.

    The settings hold only while Dynamo compiles a frame, under its lock. So a call costs what one under
    `torch.compile` does, and code that runs eagerly, here or in another thread, sees none of them.
    """
    isolation: dict[str, Any] = {"isolate_recompiles": True} if _CAN_ISOLATE else {}
    context: Any = torch._dynamo.optimize(backend, nopython=fullgraph, dynamic=dynamic, **isolation)
    entry = _with_own_code(entry)
    if hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE=1 leaves none
        context.callback = _with_settings(context.callback, entry.__code__, backend, around)
    compiled = context(entry)

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return compiled(*args, **kwargs)
        except _CompiledMeanwhile:
            return call(*args, **kwargs)

    return call


class _CompiledMeanwhile(Exception):
    """Threads that miss the cache together would each compile, and use up the recompile limit."""


def _with_own_code(function: types.FunctionType) -> types.FunctionType:
    """Dynamo keeps its cache on the code object, which closures of one definition share."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_serial_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)


def _with_settings(
    compile_frame: Callable[..., Any], entry: types.CodeType, backend: Compiler, around: AroundFrame
) -> Callable[..., Any]:
    sizes_seen: Any = defaultdict(pgo.CodeState)  # else one model's lengths make the next one's dynamic
    entries_compiled = 0

    @functools.wraps(compile_frame)  # Dynamo finds the backend through the attributes that this copies
    def compile_with_settings(frame: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal entries_compiled
        before_waiting = entries_compiled
        own_sizes = mock.patch.object(pgo, "_CODE_STATE", sizes_seen)
        with compile_lock, own_sizes, _own_recompile_limit(backend), _ddp_split_deferred(), wider_capture():
            is_entry = frame.f_code is entry  # nothing of the call has run, so it can start again
            if is_entry and entries_compiled != before_waiting:
                raise _CompiledMeanwhile
            with around(frame.f_code):
                result = compile_frame(frame, *args, **kwargs)
            entries_compiled += is_entry and result.guarded_code is not None
            return result

    return compile_with_settings


def _own_recompile_limit(backend: Compiler) -> AbstractContextManager[Any]:
    """Torch 2.11 would count what other backends compiled for a frame after a graph break."""
    if _CAN_ISOLATE:
        return nullcontext()
    counts = cache_size._has_same_id_matched_objs

    def counts_if_ours(frame: Any, entry: Any) -> bool:
        return counts(frame, entry) and entry.backend == backend

    return mock.patch.object(cache_size, "_has_same_id_matched_objs", counts_if_ours)


@contextmanager
def _ddp_split_deferred() -> Iterator[None]:
    """Under DDP, Dynamo would cut the graph at gradient buckets, through the middle of a pattern."""
    ddp = DistributedDataParallel._get_active_ddp_module()
    if ddp is None or get_optimize_ddp_mode() != "ddp_optimizer":
        yield
        return
    token = _ddp_bucket_bytes.set(ddp.bucket_bytes_cap)
    try:
        with torch._dynamo.config.patch(optimize_ddp=False):
            yield
    finally:
        _ddp_bucket_bytes.reset(token)


def compile_with_inductor(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    config: Mapping[str, Any],
    cache_key: str,
    edits: Edits = _NO_EDITS,
    is_planned_whole: bool = False,
) -> Callable[..., Any]:
    """Under DDP the graph is cut here, after the rewrites, so that communication still overlaps."""
    from torch._dynamo.backends.distributed import DDPOptimizer
    from torch._inductor import config as defaults

    keys = {**defaults.unsafe_marked_cacheable_functions, "fxfuse": cache_key}
    options = {"unsafe_marked_cacheable_functions": keys, **config}
    compiler: Any = functools.partial(by_inductor, config=options, edits=edits, key=cache_key)
    if (bucket_bytes := _ddp_bucket_bytes.get()) and not is_planned_whole:
        compiler = DDPOptimizer(bucket_bytes, compiler).compile_fn
    with as_eager_computes():
        return compiler(gm, list(example_inputs))


@contextmanager
def as_eager_computes() -> Iterator[None]:
    from fxfuse.internals.attention_patterns import sound_attention_patterns

    with sound_attention_patterns(), _backward_without_autocast():
        yield


def config_around_our_ops(gm: GraphModule) -> dict[str, Any]:
    """Inductor keeps a freed buffer for reuse wherever it sees room, and it cannot see an op's scratch.

    With checkpoints, it would so hold one layer's tensors through that layer's whole backward.
    """
    calls = gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.tag_activation_checkpoint)
    return {"allow_buffer_reuse": False} if calls else {}


def _backward_without_autocast() -> AbstractContextManager[Any]:
    """As eager runs it. By default the forward's autocast would round the gradients of every fp32 matmul."""
    from torch._functorch import config

    chosen = config.backward_pass_autocast
    return config.patch(backward_pass_autocast="off" if chosen == "same_as_forward" else chosen)


def run_as_it_is(gm: GraphModule) -> Callable[..., Any]:
    """Dynamo's checkpoints leave it to a compiler to draw the same random numbers again."""
    for module in (x for x in gm.modules() if isinstance(x, GraphModule)):
        for node in module.graph.nodes:
            if node.target is torch.ops.higher_order.tag_activation_checkpoint:
                node.target, node.kwargs = _checkpointed, {}
                module.recompile()
    return gm.forward


def _checkpointed(body: GraphModule, *args: Any) -> Any:
    context = body.meta.get("_checkpoint_context_fn", noop_context_fn)
    return checkpoint(body, *args, use_reentrant=False, context_fn=context)


def inductor_mode_config(mode: str | None) -> dict[str, Any]:
    return dict(torch._inductor.list_mode_options(mode or "default"))


def inductor_defaults() -> dict[str, Any]:
    from torch._inductor import config

    return config.get_config_copy()


def draws_eagers_numbers() -> bool:
    from torch._inductor import config

    return bool(config.fallback_random)


def inductor_cache_folder() -> str:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return cache_dir()


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees

    reset_cudagraph_trees()


@contextmanager
def unwrapped_by_dynamo(*kinds: type[Exception]) -> Iterator[None]:
    """Errors of these kinds keep their class and message, instead of becoming `BackendCompilerFailed`."""
    try:
        yield
    except kinds as error:
        kind, args = type(error), error.args
        namespace = {
            "__module__": kind.__module__,
            "__reduce__": lambda _: (kind, args),
            "__str__": lambda _: str(kind(*args)),  # Dynamo appends advice on reporting a bug in torch
        }
        passing = type(kind.__name__, (ShortenTraceback, kind), namespace)
        raise passing(*args, first_useful_frame=None).with_traceback(error.__traceback__) from None


def ends_at_a_break(graph: torch.fx.Graph) -> bool:
    """Whether Dynamo stopped before the user's function returned."""
    reason = getattr(graph.owning_module, "compile_subgraph_reason", None)
    return bool(reason and reason.graph_break)


def compiled_cpp(source: str) -> ctypes.CDLL:
    """By Inductor's compiler, for this CPU and with OpenMP, and kept in its cache."""
    from torch._inductor.codecache import CppCodeCache

    library: ctypes.CDLL = CppCodeCache.load_async(source, extra_flags=("-ffp-contract=fast",))()
    return library

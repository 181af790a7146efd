"""Traces and compiles a function while an op is running, apart from Dynamo."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._dynamo.convert_frame import compile_lock
from torch._functorch import config as autograd_config
from torch._guards import TracingContext, tracing
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import _disable_current_modes

from fxfuse.internals.autograd import without_autocast
from fxfuse.internals.compiler import compile_with_inductor
from fxfuse.internals.fakes import new_fake_mode
from fxfuse.internals.symbols import Symbols

Made = TypeVar("Made")


def is_within_a_compile() -> bool:
    """As when Inductor folds constants. No other thread can then compile."""
    return compile_lock._is_owned()  # type: ignore[attr-defined]


def in_clean_thread(make: Callable[[], Made]) -> Made:
    """An op's own thread has autograd off, and may hold the caller's modes and saved-tensor hooks."""
    lock = nullcontext() if is_within_a_compile() else compile_lock
    outcome: Future[Made] = Future()

    def run() -> None:
        try:
            # The op may be running in autograd's one thread for its device.
            with lock, torch.autograd.set_multithreading_enabled(False):
                outcome.set_result(make())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()  # an executor refuses work once the main thread has ended
    return outcome.result()


@contextmanager
def outside_the_compile() -> Iterator[None]:
    """For a backend that runs real code, and compiles it under the lock that its own thread holds."""
    # A checkpoint around the caller must not count these tensors among its own.
    unhooked = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    # A backward that is compiled on its first call would take the caller's compile for its own.
    at_once = autograd_config.patch(force_non_lazy_backward_lowering=True)
    with tracing(None), _disable_current_modes(), without_autocast(), torch.enable_grad(), unhooked, at_once:
        yield


def rounding_as_eager() -> AbstractContextManager[None]:
    """While tracing and compiling. Inductor otherwise keeps 16-bit values in fp32 between fused ops."""
    from torch._inductor import config

    return config.patch(emulate_precision_casts=True)


def torchs_decompositions(*names: str) -> dict[Any, Callable[..., Any]]:
    return dict(get_decompositions([getattr(torch.ops.aten, name) for name in names]))


class Tracing:
    """The sizes of one trace. Those that are not fixed are symbols."""

    def __init__(self, example: Sequence[int], fixed: Sequence[int | None]) -> None:
        self._mode = new_fake_mode()
        symbols = Symbols(self._mode.shape_env)
        self.sizes = [
            symbols.new_size(size, f"size{n}") if fixed[n] is None else size for n, size in enumerate(example)
        ]

    def tensor(self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.made(lambda: torch.empty(shape, dtype=dtype, device=device))

    def made(self, make: Callable[[], Tensor]) -> Tensor:
        with self._mode:
            return make()

    def traced(
        self, function: Callable[[Any, Any], Any], tensors: Sequence[Tensor], table: Mapping[Any, Any]
    ) -> GraphModule:
        """The function takes the sizes and the tensors. The graph takes them as one list, and is pure."""
        count = len(self.sizes)
        trace = functools.partial(make_fx, decomposition_table=table, tracing_mode="symbolic")
        # Otherwise a compiled function that another thread calls would take itself to be traced.
        with mock.patch.object(torch.compiler, "_is_compiling_flag", True):
            graph = trace(lambda *given: function(given[:count], given[count:]))(*self.sizes, *tensors)
            schemas = (getattr(node.target, "_schema", None) for node in graph.graph.nodes)
            if any(schema and schema.is_mutable for schema in schemas):
                graph = trace(torch.func.functionalize(graph))(*self.sizes, *tensors)
        plain = torch.fx.Graph()
        output = plain.graph_copy(graph.graph, {})
        plain.output(output)
        return GraphModule(graph, plain)

    def compiled(self, graph: GraphModule, cache_key: str) -> Callable[..., Any]:
        placeholders = graph.graph.find_nodes(op="placeholder")
        example = [*self.sizes, *(node.meta["val"] for node in placeholders[len(self.sizes) :])]
        with torch.no_grad(), tracing(TracingContext(self._mode)):
            return compile_with_inductor(graph, example, {"triton.cudagraphs": False}, cache_key)

    def guard(self) -> Callable[[Sequence[int]], bool]:
        """Whether all that was traced and compiled holds for other sizes."""
        environment: Any = self._mode.shape_env
        places = [n for n, size in enumerate(self.sizes) if isinstance(size, torch.SymInt)]
        code = environment.produce_guards_expression([self.sizes[n] for n in places]) if places else None

        @functools.lru_cache(maxsize=64)
        def holds(sizes: tuple[int, ...]) -> bool:
            return not code or environment.evaluate_guards_expression(code, [sizes[n] for n in places])

        return lambda sizes: holds(tuple(sizes))

"""The `torch.compile` backend: rewrite, then lower."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule

from fxfuse.capture.history import History
from fxfuse.device.store import source_digest
from fxfuse.errors import MemoryBudgetError
from fxfuse.internals import compiler
from fxfuse.internals.autograd import forward_ad_is_active
from fxfuse.internals.guards import guard_forward_ad
from fxfuse.internals.resumes import free_at_this_break
from fxfuse.kernels.foreign import hide_untraceable_backwards
from fxfuse.kernels.stream.returned import compiled_but_for_returned
from fxfuse.options import flattened, parse_options
from fxfuse.passes.pipeline import run_passes
from fxfuse.passes.shape_prop import fake_of


class Backend:
    """A backend with options: `torch.compile(model, backend=fxfuse.Backend(memory_budget="256MiB"))`."""

    __name__ = "fxfuse"  # in Dynamo's logs and errors
    _used_cuda_graphs = False  # by any instance: they belong to the process

    def __init__(self, *graph_and_inputs: NoReturn, **options: Any) -> None:
        if graph_and_inputs:
            raise TypeError("Backend takes only named options: pass backend=fxfuse.Backend(), not the class")
        self._given, self._fxfuse_history = options, History()
        self._options, for_torch = parse_options(options)
        if for_torch.dynamic is not None or for_torch.fullgraph:
            raise ValueError(
                "dynamic and fullgraph act before a backend runs: "
                "give them as arguments of torch.compile or fxfuse.optimize"
            )
        if for_torch.discard:
            raise ValueError("a backend cannot tell which output is which: give discard to fxfuse.optimize")
        self._mode, self._for_inductor = for_torch.mode, for_torch.options

    def __call__(
        self,
        gm: GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        """`mode` and `options` come from `torch.compile`; `options` may hold fxfuse's and Inductor's."""
        with compiler.unwrapped_by_dynamo(TypeError, ValueError):
            later = flattened({"options": options, **({"mode": mode} if mode else {})})
            merged = Backend(**flattened(self._given) | later)
        record = self._fxfuse_history.begin(gm)
        with compiler.unwrapped_by_dynamo(MemoryBudgetError):
            findings = run_passes(gm, example_inputs, merged._options)
        record(findings)
        guard_forward_ad()
        free_at_this_break()
        if merged._options.lower == "eager" or forward_ad_is_active():  # Inductor would drop the tangents
            return compiler.run_as_it_is(gm)
        config = compiler.inductor_mode_config(merged._mode) | dict(merged._for_inductor)
        if findings.rewrites:
            hide_untraceable_backwards(gm, fake_of)
            config = compiler.config_around_our_ops(gm) | config
        Backend._used_cuda_graphs |= bool(config.get("triton.cudagraphs"))
        # The cache holds backward formulas that were traced from this source.
        return compiled_but_for_returned(
            gm, lambda graph: compiler.compile_with_inductor(graph, example_inputs, config, source_digest())
        )

    @staticmethod
    def reset() -> None:
        """Called by `torch.compiler.reset`."""
        if Backend._used_cuda_graphs:
            compiler.reset_cuda_graphs()

    def __repr__(self) -> str:
        return f"Backend({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"


compile_graph = Backend()  # the entry point behind backend="fxfuse"
compile_graph._fxfuse_history = History(keeps=False)  # it serves every model of the process

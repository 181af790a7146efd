"""The `torch.compile` backend: rewrite, then lower."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from torch.fx import GraphModule

from fxfuse.capture.history import History
from fxfuse.errors import MemoryBudgetError
from fxfuse.internals import compiler
from fxfuse.internals.guards import guard_forward_ad
from fxfuse.internals.resumes import free_at_this_break
from fxfuse.options import flattened, parse_options
from fxfuse.passes.pipeline import run_passes
from fxfuse.step.compile import Compiler
from fxfuse.step.prepare import prepare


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
        config = compiler.inductor_mode_config(merged._mode) | dict(merged._for_inductor)
        with compiler.unwrapped_by_dynamo(MemoryBudgetError):
            prepared = prepare(gm, Compiler(example_inputs, merged._options, config))
            findings = run_passes(gm, example_inputs, prepared.compiler.options)
        record(findings)
        guard_forward_ad()
        free_at_this_break()
        Backend._used_cuda_graphs |= bool(config.get("triton.cudagraphs"))
        return prepared.compiled(gm, findings)

    @staticmethod
    def reset() -> None:
        """Called by `torch.compiler.reset`."""
        if Backend._used_cuda_graphs:
            compiler.reset_cuda_graphs()

    def __repr__(self) -> str:
        return f"Backend({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"


compile_graph = Backend()  # the entry point behind backend="fxfuse"
compile_graph._fxfuse_history = History(keeps=False)  # it serves every model of the process

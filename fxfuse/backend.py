"""The `torch.compile` backend: rewrite, then lower."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from torch.fx import GraphModule

from fxfuse.errors import MemoryBudgetError
from fxfuse.internals import compiler
from fxfuse.internals.autograd import forward_ad_is_active
from fxfuse.internals.guards import guard_forward_ad
from fxfuse.options import OPTION_NAMES, parse_options
from fxfuse.passes.pipeline import run_passes


class Backend:
    """A backend with options: `torch.compile(model, backend=fxfuse.Backend(memory_budget="256MiB"))`."""

    __name__ = "fxfuse"  # in Dynamo's logs and errors
    _used_cuda_graphs = False  # by any instance: they belong to the process

    def __init__(self, *graph_and_inputs: NoReturn, **options: Any) -> None:
        if graph_and_inputs:
            raise TypeError("Backend takes only named options: pass backend=fxfuse.Backend(), not the class")
        self._given = options
        self._options, for_torch = parse_options(options)
        if for_torch.dynamic is not None or for_torch.fullgraph:
            raise ValueError(
                "dynamic and fullgraph act before a backend runs: "
                "give them as arguments of torch.compile or fxfuse.optimize"
            )
        self._mode = for_torch.mode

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
            ours, for_inductor = _split_options(options or {})
            merged = Backend(**{**self._given, **ours, **({"mode": mode} if mode else {})})
        with compiler.unwrapped_by_dynamo(MemoryBudgetError):
            run_passes(gm, example_inputs, merged._options)
        guard_forward_ad()
        if merged._options.lower == "eager" or forward_ad_is_active():  # Inductor would drop the tangents
            return gm.forward
        config = compiler.inductor_mode_config(merged._mode) | for_inductor
        Backend._used_cuda_graphs |= bool(config.get("triton.cudagraphs"))
        return compiler.compile_with_inductor(gm, example_inputs, config, source_digest())

    @staticmethod
    def reset() -> None:
        """Called by `torch.compiler.reset`."""
        if Backend._used_cuda_graphs:
            compiler.reset_cuda_graphs()

    def __repr__(self) -> str:
        return f"Backend({', '.join(f'{name}={value!r}' for name, value in self._given.items())})"


def _split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    named = {name.replace("-", "_"): value for name, value in options.items()}
    for_inductor = [name for name in named if name not in OPTION_NAMES and compiler.is_inductor_option(name)]
    return named, {name: named.pop(name) for name in for_inductor}


@functools.cache
def source_digest() -> str:
    """Part of the compile cache's key, since the cache holds backward formulas traced from this source."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


compile_graph = Backend()  # the entry point behind backend="fxfuse"

"""Gives Inductor a matmul of ours, which it then calls as it calls its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def lower_as_matmul(op: Any, kernel: Callable[..., Any]) -> None:
    """`kernel` takes the op's tensors and `out`. Cached code calls it by name, so do this before any compile.

    Inductor would never reuse the result of a custom op, nor compute in its place.
    """
    from torch._inductor.kernel.mm_common import mm_args
    from torch._inductor.lowering import register_lowering
    from torch._inductor.select_algorithm import ExternKernelChoice, realize_inputs

    choice = ExternKernelChoice(kernel, name=f"{op.namespace}_{op._opname}")

    def lowered(x: Any, y: Any, bias: Any = None) -> Any:
        *_, layout, x, y = mm_args(x, y)
        return choice.bind([x, y] if bias is None else [x, y, realize_inputs(bias)], layout).output_node()

    register_lowering(op, type_promotion_kind=None)(lowered)


def calls_python(config: Any) -> bool:
    """Whether Inductor's code around its kernels is Python."""
    from torch._inductor import config as defaults

    return not config.get("cpp_wrapper", defaults.cpp_wrapper)

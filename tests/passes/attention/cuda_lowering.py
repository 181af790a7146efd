"""Takes a graph of CPU tensors through Inductor's lowering for CUDA, as far as FlexAttention's templates."""

import contextlib
import importlib
import inspect
from types import SimpleNamespace
from unittest import mock

import torch
from functorch.compile import make_boxed_func

from tests.passes import harness


class Lowered(BaseException):
    """Ends the call once the backward is lowered, since that cannot run here."""


def _lower(gm, inputs, is_backward=False, **_):
    from torch._inductor import compile_fx
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    mode = torch._guards.detect_fake_mode(inputs) or V.fake_mode
    compile_fx.record_original_output_strides(gm)
    with V.set_fake_mode(mode), DebugContext():
        compile_fx.view_to_reshape(gm)
        compile_fx.fake_tensor_prop(gm, inputs)
        graph = GraphLowering(gm, example_inputs=inputs, shape_env=mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(graph):
            graph.run(*inputs)
    if is_backward:
        raise Lowered
    return make_boxed_func(gm)


@contextlib.contextmanager
def lowering_for_cuda():
    """Gives the names of the templates that were rendered."""
    from torch._inductor.compile_fx import compile_fx
    from triton import runtime
    from triton.backends.compiler import GPUTarget

    flex, rendered = importlib.import_module("torch._inductor.kernel.flex.flex_attention"), []
    source = inspect.getsource(inspect.unwrap(flex.flex_attention)).replace('type == "cpu"', "type == None")

    def first_choice(name, choices, *args, **kwargs):
        rendered.append(name)
        node = choices[0].output_node()
        return (node, choices[0]) if torch.__version__ >= "2.13" else node

    driver = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
    names = vars(flex) | {"autotune_select_algorithm": first_choice}
    exec(source[source.index("def ") :], names)
    with (
        mock.patch.object(flex, "lower_cpu", names["flex_attention"]),
        mock.patch.object(flex, "autotune_select_algorithm", first_choice),
        mock.patch.object(harness, "compile_with_inductor", lambda gm, x, *_: compile_fx(gm, x, _lower)),
        mock.patch.object(runtime.driver, "_active", driver),
        torch._functorch.config.patch(enable_autograd_cache=False),
        contextlib.suppress(Lowered),
    ):
        yield rendered

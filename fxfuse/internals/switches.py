"""The nodes with which Dynamo switches grad mode and autocast inside a graph."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.autograd.grad_mode import _enter_inference_mode, _exit_inference_mode
from torch.fx import Graph, Node
from torch.utils._python_dispatch import _disable_current_modes

from fxfuse.internals.autograd import forward_ad_is_active, without_autocast
from fxfuse.ir.values import Mode

_DEVICES = ("cpu", "cuda", "xpu", "mps")
_TRANSFORM_WORDS = ("functorch", "forward_ad", "dual_level", "fwd_grad")


def current_mode() -> Mode:
    enabled = [device for device in _DEVICES if torch.is_autocast_enabled(device)]
    return Mode(torch.is_grad_enabled(), frozenset((d, torch.get_autocast_dtype(d)) for d in enabled))


class Switches:
    """Follows the mode along a graph."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self._before: dict[Node, Mode] = {}
        self._dtypes = {device: torch.get_autocast_dtype(device) for device in _DEVICES} | dict(mode.autocast)

    def follow(self, node: Node) -> bool:
        """Applies the node if it is a switch, and says whether it was."""
        before, target, args = self.mode, node.target, tuple[object, ...](node.args)
        if target is torch._C._set_grad_enabled:
            self.mode = before._replace(grad=bool(args[0]))
        elif target is _enter_inference_mode:
            self.mode = before._replace(grad=not args[0])
        elif target is _exit_inference_mode and isinstance(args[0], Node):
            self.mode = before._replace(grad=self._before[args[0]].grad)
        elif target is _enter_autocast:
            device, dtype, enabled = (*args, None, True)[:3] if len(args) == 1 else (*args, True)[:3]
            self._set_autocast(str(device), bool(enabled), dtype)
        elif target is _exit_autocast and isinstance(args[0], Node):
            self.mode = before._replace(autocast=self._before[args[0]].autocast)
        elif target is torch.set_autocast_enabled:
            self._set_autocast(str(args[0]) if len(args) > 1 else "cuda", bool(args[-1]), None)
        elif target is torch.set_autocast_dtype and isinstance(args[1], torch.dtype):
            self._dtypes[str(args[0])] = args[1]
            self._set_autocast(str(args[0]), args[0] in dict(before.autocast), args[1])
        else:
            return False
        self._before[node] = before
        return True

    def _set_autocast(self, device: str, enabled: bool, dtype: object) -> None:
        dtypes = dict(self.mode.autocast)
        inherited = dtypes.pop(device, self._dtypes.get(device, torch.float16))
        if enabled:
            dtypes[device] = dtype if isinstance(dtype, torch.dtype) else inherited
        self.mode = self.mode._replace(autocast=frozenset(dtypes.items()))


@contextmanager
def autocast_switched_off(graph: Graph, device: torch.device) -> Iterator[None]:
    """Nodes added inside run with autocast off."""
    entered = graph.call_function(_enter_autocast, (device.type, None, False, None))
    yield
    graph.call_function(_exit_autocast, (entered,))


@contextmanager
def plain_execution() -> Iterator[None]:
    """Ops run on real tensors and as written, whatever modes, tracers or counters the caller has on."""
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableFuncTorch(),
        torch.no_grad(),
        without_autocast(),
    ):
        yield


def is_transformed(graph: Graph) -> bool:
    """Whether vmap, `torch.func.grad` or forward-mode AD is at work in or around the graph."""
    if torch._C._functorch.maybe_current_level() is not None or forward_ad_is_active():
        return True
    targets = {node.target for node in graph.nodes if node.op == "call_function"}
    names = (f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}" for target in targets)
    return any(word in name for name in names for word in _TRANSFORM_WORDS)

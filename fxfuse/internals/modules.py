"""What a module keeps to itself."""

from __future__ import annotations

from torch import nn
from torch.nn.modules import module as registry

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATE = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set")


def has_hooks(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    hooked = any(getattr(module, name) or getattr(registry, f"_global{name}") for name in _HOOKS)
    return hooked or "forward" in vars(module)


def share_members(source: nn.Module, target: nn.Module) -> None:
    """Gives `target` the very parameters, buffers, children and hooks of `source`, used or not."""
    for name, table in vars(source).items():
        if name in _STATE or name.startswith(_HOOKS):
            setattr(target, name, table.copy())

"""What is left to do for the attention rule when all passes have run."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch.fx import Node

from fxfuse.ir.findings import Findings
from fxfuse.ir.program import Program
from fxfuse.kernels.stream.attention.design import FLEX, SDPA
from fxfuse.kernels.stream.attention.fused import fused_attention
from fxfuse.passes.driver import Driver
from fxfuse.passes.edit.sharing import share_masks
from fxfuse.passes.shape_prop import fake_of

_FASTER = "window_attention", "rel_pos"


def finish_attention(drivers: Sequence[Driver], findings: Findings, old: Collection[Node]) -> None:
    # Once this rule has taken an attention, why a faster case did not is no news.
    taken = {(x.file, x.line) for x in findings.rewrites if x.kind == "attention"}
    findings.declined = [
        x for x in findings.declined if x.kind not in _FASTER or (x.file, x.line) not in taken
    ]
    for driver in drivers:
        streams = driver.module.graph.find_nodes(op="call_function", target=torch.ops.fxfuse.stream)
        calls = [x for x in streams if x not in old]
        attentions = {x: found for x in calls if (found := Program.from_text(str(x.args[2])).attention)}
        if sum(bool(x.bounds) for x in attentions.values()) > 1:
            with driver.editing() as editor:
                share_masks(editor, old)
            driver.remove_dead_code()
        for call, attention in attentions.items():
            kernel, device = attention.kernel, fake_of(call)[0].device
            if kernel == SDPA or (kernel == FLEX and can_compile_flex(device)):
                call.target = fused_attention
                driver.changed(call)


def can_compile_flex(device: torch.device) -> bool:
    """On a CPU, which only tries a GPU's plan, Inductor's FlexAttention has no gradients."""
    return device.type == "cuda"

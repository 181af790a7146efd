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

_KINDS = ("attention", "window_attention", "rel_pos")


def finish_attention(drivers: Sequence[Driver], findings: Findings, old: Collection[Node]) -> None:
    rewritten = {(x.file, x.line, x.kind) for x in findings.rewrites}
    # Once this rule has taken an attention, why a faster case did not is no news.
    findings.declined = (
        [
            x
            for x in dict.fromkeys(findings.declined)
            if not (x.kind in _KINDS[1:] and (x.file, x.line, "attention") in rewritten)
        ]
        if any(kind == "attention" for *_, kind in rewritten)
        else findings.declined
    )
    for driver in drivers:
        calls = [
            x
            for x in driver.module.graph.find_nodes(op="call_function", target=torch.ops.fxfuse.stream)
            if x not in old
        ]
        attentions = {x: found for x in calls if (found := Program.from_text(str(x.args[2])).attention)}
        if sum(bool(x.bounds) for x in attentions.values()) > 1:
            with driver.editing() as editor:
                share_masks(editor, old)
            driver.remove_dead_code()
        for call, attention in attentions.items():
            if attention.kernel == SDPA or (
                attention.kernel == FLEX and can_compile_flex(fake_of(call)[0].device)
            ):
                call.target = fused_attention
                driver.changed(call)


def can_compile_flex(device: torch.device) -> bool:
    """On a CPU, which only tries a GPU's plan, Inductor's FlexAttention has no gradients."""
    return device.type == "cuda"

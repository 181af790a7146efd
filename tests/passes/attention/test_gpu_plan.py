"""A GPU's plan, run on CPU tensors. FlexAttention's operator then runs uncompiled."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from fxfuse.kernels.stream.attention import fused
from fxfuse.kernels.stream.attention.design import BLOCKS, FLEX, SDPA
from fxfuse.measure.step import with_gradients
from fxfuse.passes.rules.attention.general import finish
from tests.passes.attention.cuda_lowering import lowering_for_cuda
from tests.passes.attention.helpers import ALONE, attended, gaps, operands
from tests.passes.attention.spellings import CASES
from tests.passes.harness import Rewritten

LENGTH, DEPTH = 390, 16
KERNELS = dict.fromkeys(CASES, FLEX) | dict.fromkeys(["plain", "padded"], SDPA)
KERNELS |= dict.fromkeys(["conformer", "transformer_xl", "relative_keys", "joined_to_a_prefix"], BLOCKS)
KERNELS |= dict.fromkeys(["blind_rows_cleared", "sdpa_with_a_finite_fill"], BLOCKS)


@contextlib.contextmanager
def flex_on_a_cpu():
    """Gives the share of the tiles that each call lists."""
    shares, flex_attention = [], fused.flex_attention

    def counted(*args):
        shares.append(args[5])
        return flex_attention(*args)

    with (
        mock.patch.object(finish, "can_compile_flex", lambda _: True),
        mock.patch.object(fused, "flex_attention", counted),
    ):
        yield shares


def planned(name, **options):
    function, extras = CASES[name]
    inputs = *operands(LENGTH, LENGTH, DEPTH), *extras(LENGTH, DEPTH)
    return attended(function, *inputs, leaves=LENGTH**2 - 1, target="sm_90", **options)


@pytest.mark.parametrize("name", CASES)
def test_each_runs_on_its_kernel(name):
    with flex_on_a_cpu() as tables:
        rewritten = planned(name)
    assert [x.implementation for x in rewritten.findings.rewrites] == [KERNELS[name]]
    assert len(tables) == (KERNELS[name] == FLEX)


@pytest.mark.parametrize("name", ["packed", "given_mask", "sinks", "alibi"])
def test_flex_attention_gets_only_the_tiles_in_reach(name):
    with flex_on_a_cpu() as tables:
        planned(name)
    assert not tables[0].triu(1).any() and tables[0].diagonal(0, -2, -1)[..., :3].all()


@pytest.mark.parametrize(
    ("name", "stages"), [("pair_bias", 2), ("buckets", 2), ("table_by_given_index", 1), ("sinks", None)]
)
def test_flex_attention_leaves_shared_memory_for_what_each_pair_reads(name, stages):
    """With Inductor's three stages, an fp32 pair bias needs 242 KiB of an H100's 227."""
    function, extras = CASES[name]
    inputs = *operands(LENGTH, LENGTH, 64), *extras(LENGTH, 64)
    stop = mock.patch.object(fused, "flex_attention", side_effect=InterruptedError)
    with flex_on_a_cpu(), stop as flex, torch.autocast("cpu"), pytest.raises(InterruptedError):
        Rewritten(function, target="sm_90", **ALONE)(*with_gradients(inputs))
    assert flex.call_args.args[-1].get("fwd_num_stages") == stages


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__[:4] not in ("2.11", "2.13"), reason="patches these versions' Inductor")
@pytest.mark.parametrize("name", ["buckets", "packed"])
def test_inductor_lowers_both_passes_for_symbolic_sizes(name):
    with flex_on_a_cpu(), lowering_for_cuda() as rendered:
        planned(name, compiles=True, dynamic=True)
    assert rendered == ["flex_attention", "flex_attention_backward"]


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: (s := (q @ k.mT).tril()).masked_fill(s == 0, -1e9).softmax(-1) @ v,
        lambda q, k, v: (q @ k.mT).long().float().softmax(-1).mul(q[..., :1]) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(gaps(q) >= 0, -math.inf).softmax(-1).nan_to_num(0.1) @ v,
        lambda q, k, v: (q @ k.mT).masked_fill(gaps(q) > 0, -math.inf).softmax(-1).bool().float() @ v,
    ],
    ids=["mask from scores", "whole scores", "blind rows filled", "boolean weights"],
)
def test_steps_that_the_kernels_would_get_wrong_run_as_blocks(function):
    with flex_on_a_cpu(), torch.no_grad():
        inputs = operands(LENGTH, LENGTH, DEPTH)
        rewritten = attended(function, *inputs, leaves=LENGTH**2 - 1, target="sm_90", gradients=False)
    assert rewritten.findings.rewrites[0].implementation == BLOCKS


def test_with_eager_lowering_it_is_blocks():
    assert planned("packed", lower="eager").findings.rewrites[0].implementation == BLOCKS

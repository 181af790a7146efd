"""What `design_for` says of a band from its sizes."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from fxfuse.device.meters import peak_bytes
from fxfuse.kernels.band import products
from fxfuse.kernels.band.design import design_for
from fxfuse.kernels.band.edges import Edge
from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.kernels.band.parts import Offsets
from fxfuse.planner.machine import fixed_machine

CPU, GPU = fixed_machine("cpu"), fixed_machine("sm_90")


@pytest.mark.parametrize(
    "offsets, machine, name",
    [
        (range(-64, 65), CPU, "skewed tiles (PyTorch)"),
        (list(range(900, 300, -7)), GPU, "skewed tiles (Triton)"),
        ([0, 1, 2, 4, 8, 16, 32, 64, 128], GPU, "diagonals (Triton)"),
        (range(-64, 65), fixed_machine("sm_75"), "skewed tiles (PyTorch)"),
        ([-500, *range(64)], CPU, "skewed tiles and diagonals (PyTorch)"),
    ],
)
def test_design_follows_the_offsets(offsets, machine, name):
    assert design_for(2, 1000, 1000, 64, offsets, torch.float32, machine).name == name


def test_design_counts_the_flops_that_run():
    x = torch.ones(2, 256, 16)
    with FlopCounterMode(display=False) as counter:
        products.scores(x, x, Offsets((-20, 1, 41), (1,)), Edge("fill", 0.0), "torch")
    assert design_for(2, 256, 256, 16, range(-20, 21), x.dtype, CPU).cost.flops == counter.get_total_flops()


@pytest.mark.parametrize("machine", [CPU, GPU])
@pytest.mark.parametrize("apply", [False, True])
@pytest.mark.parametrize("length, width, wins", [(2**16, 257, True), (2**16, 3, False), (16, 33, False)])
def test_only_a_large_wide_band_beats_a_fused_loop(machine, apply, length, width, wins):
    design = design_for(1, length, length, 64, range(width), torch.float32, machine, apply=apply)
    assert (design.cost.seconds < design.fused.seconds) == wins


@pytest.mark.parametrize("op", [band_scores, band_apply])
@pytest.mark.parametrize(
    "batch, length, depth, offsets",
    [
        (2, 20_000, 16, range(-100, 101)),
        (2, 20_000, 16, [-3000, 1, 70]),
        (2, 4096, 1, range(-256, 257)),
        (1, 20_000, 48, range(-16_000, 16_001, 2000)),
        (1, 400, 256, range(-256, 257)),
        (100, 5, 16, range(-100, 101)),
    ],
    ids=str,
)
def test_scratch_stays_within_the_design(op, batch, length, depth, offsets):
    a, b = (
        torch.ones(batch, length, depth if op is band_scores else len(offsets)),
        torch.ones(batch, length, depth),
    )
    out = op(a, b, offsets=offsets)
    peak = peak_bytes(lambda: op(a, b, offsets=offsets), a.device)
    design = design_for(batch, length, length, depth, offsets, a.dtype, CPU, apply=op is band_apply)
    assert peak - out.nbytes <= design.cost.scratch_bytes <= 48 * 2**20

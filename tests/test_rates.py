"""The rates that plans are made with."""

import math
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fxfuse
from fxfuse.internals.fakes import new_fake_mode
from fxfuse.planner import rates
from fxfuse.planner.machine import family_of, fixed_machine, machine_for, prefers_onednn

pytestmark = pytest.mark.measures_rates
CPU = torch.device("cpu")
SLOW_BLAS = rates.Rates(1e9, 1e9, 1e9, 1e9, 1e9, 1e-5)


@pytest.fixture(autouse=True)
def new_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(rates, "_known", {})


def test_rates_are_measured_once_and_unseen_by_the_caller():
    state = torch.get_rng_state()
    with mock.patch.object(rates, "_measure", wraps=rates._measure) as measure:
        with FlopCounterMode(display=False) as counter, new_fake_mode(), torch.device("meta"):
            first = machine_for(CPU)
        rates._known.clear()  # as in a new process
        assert machine_for(CPU) == first != fixed_machine("cpu")
    assert measure.call_count == 1 and not counter.get_total_flops()
    assert all(0 < rate < math.inf for rate in (*first.matmul_flops, first.bandwidth, first.loop_flops))
    assert torch.equal(state, torch.get_rng_state())


def test_a_target_or_determinism_fixes_the_rates(request):
    with mock.patch.object(rates, "_measure", side_effect=AssertionError):
        assert machine_for(CPU, target="cpu") == fixed_machine("cpu")
        request.getfixturevalue("poisoned_memory")  # deterministic algorithms
        assert machine_for(CPU) == fixed_machine("cpu") and not prefers_onednn()


@pytest.mark.parametrize(("onednn", "prefers"), [(3e9, True), (1.1e9, False)])
def test_the_faster_matmul_is_picked_and_planned_for(onednn, prefers, monkeypatch):
    monkeypatch.setattr(rates, "_measure", lambda device: SLOW_BLAS)
    monkeypatch.setattr(rates, "_measure_onednn", lambda: onednn / 1e9)
    assert prefers_onednn() == prefers
    assert machine_for(CPU).with_faster_matmul().matmul_rate(torch.float32) == (onednn if prefers else 1e9)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not prefers_onednn()


@pytest.mark.parametrize(
    ("capability", "hip", "family"),
    [((7, 5), None, "sm_75"), ((8, 6), None, "sm_80"), ((9, 0), None, "sm_90"), ((9, 0), "7.1", "rocm")],
)
def test_a_card_is_planned_for_as_what_it_is(capability, hip, family, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert family_of(torch.device("cuda")) == family


def test_apples_gpu_runs_no_triton():
    machine = fixed_machine(family_of(torch.device("mps")))
    assert machine.on_gpu and not machine.runs_triton


def every_kind(x, weight, scales, lengths):
    distance = torch.arange(64)[:, None] - torch.arange(64)
    window = (x @ x.mT).masked_fill((distance.abs() > 8) | (distance % 2 != 0), -math.inf).softmax(-1) @ x
    grid = ((x @ x.mT).view(4, 64, 8, 8) + x[..., :8, None] + x[..., None, 8:]).flatten(-2).softmax(-1) @ x
    outer = torch.einsum("imc,jme->ijce", x, x).flatten(-2) @ weight
    return window, grid, outer, (x @ x.mT).tril(9).triu(-9) @ x, x * scales.repeat_interleave(lengths, 0)


@pytest.mark.parametrize(("target", "says_triton"), [("sm_75", False), ("sm_80", True)])
def test_a_plan_names_triton_only_where_it_can_run(target, says_triton):
    x, weight, scales = (torch.ones(shape).half() for shape in ((4, 64, 16), (256, 8), (2, 1, 1)))
    found = fxfuse.explain(
        every_kind, (x, weight, scales, torch.tensor([1, 3])), target=target, force=True
    ).rewrites
    assert len({each.kind for each in found}) == 5
    assert {"Triton" in each.implementation for each in found} == {says_triton}


@pytest.mark.slow
def test_nothing_needs_triton_on_a_cpu():
    script = """
import sys
sys.modules["triton"] = None
import torch, fxfuse
x = torch.ones(2, 40, 8)
print(fxfuse.ops.window_attention(x, x, x, 2, 2).sum().item())
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == "640.0", done.stderr

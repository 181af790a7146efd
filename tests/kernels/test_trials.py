"""A kernel proves itself before its first use. The interpreter stands in for a card where there is none."""

import json
import warnings
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from fxfuse import ops
from fxfuse.cli import main
from fxfuse.kernels import dispatch, trials
from fxfuse.kernels.band import triton_diagonals
from fxfuse.kernels.band import triton_tiles as band_tiles
from fxfuse.kernels.launch import launch
from fxfuse.kernels.outer_linear import triton_one_kernel, triton_products
from fxfuse.kernels.rel_pos import triton_bias
from fxfuse.kernels.rel_pos import triton_path as rel_pos_triton
from fxfuse.kernels.rel_pos.reference import rel_pos_bias_reference
from fxfuse.kernels.rel_pos.trial import BiasTrial
from fxfuse.kernels.segment import triton_path as segment_triton
from fxfuse.kernels.window_attention import triton_path as window_triton
from fxfuse.measure import doctor

LAUNCHERS = (
    triton_diagonals, band_tiles, triton_one_kernel, triton_products, rel_pos_triton, segment_triton,
    window_triton,
)  # fmt: skip
ADD_TERMS = triton_bias.add_terms


@pytest.fixture(autouse=True)
def new_card(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dispatch, "is_card", lambda device: True)
    monkeypatch.setattr(trials, "_verdicts", {})
    monkeypatch.setattr(trials, "_warned", set())


@triton.jit
def _forgets_the_columns(
    scores, rows, columns, out, heads, queries, height, width,
    QUERIES: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    query, present = triton_bias._queries(tl.program_id(0), heads, queries, QUERIES)
    row, column = tl.arange(0, DOWN)[None, :, None], tl.arange(0, ACROSS)[None, None, :]
    inside = present & (row < height) & (column < width)
    total = tl.load(triton_bias._at(scores, query, row * width + column), inside)
    total += tl.load(triton_bias._at(rows, query, row), present & (row < height))
    tl.store(triton_bias._at(out, query, row * width + column), total, inside)


@triton.jit
def _does_not_compile(
    scores, rows, columns, out, heads, queries, height, width,
    QUERIES: tl.constexpr, DOWN: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    tl.store(out[0] + tl.arange(0, 3), 0.0)


@pytest.fixture(params=[(_forgets_the_columns, "differs from PyTorch"), (_does_not_compile, "Error")])
def fault(request, monkeypatch):
    monkeypatch.setattr(triton_bias, "add_terms", request.param[0])
    return request.param[1]


def terms(device, width=4):
    return [torch.randn(5, size, device=device) for size in (3 * width, 3, width)]


def test_a_broken_kernel_warns_once_and_leaves_the_work_to_pytorch(fault, device):
    with pytest.warns(UserWarning, match=f"rel_pos_bias failed its check.*{fault}") as caught:
        for width in (4, 4, 8):
            tensors = terms(device, width)
            torch.testing.assert_close(ops.rel_pos_bias(*tensors), rel_pos_bias_reference(*tensors))
    assert len(caught) == 1


def test_a_broken_kernel_raises_where_triton_is_demanded_and_writes_nothing(fault, device):
    scores, *rest = terms(device)
    before = scores.clone()
    with pytest.raises(RuntimeError, match=f'kernels="triton" cannot run.*{fault}'):
        ops.rel_pos_bias(scores, *rest, inplace=True, kernels="triton")
    assert torch.equal(scores, before)


def test_a_trial_is_held_once_for_each_card_and_leaves_the_random_state(device, monkeypatch):
    tensors, state = terms(device), torch.get_rng_state()
    with mock.patch.object(trials, "hold_trial", wraps=trials.hold_trial) as held, warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for _ in range(2):
            ops.rel_pos_bias(*tensors)
            trials._verdicts.clear()  # as in a new process
        assert held.call_count == 1
        monkeypatch.setattr(trials.store, "describe_machine", lambda device: {"device": "another card"})
        ops.rel_pos_bias(*tensors)
        assert held.call_count == 2
    assert torch.equal(state, torch.get_rng_state())


def test_no_trial_is_held_during_a_capture(device, monkeypatch):
    monkeypatch.setattr(trials, "is_capturing", lambda device: True)
    tensors = terms(device)
    with mock.patch.object(rel_pos_triton, "launch") as launched:
        torch.testing.assert_close(ops.rel_pos_bias(*tensors), rel_pos_bias_reference(*tensors))
    assert not launched.called and not trials._verdicts


def test_a_damaged_or_unwritable_cache_costs_only_another_trial(device, monkeypatch, tmp_path):
    ops.rel_pos_bias(*terms(device))
    (stored,) = tmp_path.glob("fxfuse/*/*.json")
    stored.write_text("{oops")
    trials._verdicts.clear()
    ops.rel_pos_bias(*terms(device))
    assert json.loads(stored.read_text())["problem"] is None
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(stored))
    trials._verdicts.clear()
    ops.rel_pos_bias(*terms(device))
    assert [verdict.problem for verdict in trials._verdicts.values()] == [None]


CALLS = {
    "outer": (ops.outer_linear, [(2, 9, 200, 8), (2, 160, 200, 8), (20, 64), (20,), (2, 9, 160)], {}),
    "outer_shallow": (ops.outer_linear, [(300, 2, 16), (7, 2, 24), (8, 384)], {}),
    "outer_in_one_kernel": (ops.outer_linear, [(128, 128, 32), (8, 128, 32), (128, 1024)], {}),
    "band": (ops.band_scores, [(3, 900, 24), (3, 900, 24)], {"left": 20, "right": 300, "edge": "wrap"}),
    "band_in_parts": (ops.band_apply, [(90, 22), (90, 5)], {"offsets": [-50, 33, *range(20)], "fill": 2}),
    "window": (ops.window_attention, [(4, 900, 80), (2, 900, 80), (2, 900, 32)], {"left": 300, "right": 0}),
    "narrow_window": (ops.window_attention, [(1, 90, 16)] * 3, {"left": 3, "right": 4, "dilation": 3}),
    "rel_pos": (ops.rel_pos_attention, [(2, 70, 32), *[(1, 960, 32)] * 2, (70, 20), (70, 48)], {}),
    "small_grid": (ops.rel_pos_attention, [(196, 16)] * 3 + [(196, 14)] * 2, {}),
    "bias": (ops.rel_pos_bias, [(7, 60), (7, 5), (7, 12)], {}),
    "segment": (ops.segment_mul, [(9000, 200), (2, 200)], {"lengths": [8000, 1000]}),
    "flat_segment": (ops.segment_mul, [(3, 900), (2,)], {"lengths": [800, 100], "dim": 1}),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_trials_launch_each_configuration_that_the_call_does(name, device, monkeypatch):
    launched = {True: set(), False: set()}

    def record(kernel, programs, device, *args, **constants):
        fixed = {key: value for key, value in constants.items() if key.isupper() or key.startswith("num_")}
        launched[trials._on_trial.get()].add((kernel.fn.__name__, *sorted(fixed.items())))

    for module in LAUNCHERS:
        assert module.launch is launch
        monkeypatch.setattr(module, "launch", record)
    monkeypatch.setattr(trials, "largest_error", lambda *_: 0.0)  # nothing is computed here
    op, shapes, settings = CALLS[name]
    tensors = [torch.ones(shape, dtype=torch.float16, device=device, requires_grad=True) for shape in shapes]
    out = op(*tensors, kernels="triton", **settings)
    out.backward(torch.ones_like(out))
    assert launched[False] and launched[False] <= launched[True]


@pytest.mark.measures_rates
@pytest.mark.slow
def test_doctor_passes_every_kernel(device, capsys, monkeypatch):
    monkeypatch.setattr(dispatch, "is_card", lambda device: device.type == "cuda")
    assert (
        main(["doctor", "--device", device, "--dtype", "Float16", "--rounds", "1", "--format", "json"]) == 0
    )
    found = json.loads(capsys.readouterr().out)
    names = {check["kernel"].split()[0] for check in found["kernels"]}
    assert names >= set(ops.__all__) - {"segment_mul_"}
    assert all(check["status"] == "ok" and check["torch_seconds"] > 0 for check in found["kernels"])
    assert found["version"] == 1 and found["machine"]["torch"] and found["rates"]["bandwidth"] > 0


@pytest.mark.measures_rates
def test_doctor_names_a_broken_kernel_and_clears_it_once_mended(fault, device, capsys, monkeypatch):
    monkeypatch.setattr(doctor, "every_kernel", lambda dtype, _: [BiasTrial(dtype, 4, 4)])
    monkeypatch.setattr(doctor, "_CPU_SCALE", 1)
    arguments = ["doctor", "--device", device, "--dtype", "fp32", "--rounds", "1"]
    assert main(arguments) == 1
    assert fault in capsys.readouterr().out
    with pytest.raises(RuntimeError, match=fault):
        ops.rel_pos_bias(*terms(device), kernels="triton")
    monkeypatch.setattr(triton_bias, "add_terms", ADD_TERMS)
    assert main(arguments) == 0
    assert "1 ok" in capsys.readouterr().out
    tensors = terms(device)
    torch.testing.assert_close(ops.rel_pos_bias(*tensors, kernels="triton"), rel_pos_bias_reference(*tensors))


@pytest.mark.measures_rates
def test_doctor_says_why_triton_cannot_run(capsys, monkeypatch):
    monkeypatch.setattr(dispatch, "triton_is_installed", lambda: False)
    monkeypatch.setattr(doctor, "every_kernel", lambda dtype, _: [BiasTrial(dtype)])
    assert main(["doctor", "--rounds", "1"]) == 0
    assert "not run: Triton is not installed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"), [(["--dtype", "fp64"], "fp16, bf16"), (["net.py:f"], "no model")]
)
@pytest.mark.measures_rates
def test_doctor_refuses_bad_flags(flags, message, capsys):
    assert main(["doctor", *flags]) == 2
    assert message in capsys.readouterr().err

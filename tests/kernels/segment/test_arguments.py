"""What `segment_mul` accepts, and how it refuses the rest."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fxfuse.kernels.segment import offsets
from fxfuse.kernels.segment.op import segment_mul, segment_mul_
from tests.kernels.helpers import each_path, needs_gpu

BAD_PARTITIONS = [
    ({"lengths": [4, -1, 3]}, r"lengths\[1\] is -1"),
    ({"lengths": [1, 2, 2]}, "sum to 5, but the packed axis has size 6"),
    ({"lengths": [1, 2, 40]}, "sum to 43"),
    ({"lengths": [2**63 - 1, 2**63 - 1, 8]}, f"sum to {2**64 + 6}"),
    ({"offsets": [0, 4, 2, 6]}, r"offsets\[1\] is 4 and offsets\[2\] is 2"),
    ({"offsets": [1, 2, 3, 6]}, "not from 1 to 6"),
    ({"offsets": [0, 2, 3, 7]}, "size 6, not from 0 to 7"),
]


@pytest.mark.parametrize(
    "bounds",
    [
        {"lengths": [1, 0, 2]},
        {"lengths": (1, 0, 2)},
        {"lengths": np.array([1, 0, 2])},
        {"lengths": torch.tensor([1, 0, 2], dtype=torch.int32)},
        {"lengths": torch.tensor([1, 9, 0, 9, 2])[::2]},
        {"offsets": [0, 1, 1, 3]},
        {"offsets": torch.tensor([0, 1, 1, 3], dtype=torch.int32)},
    ],
)
def test_forms_of_lengths(bounds, device):
    packed, weights = torch.ones(3, device=device), torch.tensor([2.0, 3.0, 4.0], device=device)
    assert segment_mul(packed, weights, **bounds).tolist() == [2, 4, 4]
    on_device = {name: torch.as_tensor(value, device=device) for name, value in bounds.items()}
    assert segment_mul(packed, weights, **on_device, kernels=" Triton").tolist() == [2, 4, 4]


def test_integers_stay_exact():
    out = segment_mul(torch.tensor([2**40 + 1, 3]), torch.tensor([3, 5]), lengths=[1, 1])
    assert out.tolist() == [3 * 2**40 + 3, 15]


@each_path
@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        *BAD_PARTITIONS,
        ({"lengths": [3, 3]}, "weights for 3 segments, but 2"),
        ({"offsets": [0, 3, 6]}, r"S \+ 1 offsets"),
    ],
)
def test_bad_lengths_on_the_host_change_nothing(bounds, message, kernels, device):
    packed = torch.ones(6, 2, device=device)
    with pytest.raises(ValueError, match=message):
        segment_mul_(packed, torch.zeros(3, device=device), **bounds, kernels=kernels)
    assert packed.eq(1).all()


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize("bounds", [bounds for bounds, _ in BAD_PARTITIONS])
def test_check_on_the_device_fails_bad_lengths(bounds, triton, device, monkeypatch):
    verdicts = []  # a real assert would end the process's use of the GPU
    monkeypatch.setattr(offsets, "assert_on_device", lambda valid, _: verdicts.append(bool(valid)))
    ((name, values),) = bounds.items()
    offsets.checked_on_device(torch.tensor(values, device=device), name == "lengths", 6, triton)
    assert verdicts == [False]


@pytest.mark.parametrize("triton", [False, True])
@pytest.mark.parametrize(("values", "are_lengths"), [([4, 0, 2], True), ([0, 4, 4, 6], False)])
def test_check_on_the_device_gives_offsets(values, are_lengths, triton, device):
    strided = torch.tensor(values, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    found = offsets.checked_on_device(strided, are_lengths, 6, triton)
    assert found.dtype == torch.int64 and found.tolist() == [0, 4, 4, 6]


@pytest.mark.parametrize("is_capturing", [False, True])
def test_lengths_on_the_host_are_checked_there_and_reach_the_op_on_the_device(is_capturing, monkeypatch):
    monkeypatch.setattr(offsets, "is_capturing", lambda device: is_capturing)
    packed, weights, calls = torch.ones(6, device="meta"), torch.ones(2, device="meta"), {}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            calls[op.name()] = args
            return op(*args, **kwargs or {})

    with Watching():
        segment_mul(packed, weights, lengths=[2, 4])
    assert calls["fxfuse::segment_mul"][2].is_meta
    assert ("aten::_to_copy" in calls) != is_capturing
    with pytest.raises(ValueError, match="sum to 7"):
        segment_mul(packed, weights, lengths=[3, 4])


@needs_gpu
def test_bad_lengths_on_a_gpu_fail_by_an_assert():
    script = """
import torch
from fxfuse.kernels.segment.op import segment_mul
torch.set_default_device("cuda")
segment_mul(torch.ones(6), torch.ones(2), lengths=torch.tensor([3, 4])).cpu()
"""
    assert (
        "device-side assert"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lengths": None}, TypeError, "exactly one of"),
        ({"offsets": [0, 1, 3]}, TypeError, "exactly one of"),
        ({"lengths": [1.0, 2.0]}, TypeError, "must hold integers"),
        ({"lengths": "12"}, TypeError, "a list of integers"),
        ({"lengths": [[1, 2]]}, ValueError, "one axis"),
        ({"weights": [1.0, 2.0]}, TypeError, "weights must be a tensor"),
        ({"weights": torch.ones(2, 5)}, ValueError, r"\[S\] or \[S, 4\]"),
        ({"weights": torch.ones(2, device="meta")}, ValueError, "is on meta"),
        ({"packed": torch.ones(())}, ValueError, "at least one axis"),
        ({"packed": torch.ones(3, 4).long()}, TypeError, "cannot be stored in torch.int64"),
        ({"packed": torch.ones(3, 1).expand(3, 4)}, RuntimeError, "share one memory location"),
        ({"dim": 2}, IndexError, "out of range"),
        ({"kernels": "cuda"}, ValueError, "kernels must be"),
        ({"weights": torch.ones(2).double(), "kernels": "triton"}, RuntimeError, "float64 weights"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        segment_mul_(**{"packed": torch.ones(3, 4), "weights": torch.ones(2), "lengths": [1, 2], **change})


def test_weights_that_are_part_of_packed_are_read_first():
    packed = torch.full((10000,), 2.0)
    assert segment_mul_(packed, packed[:2], lengths=[5000, 5000]).eq(4).all()


def jagged(device, requires_grad=False):
    parts = [torch.randn(length, 4, device=device) for length in (3, 0, 2)]
    return torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=requires_grad)


@pytest.mark.parametrize("weights_shape", [[3], [3, 4], [3, 1, 4]])
def test_jagged(weights_shape, device):
    packed = jagged(device, requires_grad=True)
    weights = torch.randn(weights_shape, device=device, requires_grad=True)
    out = segment_mul(packed, weights)
    want = torch.cat([part * weight for part, weight in zip(packed.values().split([3, 0, 2]), weights)])
    assert out.shape == packed.shape
    torch.testing.assert_close(out.values(), want)
    got, wanted = (torch.autograd.grad(x.square().sum(), (packed, weights)) for x in (out.values(), want))
    torch.testing.assert_close((got[0].values(), got[1]), (wanted[0].values(), wanted[1]))


def test_jagged_along_a_later_axis(device):
    packed, weights = jagged(device), torch.randn(3, 4, device=device)
    out = segment_mul(packed.transpose(1, 2), weights, dim=2)
    assert torch.equal(out.transpose(1, 2).values(), segment_mul(packed, weights).values())


def test_jagged_in_place_leaves_holes_alone(device):
    padded = torch.ones(2, 4, device=device)
    starts, lengths = torch.tensor([[1, 0], [2, 3]], device=device)
    packed = torch.nested.narrow(padded, 1, starts, lengths, layout=torch.jagged)
    segment_mul_(packed, torch.tensor([2.0, 3.0], device=device))
    assert padded.tolist() == [[1, 2, 2, 1], [3, 3, 3, 1]]


def test_jagged_in_place_is_differentiable(device):
    leaf, weights = jagged(device, requires_grad=True), torch.randn(3, device=device, requires_grad=True)
    outs = segment_mul_(leaf.clone(), weights), segment_mul(leaf, weights)
    got, want = (torch.autograd.grad(out.values().square().sum(), (leaf, weights)) for out in outs)
    torch.testing.assert_close((got[0].values(), got[1]), (want[0].values(), want[1]))


def test_jagged_takes_no_lengths(device):
    with pytest.raises(TypeError, match="its own offsets"):
        segment_mul(jagged(device), torch.ones(3, device=device), lengths=[3, 0, 2])


@pytest.mark.parametrize("name", ["lengths", "offsets"])
@pytest.mark.parametrize("op", [segment_mul, segment_mul_])
def test_bounds_without_values_are_refused(op, name):
    bounds = torch.empty(3 + (name == "offsets"), dtype=torch.int64, device="meta")
    with pytest.raises(ValueError, match=f"{name} on the meta device"):
        op(torch.ones(9, 4), torch.ones(3), **{name: bounds})


@pytest.mark.parametrize("lazily", [torch.conj, lambda x: x.conj().imag])
def test_a_conjugated_or_negated_view_is_scaled_in_place(lazily):
    memory, weights = torch.randn(9, 4, dtype=torch.cfloat), lazily(torch.randn(3, dtype=torch.cfloat))
    want, lengths = memory.clone(), torch.tensor([2, 0, 7])
    lazily(want).mul_(weights.repeat_interleave(lengths)[:, None])
    segment_mul_(lazily(memory), weights, lengths=lengths)
    torch.testing.assert_close(memory, want)

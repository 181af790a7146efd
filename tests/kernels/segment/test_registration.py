"""`segment_mul` under autograd, function transforms and the compiler."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

from fxfuse.kernels.segment import registration
from fxfuse.kernels.segment.op import scale_segments, segment_mul, segment_mul_
from tests.kernels.ahead_of_time import compile_launches
from tests.kernels.helpers import each_path, largest_allocation

LENGTHS = [2, 0, 3]


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize(
    "dtypes",
    [
        (torch.double, torch.double),
        (torch.cdouble, torch.cdouble),
        (torch.double, torch.cdouble),
        (torch.cdouble, torch.double),
    ],
)
def test_first_and_second_derivatives(dtypes, divide):
    packed, weights = torch.randn(5, 2, dtype=dtypes[0]), torch.rand(3, dtype=dtypes[1]) + 1
    inputs = packed.requires_grad_(), weights.requires_grad_()

    def function(x, w):
        return scale_segments(x, w, offsets=[0, 2, 2, 5], divide=divide)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("needs", [(True, True), (True, False), (False, True)])
@each_path
def test_in_place_gradients(needs, kernels, device):
    packed = torch.randn(4, 2, device=device, requires_grad=needs[0])
    weights = torch.randn(2, device=device, requires_grad=needs[1])
    leaves = [x for x in (packed, weights) if x.requires_grad]
    ours, eager = packed.clone(), packed.clone()
    segment_mul_(ours[1:], weights, lengths=[2, 1], kernels=kernels)
    eager[1:] *= weights[[0, 0, 1], None]
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), leaves) for x in (ours, eager)))


def test_in_place_refuses_a_leaf():
    leaf = torch.ones(5, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        segment_mul_(leaf, torch.zeros(3), lengths=LENGTHS)
    assert leaf.eq(1).all()


def test_in_place_invalidates_a_saved_tensor():
    saved = torch.ones(5, requires_grad=True).exp()
    with torch.no_grad():
        segment_mul_(saved, torch.ones(3), lengths=LENGTHS)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.sum().backward()


def test_in_place_holds_no_scratch():
    packed, weights = torch.ones(2**22), torch.ones(2**12)
    lengths = torch.full((2**12,), 2**10)
    assert largest_allocation(lambda: segment_mul_(packed, weights, lengths=lengths)) <= packed.nbytes / 4


def test_forward_mode_is_refused():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        segment_mul(forward_ad.make_dual(torch.ones(5), torch.ones(5)), torch.ones(3), lengths=LENGTHS)


def test_vmap():
    packed, weights = torch.randn(2, 5), torch.randn(2, 3)
    got = torch.vmap(lambda x, w: segment_mul(x, w, lengths=LENGTHS))(packed, weights)
    assert torch.equal(got, segment_mul(packed, weights, lengths=LENGTHS, dim=1))


def test_opcheck(device):
    packed, weights = torch.randn(2, 5, device=device).T, torch.randn(3, 1, device=device)
    rest = torch.tensor(LENGTHS, device=device), True, 0, False, "auto"
    torch.library.opcheck(registration.scale_, (packed, weights, *rest))
    leaves = packed.requires_grad_(), weights.requires_grad_()
    torch.library.opcheck(registration.scale, (*leaves, *rest, torch.float32))


@pytest.mark.parametrize("op", [segment_mul, segment_mul_])
@pytest.mark.parametrize("form", [list, torch.tensor])
def test_new_lengths_do_not_recompile(op, form):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(
        lambda x, w, n: op(x, w, lengths=n), backend=counter, fullgraph=True, dynamic=True
    )
    for lengths in ([2, 4, 3], [7, 2, 5]):
        packed, weights = torch.randn(sum(lengths), 6), torch.randn(3)
        want = segment_mul(packed, weights, lengths=lengths)
        assert torch.equal(compiled(packed, weights, form(lengths)), want)
    assert counter.frame_count == 1


def launches():
    """The flat and the row-weighted forms, forward and backward, at two lengths that must share kernels."""
    from fxfuse.kernels.segment import offsets

    offsets.assert_on_device = lambda *_: None  # nothing is computed here
    for lengths in ([1, 8191], [5000, 17, 4001]):
        offsets.checked_on_device(torch.tensor(lengths), True, sum(lengths), triton=True)
        for row, dtype in (((), torch.float32), ((64,), torch.bfloat16)):
            packed = torch.empty(sum(lengths), *row, dtype=dtype, requires_grad=True)
            weights = torch.empty(len(lengths), *row, dtype=dtype, requires_grad=True)
            segment_mul(packed, weights, lengths=lengths, kernels="triton").backward(packed)


@pytest.mark.slow
def test_kernels_compile_without_spills():
    cards = ("sm_80", "sm_90")
    records = compile_launches(launches, cards)
    assert len(records) == 7 * len(cards)
    assert not any(record.spilled_bytes for record in records)

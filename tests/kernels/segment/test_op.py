"""`segment_mul` against `repeat_interleave`, on both paths."""

import pytest
import torch

from fxfuse.kernels.segment import torch_path, triton_path
from fxfuse.kernels.segment.op import scale_segments, segment_mul, segment_mul_
from tests.accuracy import assert_as_accurate_as_eager
from tests.kernels.helpers import INTERPRETS, with_gradients

pytestmark = pytest.mark.usefixtures("poisoned_memory")
LENGTHS = [0, 3, 0, 0, 21, 1, 1, 1, 2, 11, 0]
N, S = sum(LENGTHS), len(LENGTHS)


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    return request.param


@pytest.fixture
def small_blocks(monkeypatch):
    """Lets small tensors span many blocks and tiles."""
    monkeypatch.setattr(triton_path, "TILE_ELEMENTS", 128)
    monkeypatch.setattr(triton_path, "STEPS_PER_TILE", 2)
    monkeypatch.setattr(torch_path, "step_bytes", lambda _: 512)
    monkeypatch.setattr(torch_path, "LONG_SEGMENT_WEIGHTS", 16)


def repeated(weights, lengths, packed, dim=0):
    if weights.ndim == 1:
        weights = weights.view([-1 if axis == dim % packed.ndim else 1 for axis in range(packed.ndim)])
    return weights.repeat_interleave(torch.as_tensor(lengths, device=weights.device), dim)


def assert_matches_eager(packed, weights, lengths, kernels, dim=0, seed=None, divide=False):
    def ours(x, w):
        return scale_segments(x, w, lengths=lengths, dim=dim, kernels=kernels, divide=divide)

    def eager(x, w):
        return (torch.div if divide else torch.mul)(x, repeated(w, lengths, x, dim))

    seed = torch.randn(packed.shape, device=packed.device) if seed is None else seed
    got, want = (with_gradients(function, (packed, weights), seed) for function in (ours, eager))
    torch.testing.assert_close(got[0], want[0], rtol=0, atol=0)
    torch.testing.assert_close(got[1:], want[1:])


LAYOUTS = {
    "flat": (lambda new: new(N), [S], 0),
    "odd rows": (lambda new: new(N, 7), [S], 0),
    "aligned rows": (lambda new: new(N, 2, 16), [S], 0),
    "wide rows": (lambda new: new(N, torch_path.WIDE_ROW), [S], 0),
    "wide columns": (lambda new: new(torch_path.WIDE_ROW, N), [S], 1),
    "a row of weights": (lambda new: new(N, 5), [S, 5], 0),
    "shared along one axis": (lambda new: new(N, 2, 3), [S, 1, 3], 0),
    "shared along the last axis": (lambda new: new(N, 2, 3), [S, 2, 1], 0),
    "last axis": (lambda new: new(3, N), [S], -1),
    "last axis, a column of weights": (lambda new: new(3, N), [3, S], 1),
    "middle axis": (lambda new: new(2, N, 3), [S], 1),
    "transposed": (lambda new: new(3, N).T, [S, 3], 0),
    "every other element": (lambda new: new(2 * N + 1)[1::2], [S], 0),
    "no two axes merge": (lambda new: new(3, 4, N, 4)[:2, :3, :, :2], [2, 1, S, 2], 2),
    "expanded": (lambda new: new(N, 1).expand(N, 4), [S], 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_result_and_gradients(layout, kernels, device, small_blocks):
    make, weights_shape, dim = LAYOUTS[layout]
    packed = make(lambda *shape: torch.randn(shape, device=device))
    assert_matches_eager(packed, torch.randn(weights_shape, device=device), LENGTHS, kernels, dim)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "expanded"])
def test_in_place_writes_only_its_own_elements(layout, kernels, device, small_blocks):
    make, weights_shape, dim = LAYOUTS[layout]
    packed, weights = (
        make(lambda *shape: torch.randn(shape, device=device)),
        torch.randn(weights_shape, device=device),
    )
    storage = packed.new_empty(0).set_(packed.untyped_storage())
    want = storage.clone()
    want.as_strided(packed.shape, packed.stride(), packed.storage_offset()).mul_(
        repeated(weights, LENGTHS, packed, dim)
    )
    assert segment_mul_(packed, weights, lengths=LENGTHS, dim=dim, kernels=kernels) is packed
    assert torch.equal(storage, want)


@pytest.mark.parametrize("weights_shape", [[3], [3, 70]])
def test_rows_wider_than_a_tile(weights_shape, kernels, device, small_blocks):
    packed = torch.randn(7, 72, device=device)[:, :70]
    assert_matches_eager(packed, torch.randn(weights_shape, device=device), [1, 5, 1], kernels)


def test_one_huge_segment_among_tiny_ones(kernels, device, small_blocks):
    lengths = [1, 0, 2] * 30 + [700] + [0, 1] * 40
    # Whole numbers add up exactly, in whichever order a card sums them.
    packed, seed = torch.randint(-99, 99, (2, sum(lengths)), device=device).float()
    assert_matches_eager(packed, torch.randn(len(lengths), device=device), lengths, kernels, seed=seed)


@pytest.mark.parametrize("seed", [lambda x: x[:1, :1].expand_as(x), lambda x: x.T.contiguous().T])
def test_strided_gradient(seed, kernels, device):
    packed, weights = torch.randn(9, 16, device=device), torch.randn(2, device=device)
    assert_matches_eager(packed, weights, [4, 5], kernels, seed=seed(torch.randn_like(packed)))


def test_expanded_weights_get_a_gradient_for_each_element(kernels, device):
    weights = torch.randn(2, 1, device=device).expand(2, 16)
    assert_matches_eager(torch.randn(9, 16, device=device), weights, [4, 5], kernels)


@pytest.mark.parametrize("divide", [False, True])
@pytest.mark.parametrize("unused", [torch.nan, 0.0])
def test_weights_of_empty_segments_reach_nothing(divide, unused, kernels, device, small_blocks):
    weights = (
        torch.rand(S, device=device).add(1).masked_fill(torch.tensor(LENGTHS, device=device) == 0, unused)
    )
    assert_matches_eager(torch.randn(N, 3, device=device), weights, LENGTHS, kernels, divide=divide)


def test_nan_stays_in_its_segment(kernels, device, small_blocks):
    packed, weights = torch.randn(N, device=device), torch.randn(S, device=device, requires_grad=True)
    packed[1] = torch.nan
    segment_mul(packed, weights, lengths=LENGTHS, kernels=kernels).sum().backward()
    assert weights.grad.isnan().nonzero().tolist() == [[1]]


@pytest.mark.parametrize(("shape", "lengths"), [((0, 3), []), ((0,), [0, 0]), ((4, 0), [1, 3])])
def test_empty_tensors(shape, lengths, kernels, device):
    packed, weights = torch.randn(shape, device=device), torch.randn(len(lengths), device=device)
    out, grad_packed, grad_weights = with_gradients(
        lambda x, w: segment_mul(x, w, lengths=lengths, kernels=kernels), (packed, weights), packed
    )
    assert out.shape == grad_packed.shape == shape
    assert torch.equal(grad_weights, torch.zeros_like(weights))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_accuracy(dtype, kernels, device):
    if (dtype, kernels) == (torch.bfloat16, "triton") and INTERPRETS:
        pytest.skip("the interpreter truncates to bf16")
    lengths = [70, 3, 14, 9]
    packed, seed = torch.randn(2, sum(lengths), 256, device=device).to(dtype)
    weights = torch.randn(4, 256, device=device).to(dtype)

    def eager(x, w):
        return x * repeated(w, lengths, x)

    got = with_gradients(
        lambda x, w: segment_mul(x, w, lengths=lengths, kernels=kernels), (packed, weights), seed
    )
    exact = with_gradients(eager, (packed.double(), weights.double()), seed)
    for results in zip(got, with_gradients(eager, (packed, weights), seed), exact):
        assert_as_accurate_as_eager(*results)


def test_dtypes_promote(kernels, device):
    packed, weights = torch.randn(9, 4, device=device).half(), torch.randn(2, device=device)
    assert_matches_eager(packed, weights, [4, 5], kernels)
    want = packed.clone().mul_(repeated(weights, [4, 5], packed))
    assert torch.equal(segment_mul_(packed, weights, lengths=[4, 5], kernels=kernels), want)


def test_gradient_is_the_same_on_every_run(kernels, device):
    lengths = [300, 1, 4500]
    packed, weights = torch.randn(sum(lengths), device=device), torch.randn(3, device=device)
    first, second = (
        with_gradients(
            lambda x, w: segment_mul(x, w, lengths=lengths, kernels=kernels), (packed, weights), packed
        )
        for _ in range(2)
    )
    assert torch.equal(first[2], second[2])


def test_pieces_for_a_gpu_without_triton(monkeypatch):
    monkeypatch.setattr(
        torch_path, "_pieces", lambda offsets, size, *_: torch_path.even_pieces(offsets, size, 7)
    )
    assert_matches_eager(torch.randn(N, 3), torch.randn(S), LENGTHS, "torch")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="takes 9 GiB")
def test_more_elements_than_int32_counts(kernels):
    lengths = [2**31 - 3, 0, 10, 5]
    packed = torch.ones(sum(lengths), dtype=torch.float16, device="cuda")
    weights = torch.tensor([2.0, 3, 4, 5], dtype=torch.float16, device="cuda")
    segment_mul_(packed, weights, lengths=torch.tensor(lengths, device="cuda"), kernels=kernels)
    assert packed[-17:].tolist() == [2] * 2 + [4] * 10 + [5] * 5
    assert (packed[:-15] == 2).all()


def test_elements_further_apart_than_int32_counts(kernels, device):
    torch.use_deterministic_algorithms(False)  # or `empty` would touch all 4 GiB
    packed = torch.empty_strided((3, 2), (2**30 + 16, 1), dtype=torch.float16, device=device).fill_(1)
    segment_mul_(packed, packed.new_tensor([2, 3]), lengths=[2, 1], kernels=kernels)
    assert packed.tolist() == [[2, 2], [2, 2], [3, 3]]


def test_operands_can_still_be_resized():
    weights, lengths = torch.randn(S), torch.tensor(LENGTHS)
    segment_mul(torch.randn(N), weights, lengths=lengths)
    assert weights.untyped_storage().resizable() and lengths.untyped_storage().resizable()

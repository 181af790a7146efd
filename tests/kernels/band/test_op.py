"""The band ops and their gradients against the definitions."""

import math
from functools import partial

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fxfuse.kernels.band import design
from fxfuse.kernels.band.op import band_apply, band_scores
from fxfuse.kernels.band.reference import band_apply_reference, band_scores_reference
from tests.accuracy import assert_as_accurate_as_eager
from tests.kernels.helpers import INTERPRETS, each_path, needs_gpu, with_gradients

REFERENCES = {band_scores: band_scores_reference, band_apply: band_apply_reference}
each_op = pytest.mark.parametrize("op", REFERENCES)
pytestmark = pytest.mark.usefixtures("poisoned_memory")


def operands(op, offsets, batch=(), queries=70, keys=70, depth=5, **kwargs):
    """Small integers, so that every order of summation gives the same bits."""
    columns = depth if op is band_scores else len(offsets)
    shapes = (*batch, queries, columns), (*batch, keys, depth)
    return [torch.randint(-2, 3, shape).to(**{"dtype": torch.float32} | kwargs) for shape in shapes]


def small_integers(out):
    """Transposed, as a gradient may be."""
    return (torch.arange(out.numel()) * 7 % 5 - 2).to(out).view(out.mT.shape).mT


def assert_exact(op, a, b, offsets, kernels, **edge):
    got = with_gradients(partial(op, offsets=offsets, kernels=kernels, **edge), (a, b), small_integers)
    want = with_gradients(partial(REFERENCES[op], offsets=offsets, **edge), (a, b), small_integers)
    assert got[0].is_contiguous()
    torch.testing.assert_close(got, want, rtol=0, atol=0)


BANDS = {
    "around": (range(-9, 10), {}),
    "causal": (range(-12, 1), {"queries": 20, "keys": 75}),
    "descending": (range(14, -20, -3), {"keys": 33}),
    "off the diagonal": (range(40, 60, 2), {"queries": 30, "keys": 50}),
    "wider than the sequence": (range(-30, 25), {"queries": 7, "keys": 9}),
    "scattered": ([5, -40, 0, 0, 300], {}),
    "mixed": ([-50, *range(-4, 5), 33], {"queries": 40, "keys": 40}),
}


@each_op
@each_path
@pytest.mark.parametrize("band", BANDS)
@pytest.mark.parametrize("edge", [{"fill": 3.0}, {"edge": "clamp"}, {"edge": "wrap"}], ids=str)
def test_offsets_and_edges(op, kernels, band, edge, device):
    offsets, sizes = BANDS[band]
    assert_exact(op, *operands(op, offsets, device=device, **sizes), offsets, kernels, **edge)


@each_op
@each_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_band_with_whole_tiles(op, kernels, dtype, device):
    offsets = range(-70, 131)
    assert_exact(op, *operands(op, offsets, (), 130, 200, 3, dtype=dtype, device=device), offsets, kernels)


@each_op
@each_path
@pytest.mark.parametrize("offsets", [range(-5, 6), range(5, -6, -1), [-2, 7]], ids=str)
@pytest.mark.parametrize("depth", [1, 130])
def test_depths(op, kernels, offsets, depth, device):
    assert_exact(op, *operands(op, offsets, (), 12, 15, depth, device=device), offsets, kernels)


runs = st.builds(
    lambda first, step, count: [first + step * index for index in range(count)],
    st.integers(-90, 90),
    st.sampled_from([1, 1, 1, -1, 2, -3, 50, 4000]),
    st.sampled_from([1, 3, 8, 20, 70, 140]),
)


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@example(band_scores, [range(-3, 9)], (), 700, 690, 4, {"fill": 2.0}, 2**22)
@example(band_apply, [range(-30, 90, 2)], (2,), 1500, 1300, 2, {}, 2**22)
@given(
    st.sampled_from(list(REFERENCES)),
    st.lists(runs, min_size=1, max_size=2),
    st.sampled_from([(), (3,), (2, 2)]),
    st.integers(1, 150),
    st.integers(1, 150),
    st.sampled_from([1, 2, 6]),
    st.sampled_from([{}, {"fill": 2.0}, {"edge": "clamp"}, {"edge": "wrap"}]),
    st.sampled_from([2**12, 2**16, 2**22]),
)
def test_any_band_in_steps_of_any_size(op, runs, batch, queries, keys, depth, edge, step_bytes):
    offsets = [offset for run in runs for offset in run]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(design, "step_room", lambda _: step_bytes)
        assert_exact(op, *operands(op, offsets, batch, queries, keys, depth), offsets, "torch", **edge)


@each_op
@each_path
def test_each_head_has_its_dilation(op, kernels, device):
    dilations = [1, 1, 2]
    a, b = operands(op, range(9), (2, 3), 20, 20, device=device)

    def by_head(a, b):
        heads = zip(a.unbind(1), b.unbind(1), dilations)
        return torch.stack([REFERENCES[op](a, b, range(-6 * d, 3 * d, d)) for a, b, d in heads], 1)

    got = with_gradients(
        partial(op, left=6, right=2, dilation=dilations, kernels=kernels), (a, b), small_integers
    )
    torch.testing.assert_close(got, with_gradients(by_head, (a, b), small_integers), rtol=0, atol=0)


LAYOUTS = {
    "heads within rows": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "column major": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: x.repeat_interleave(2, -1).repeat_interleave(2, -2)[..., 1::2, 1::2],
    "one row for all": lambda x: x[..., :1, :].expand_as(x),
    "one column for all": lambda x: x[..., :1].expand_as(x),
}


@each_op
@each_path
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(op, kernels, layout, device):
    offsets = [*range(-4, 5), 9]
    a, b = map(LAYOUTS[layout], operands(op, offsets, (1, 2), 14, 14, device=device))
    assert_exact(op, a, b, offsets, kernels)


@each_op
@each_path
def test_batch_axes_broadcast(op, kernels, device):
    a, b = operands(op, range(8), (2, 1, 2), 9, 9, device=device)
    assert_exact(op, a[:, :, :1], b[0], range(8), kernels)


@each_path
@pytest.mark.parametrize("offsets", [range(-4, 5), [-3, 2]], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_scores_off_the_ends_are_constants(kernels, offsets, dtype, device):
    x, y = operands(band_scores, offsets, (), 12, 12, dtype=dtype, device=device)
    assert_exact(band_scores, x, y, offsets, kernels, fill=-math.inf)
    off_end = band_scores_reference(x, y, offsets, fill=math.inf).isinf()
    scores = partial(band_scores, offsets=offsets, kernels=kernels)
    assert scores(x + math.nan, y)[off_end].eq(0).all()
    grad = torch.ones_like(off_end, dtype=dtype).masked_fill(off_end, math.nan)
    assert all(each.isfinite().all() for each in with_gradients(scores, (x, y), grad))


@each_path
def test_infinite_padding_reaches_only_the_rows_that_read_it(kernels, device):
    ones = torch.ones(20, 9, device=device)
    got = band_apply(ones, ones, 4, 4, fill=math.inf, kernels=kernels)
    assert got[:, 0].tolist() == [math.inf] * 4 + [9] * 12 + [math.inf] * 4


@each_op
@each_path
@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"queries": 0}, {"keys": 0}, {"depth": 0}], ids=str)
@pytest.mark.parametrize("offsets", [range(-4, 5), [3], []], ids=str)
def test_empty_inputs(op, kernels, sizes, offsets, device):
    a, b = operands(op, offsets, device=device, **sizes)
    out, *grads = with_gradients(partial(op, offsets=offsets, kernels=kernels), (a, b), small_integers)
    assert out.shape == (*a.shape[:-1], len(offsets) if op is band_scores else b.shape[-1])
    assert not any(each.count_nonzero() for each in (out, *grads))


@each_op
@each_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("offsets", [range(-64, 65), [*range(-8, 8), -30, 41]], ids=["wide", "mixed"])
def test_rounds_as_little_as_eager(op, kernels, dtype, offsets, device):
    if (kernels, dtype) == ("triton", torch.bfloat16) and INTERPRETS:
        pytest.skip("Triton's interpreter cannot compute in bf16")
    a, b = (torch.randn_like(x) for x in operands(op, offsets, (), 64, 64, 64, dtype=dtype, device=device))
    reference = partial(REFERENCES[op], offsets=offsets)
    grad = torch.randn_like(reference(a, b))
    got = with_gradients(partial(op, offsets=offsets, kernels=kernels), (a, b), grad)
    exact = with_gradients(reference, (a.double(), b.double()), grad)
    for each in zip(got, with_gradients(reference, (a, b), grad), exact):
        assert_as_accurate_as_eager(*each)


@needs_gpu
@each_path
def test_more_than_2_to_the_31_elements(kernels):
    length, tail = 2**31 // 513 + 4096, 600
    x, y = operands(band_scores, (), (), length, length, 16, dtype=torch.float16, device="cuda")
    scores = band_scores(x, y, 0, 512, kernels=kernels)
    assert torch.equal(scores[-tail:], band_scores_reference(x[-tail:], y[-tail:], range(513)))
    want = band_apply_reference(scores[-tail:].float(), y[-tail:].float(), range(513))
    assert torch.equal(band_apply(scores, y, 0, 512, kernels=kernels)[-tail:], want.half())

"""Loops that scale one slice at a time."""

from itertools import accumulate, pairwise

import pytest
import torch

import fxfuse
from tests.passes.harness import Rewritten, assert_like_eager, rewritten_like_eager

LENGTHS = [3, 0, 1, 5, 3]
N, S = sum(LENGTHS), len(LENGTHS)
SPANS = list(pairwise([0, *accumulate(LENGTHS)]))


def inputs(*weights_shape):
    return torch.randn(N, 4), torch.rand(S, *weights_shape) + 1


def multiply(x, w, lengths=LENGTHS):
    start = 0
    for index, length in enumerate(lengths):
        x[start : start + length] *= w[index]
        start += length
    return x


def assign(x, w):
    for (start, stop), weight in zip(SPANS, w):
        x[start:stop] = weight * x[start:stop]
    return x


def divide_backwards(x, w):
    for index in reversed(range(S)):
        x.narrow(0, SPANS[index][0], LENGTHS[index]).div_(w[index] + 1)
    return x


def part_of_a_view(x, w):
    columns = x.T
    for index, (start, stop) in enumerate(SPANS[2:]):
        columns[1:3, start:stop] *= w[2 * index]
    return x


def numbers_with_gaps(x, w):
    x[1:3] *= 0.1
    x[5:6] *= w[0]
    x[8:] *= 3
    return x


def fill(x, w):
    out = torch.empty_like(x)
    for index, (start, stop) in enumerate(SPANS):
        out[start:stop] = x[start:stop] / w[index]
    return out


def split(x, w, lengths=LENGTHS):
    return torch.cat([piece * weight for piece, weight in zip(x.split(lengths), w)])


@pytest.mark.parametrize("loop", [multiply, assign, divide_backwards, part_of_a_view, numbers_with_gaps])
def test_an_input_is_scaled_in_place(loop):
    rewritten = rewritten_like_eager(loop, *inputs(), gradients=False)
    assert rewritten.kinds == ["segment"] and rewritten.graphs[0].code.count("fxfuse.segment_mul_.") == 1


@pytest.mark.parametrize("weights_shape", [[], [4]])
@pytest.mark.parametrize("loop", [multiply, divide_backwards, fill, split])
def test_gradients(loop, weights_shape):
    assert rewritten_like_eager(lambda x, w: loop(x + 1, w), *inputs(*weights_shape)).kinds == ["segment"]


def test_evenly_spaced_weights_are_not_stacked():
    assert "stack" not in rewritten_like_eager(split, *inputs()).graphs[0].code


def test_slices_of_a_later_axis_and_numbers():
    def function(x):
        return torch.cat([x[:, 1:2] / 2, x[:, 2:] / 3], -1)

    assert rewritten_like_eager(function, torch.randn(3, 5)).kinds == ["segment"]


@pytest.mark.parametrize("loop", [multiply, split])
def test_a_wide_scalar_weight_is_not_rounded(loop):
    packed, weights = torch.full((N, 4), 2.0**-10).half(), torch.full((S,), 2.0**17)
    assert rewritten_like_eager(loop, packed, weights, gradients=False).kinds == ["segment"]


def test_a_weight_may_depend_on_its_own_slice():
    def normalise(x):
        for piece in x.split(LENGTHS):
            piece /= piece.norm()

    assert rewritten_like_eager(normalise, torch.randn(N, 4), gradients=False).kinds == ["segment"]


@pytest.mark.parametrize("loop", [multiply, split])
def test_new_lengths_share_a_graph(loop):
    rewritten = Rewritten(loop, dynamic=True)
    for lengths in ([2, 4, 3], [7, 2, 5], [6, 6, 9]):
        arguments = torch.randn(sum(lengths), 10), torch.randn(3), lengths
        assert_like_eager(loop, rewritten, *arguments, gradients=False)
    assert rewritten.kinds == ["segment"]


def test_weights_inside_the_tensor_on_a_later_call_compile_again():
    def loop(x, w):
        x[:4] *= w[1]
        x[4:] *= w[0]

    rewritten, packed = Rewritten(loop), torch.rand(N) + 1
    assert_like_eager(loop, rewritten, packed, torch.randn(2), gradients=False)
    assert_like_eager(loop, rewritten, packed, packed[3:5], gradients=False)
    assert rewritten.kinds == ["segment"] and "may share memory" in rewritten.reasons("segment")


def overlap(x, w):
    x[:5] *= w[0]
    x[4:] *= w[1]


def reads_an_earlier_turn(x, w):
    x[:5] *= w[0]
    x[5:] *= x[0, 0]


def writes_the_weights(x, w):
    x[:5] *= w[0]
    w += 1
    x[5:] *= w[0]


def keeps_a_piece(x, w):
    pieces = [x[:5] * w[0], x[5:] * w[1]]
    return torch.cat(pieces), pieces[0].sum()


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (overlap, "overlap"),
        (reads_an_earlier_turn, "already scaled"),
        (writes_the_weights, "may write the tensor"),
        (keeps_a_piece, "also read by sum"),
    ],
)
def test_near_misses(loop, reason):
    rewritten = rewritten_like_eager(loop, *inputs(), gradients=False)
    assert not rewritten.kinds and reason in rewritten.reasons("segment")


def leaves_rows_unfilled(x, w):
    out = torch.zeros_like(x)
    out[:4], out[5:] = x[:4] * w[0], x[5:] * w[1]
    return out


def moves_rows(x, w):
    x[:6] = x[6:] * w[0]
    x[6:] = x[:6] * w[1]


@pytest.mark.parametrize(
    "function",
    [
        leaves_rows_unfilled,
        moves_rows,
        lambda x, w: torch.cat([x[5:] * w[0], x[:5] * w[1]]),
        lambda x, w: torch.cat([x[:5] * w[0], x[5:] / w[1]]),
        lambda x, w: torch.cat([x[:5] * w[:, None], x[5:10] * w[:, None]]),
    ],
)
def test_other_loops_stay(function):
    assert not rewritten_like_eager(function, *inputs(), gradients=False).kinds


def test_numbers_beyond_a_narrow_integer_dtype_wrap():
    def function(x):
        return torch.cat([piece * number for piece, number in zip(x.split(4), (200, 3, -300))])

    assert rewritten_like_eager(function, torch.randint(-9, 9, (N, 4), dtype=torch.int8)).kinds == ["segment"]


@pytest.mark.parametrize(("turns", "kinds"), [(4, []), (16, ["segment"])])
def test_a_few_writes_in_place_are_left_to_inductor(turns, kinds):
    def scale(packed, weights):
        for turn in range(turns):
            packed[1024 * turn : 1024 * (turn + 1)] *= weights[turn]

    report = fxfuse.explain(scale, (torch.empty(1024 * turns, 1024), torch.empty(turns)), target="cpu")
    assert [x.kind for x in report.rewrites] == kinds

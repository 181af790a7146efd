"""`Index` against NumPy, at every point of its axes."""

import numpy as np
import pytest

from fxfuse.ir.index import Index, flat_position, radix_axes, unflatten
from tests.proofs.expressions import at, spaces

fixed_or_symbolic = pytest.mark.parametrize("count, is_symbolic", [(1500, False), (200, True)])


@fixed_or_symbolic
def test_simplifying_keeps_every_value(count, is_symbolic):
    for space in spaces(count, is_symbolic):
        index, values = space.expression(4)
        for length in space.lengths:
            assert (space.value(index, length) == values(length)).all(), index


@fixed_or_symbolic
def test_bounds_hold_at_every_length(count, is_symbolic):
    bounded = 0
    for space in spaces(count, is_symbolic):
        index, values = space.expression(3)
        if ends := index.bounds():
            bounded += 1
            for length in space.lengths:
                assert (
                    at(ends[0], length) <= values(length).min() <= values(length).max() <= at(ends[1], length)
                ), index
    assert bounded > count / 2


@fixed_or_symbolic
def test_conditions_keep_their_truth(count, is_symbolic):
    for space in spaces(count, is_symbolic):
        condition, truth = space.condition(2)
        for length in space.lengths:
            assert (space.truth(condition, length) == truth(length)).all(), condition


@fixed_or_symbolic
def test_an_index_is_found_in_a_set_after_its_axes_are_split(count, is_symbolic):
    respelled = 0
    for space in spaces(count, is_symbolic):
        index, _ = space.expression(3)
        known, terms = {index}, dict(index.terms)
        for axis in space.axes:
            Index.of(axis).divmod(2)
        respelled += list(terms) != list(index.terms)
        assert index in known and Index(index.constant, index.terms) in known
    assert respelled > count / 10


def test_substituting_an_axis_by_its_mirror_flips_the_values():
    for space in spaces(500, is_symbolic=False):
        index, values = space.expression(3)
        mirrored = index.substitute({x: -Index.of(x) + x.size - 1 for x in space.axes[0].leaves()})
        assert (space.value(mirrored, 2) == values(2)[::-1]).all(), index


@pytest.mark.parametrize("shape", [(24,), (4, 6), (2, 3, 4), (3, 8), (12, 2), (2, 2, 2, 3)])
def test_a_reshape_reads_the_same_position(shape):
    space = next(spaces(1, is_symbolic=False))
    space.axes = [Index.over(size).axes[0] for size in (6, 4)]
    position = flat_position(map(Index.of, space.axes), (6, 4))
    entries = unflatten(position, shape)
    assert np.array_equal([space.value(x, 2).ravel() for x in entries], np.unravel_index(range(24), shape))
    assert flat_position(entries, shape) == position
    assert all(radix_axes(x) is not None for x in entries) == (shape not in [(4, 6), (2, 2, 2, 3)])

"""FXFUSE_PROGRAMS sets how many run, and FXFUSE_SEED the seed of the first."""

import collections
import itertools
import os

import pytest

from fxfuse.options import KINDS
from tests.random_programs.trial import Trial

COUNT, FIRST = int(os.environ.get("FXFUSE_PROGRAMS", 100)), int(os.environ.get("FXFUSE_SEED", 0))
BATCH = 100  # Inductor compiles one of each batch, since that takes as long as twenty others
PATTERN_OF = {
    "band": "band",
    "outer_linear": "outer_product",
    "segment": "segments",
    "rel_pos": "relative_positions",
    "window_attention": "window_attention",
    "attention": "any_attention",
    "contraction": "differences",
    "stream": "reduced_away",
}


@pytest.mark.parametrize("first", range(FIRST, FIRST + COUNT, BATCH))
@pytest.mark.slow
def test_random_programs_match_eager(first):
    seeds, fired, faults = range(first, min(first + BATCH, FIRST + COUNT)), collections.Counter(), []
    for seed in seeds:
        try:
            fired.update(Trial(seed, inductor=seed % BATCH == 1).check() or ())
        except AssertionError as fault:
            faults.append(str(fault))
    assert not faults, "\n".join(faults)
    assert len(seeds) < BATCH or (fired["contraction"] > BATCH / 4 and len(fired) >= len(KINDS) - 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_trains_under_inductor(kind):
    """On the first program in which it fires."""

    def fires_in_training(seed):
        trial = Trial(seed)
        trial.calls = trial.calls[:1]
        return (
            PATTERN_OF[kind] == trial.pattern.__name__
            and kind in (trial.check() or ())
            and trial.has_compared_gradients
        )

    trial = Trial(next(filter(fires_in_training, itertools.count(FIRST))), inductor=True)
    trial.calls = trial.calls[:2]
    assert kind in trial.check() and trial.has_compared_gradients

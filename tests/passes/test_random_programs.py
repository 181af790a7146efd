"""FXFUSE_PROGRAMS sets how many run, and FXFUSE_SEED which."""

import collections
import os

from hypothesis import HealthCheck, Phase, given, reject, seed, settings

from tests.passes.harness import assert_like_eager, rewritten_like_eager
from tests.passes.programs import programs

COUNT = int(os.environ.get("FXFUSE_PROGRAMS", 100))


def runs_in_eager(program, gradients):
    try:
        assert_like_eager(program.function(), program.function(), *program.inputs, gradients=gradients)
    except RuntimeError:  # it writes an input, or a value that the backward needs
        return False
    return True


def check(program):
    """Gives the kinds of rewrite that fired."""
    gradients = runs_in_eager(program, gradients=True)
    try:
        return rewritten_like_eager(
            program.function(), *program.inputs, gradients=gradients, **program.options
        ).kinds
    except Exception as error:
        if "the least that" in str(error):
            reject()
        raise


def test_random_programs_match_eager():
    fired = collections.Counter()

    @seed(int(os.environ.get("FXFUSE_SEED", 0)))
    @settings(
        max_examples=COUNT,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs)
    def run(program):
        fired.update(set(check(program)))

    run()
    print(dict(fired))
    assert fired["contraction"] > COUNT / 5

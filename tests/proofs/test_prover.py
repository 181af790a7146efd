"""`never` against a search of every point."""

import pytest

from fxfuse.passes.prove.prover import never
from tests.proofs.expressions import EXAMPLE, LENGTH, facts, spaces


@pytest.mark.parametrize("count, is_symbolic, least_share", [(1500, False, 0.95), (300, True, 0.75)])
def test_it_proves_most_of_what_is_true_and_nothing_else(count, is_symbolic, least_share):
    proved = true = 0
    for space in spaces(count, is_symbolic):
        (first, first_truth), (second, second_truth), known = space.condition(1), space.condition(2), facts()
        is_proved = never(known, first, second)
        proved += is_proved
        true += not (first_truth(EXAMPLE) & second_truth(EXAMPLE)).any()
        for length in space.lengths if is_proved else ():
            is_guarded = all(fact.subs(LENGTH, length) for fact in known.assumed)
            assert is_guarded or length != EXAMPLE
            assert not (is_guarded and (first_truth(length) & second_truth(length)).any()), (first, second)
    assert count / 5 < least_share * true <= proved < count * 4 / 5

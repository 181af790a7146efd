"""Indices, conditions and plans print as one would write them."""

import torch

from fxfuse.ir.conditions import any_of, in_range, not_negative
from fxfuse.ir.index import Index, extreme
from fxfuse.planner.machine import fixed_machine
from fxfuse.planner.network import Network
from fxfuse.planner.plan import ranked_plans
from tests.proofs.expressions import LENGTH, spaces


def test_an_index():
    i, j = Index.over(7), Index.over(LENGTH)
    assert str(i * 4 - j - 1) == "4*i - j - 1"
    assert str((i + j).divmod(3)[1] * (LENGTH + 1)) == "(n + 1)*((i + j) % 3)"
    assert str(extreme(True, i - 2, Index())) == "max(i - 2, 0)"


def test_a_printed_index_has_the_same_values():
    for space in spaces(300, is_symbolic=False):
        index, values = space.expression(3)
        if len(index.axes) == 1:
            points = space.points(2)[index.axes[0]].ravel().tolist()
            assert [eval(str(index), {"i": i}) for i in points] == values(2).ravel().tolist(), str(index)


def test_a_condition():
    i, j = Index.over(9), Index.over(9)
    assert str(any_of([not_negative(-i), in_range(j - i + 3, 6)])) == "0 >= i or (j + 3 >= i and i + 2 >= j)"


def test_a_plan():
    network = Network(((0, 1), (2, 1), (2, 3)), (0, 3), (4096, 16, 2048, 16), torch.float32)
    plan = ranked_plans(network, fixed_machine("cpu"))[0]
    assert plan.formula() == "(ab @ (cb @ cd)) -> ad"
    assert str(plan).splitlines()[::2] == [
        "a=4096, b=16, c=2048, d=16",
        "ab,db->ad by a matmul, into 256 KiB",
    ]

"""The formulas that `dump --lifted` shows."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.capture.trace import trace
from fxfuse.options import parse_options


def with_an_old_copy(x):
    new = x.exp()
    old = new.clone()
    new.mul_(2)
    return new - old


@pytest.mark.parametrize(
    "function, formula",
    [
        (with_an_old_copy, "= new[i, j] - old[i, j]"),
        (lambda x: F.pad(x, (1, 1)), "= x[i, j - 1] if j >= 1 and "),
        (lambda x: x.triu(len(x) - 5), "= x[i, j] if "),
        (lambda x: x.T.cumsum(1, dtype=torch.int32), "x[k, i], dtype=torch.int32)[j]"),
        (lambda x: F.layer_norm(x, x.shape[1:], None, x[0]), "x[i, k], bias=x[0, k])[j]"),
        (lambda x: torch.full_like(x, 2.7, dtype=torch.long), "= int64(2.7)"),
        (lambda x: (torch.full_like(x, 2**62, dtype=torch.long) * 4).bool(), "= bool("),
    ],
)
def test_a_formula(function, formula):
    report = trace(function, (torch.ones(8, 4),), {}, *parse_options({"dynamic": True}), lifted=True)
    assert formula in [line for step in report.graphs[0].before.steps for line in step.lifted][-1]

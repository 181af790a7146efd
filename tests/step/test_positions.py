import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.step import positions


def by_positions(x, _):
    return (F.unfold(x, 3, padding=1).view(2, 4, 9, -1) * x.view(2, 4, 1, -1)).sum(2)


def by_data(x, rows):
    return (x[:, :, (rows[:, None] + torch.arange(3)) % 8] ** 2).sum(3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "disable", "saves_indices"),
    [(by_positions, (), False), (by_positions, "recompute", True), (by_data, (), True)],
)
def test_indices_are_saved_unless_they_follow_from_positions(function, disable, saves_indices, monkeypatch):
    monkeypatch.setattr(positions, "_LEAST_BYTES", 0)
    x, rows, saved = torch.randn(2, 4, 8, 8, requires_grad=True), torch.randint(8, (5,)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        got = fxfuse.optimize(function, disable=disable)(x, rows)
    want = function(x, rows)
    assert (torch.int64 in saved) == saves_indices
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sum(), x)] for y in (got, want)))

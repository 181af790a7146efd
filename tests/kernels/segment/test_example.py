import re
import runpy
from pathlib import Path

import pytest
import torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/rnnt_loss.py"))


def test_the_packed_loss_matches_the_padded_one(capsys):
    EXAMPLE["main"]()
    differences = re.findall(r"largest difference in the \w+: (\S+)", capsys.readouterr().out)
    assert len(differences) == 2 and max(map(float, differences)) < 1e-12


def test_its_backward_scales_the_saved_gradients_in_place_and_only_once():
    logits = torch.randn(2 * 3 + 4, 5, requires_grad=True)
    losses = EXAMPLE["PackedRnntLoss"].apply(logits, [torch.tensor([1, 2]), torch.tensor([3])], [2, 2])
    (saved,) = losses.grad_fn.saved_tensors
    (gradient,) = torch.autograd.grad(losses.sum(), logits, retain_graph=True)
    assert gradient.data_ptr() == saved.data_ptr()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(losses.sum(), logits)

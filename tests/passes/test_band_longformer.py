import pytest
import torch

import fxfuse
from fxfuse.planner.choice import Trade
from tests.passes.harness import rewritten_like_eager

transformers = pytest.importorskip("transformers")


class Layer(torch.nn.Module):
    def __init__(self, has_global, width=12, window=8):
        from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

        super().__init__()
        config = transformers.LongformerConfig(
            hidden_size=width, num_attention_heads=3, attention_window=[window]
        )
        self.attention, self.has_global = LongformerSelfAttention(config, 0), has_global

    def forward(self, hidden, kinds):
        mask = kinds * torch.finfo(hidden.dtype).max
        return self.attention(hidden, mask, mask < 0, mask > 0, self.has_global)[0]


@pytest.mark.parametrize(("batch", "length", "has_global"), [(2, 24, False), (1, 8, False), (2, 16, True)])
def test_chunks_become_bands(batch, length, has_global):
    kinds = torch.zeros(batch, length, dtype=torch.long)
    kinds[-1, -3:], kinds[:, 0] = -1, has_global
    rewritten = rewritten_like_eager(
        Layer(has_global), torch.randn(batch, length, 12), kinds, disable=["contraction"]
    )
    summaries = [rewrite.summary for rewrite in rewritten.findings.rewrites]
    assert summaries == ["9 diagonals as band_scores"] * 2 + ["9 diagonals as band_apply"]
    assert not any(node.target == "as_strided" for graph in rewritten.graphs for node in graph.graph.nodes)


def test_the_weights_of_a_softmax_are_applied_as_a_band_for_any_gain(monkeypatch):
    monkeypatch.setattr(Trade, "pays", lambda *_: False)
    inputs = torch.empty(2, 4096, 192, device="meta"), torch.empty(2, 4096, dtype=torch.long, device="meta")
    report = fxfuse.explain(Layer(False, 192, 512), inputs, target="cpu", lower="eager")
    assert [x.summary for x in report.rewrites] == ["513 diagonals as band_apply"]

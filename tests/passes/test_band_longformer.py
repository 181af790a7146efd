import pytest
import torch

from tests.passes.harness import rewritten_like_eager

transformers = pytest.importorskip("transformers")


class Layer(torch.nn.Module):
    def __init__(self, has_global):
        from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

        super().__init__()
        config = transformers.LongformerConfig(hidden_size=12, num_attention_heads=3, attention_window=[8])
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

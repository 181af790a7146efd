import pytest
import torch

from tests.passes.harness import rewritten_like_eager

hf = pytest.importorskip("transformers")


def sam(attention):
    config = hf.SamVisionConfig(
        hidden_size=8, output_channels=4, num_hidden_layers=1, num_attention_heads=2, mlp_dim=8,
        image_size=12, patch_size=2, window_size=4, global_attn_indexes=[], attn_implementation=attention,
    )  # fmt: skip
    return hf.SamVisionModel(config).vision_encoder.layers[0], torch.randn(2, 6, 6, 8)


def vitdet(attention):
    config = hf.VitDetConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=12, patch_size=2,
        use_relative_position_embeddings=True, attn_implementation=attention,
    )  # fmt: skip
    return hf.VitDetModel(config).encoder.layer[0], torch.randn(2, 8, 5, 7)  # its tables are interpolated


@pytest.mark.parametrize("make, attention", [(sam, "eager"), (sam, "sdpa"), (vitdet, "eager")])
def test_a_layer(make, attention):
    layer, image = make(attention)
    for parameter in layer.parameters():  # the tables start at zero
        torch.nn.init.normal_(parameter, std=0.5)
    rewritten = rewritten_like_eager(layer.eval(), image, disable="contraction,band")
    assert rewritten.kinds == ["rel_pos"] and "fxfuse.rel_pos_attention" in rewritten.graphs[-1].code

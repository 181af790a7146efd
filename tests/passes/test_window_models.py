import pytest
import torch

from tests.passes.harness import Rewritten, assert_close, rewritten_like_eager

hf = pytest.importorskip("transformers")

LENGTH = 20
TEXT = {
    "vocab_size": 30, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 4,
    "num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False,
    "initializer_range": 0.5,
}  # fmt: skip
DECODER = {"num_key_value_heads": 2, "sliding_window": 6}
SETTINGS = {
    "mistral": DECODER,
    "gemma2": DECODER,
    "modernbert": {
        "layer_types": ["sliding_attention"],
        "local_attention": 6,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
}


class Encoder(torch.nn.Module):
    def __init__(self, name, attention):
        super().__init__()
        config = hf.AutoConfig.for_model(name, **TEXT, **SETTINGS[name])
        self.net = hf.AutoModel.from_config(config, attn_implementation=attention).eval()

    def forward(self, tokens, mask=None):
        return self.net(input_ids=tokens, attention_mask=mask).last_hidden_state


def text(length=LENGTH):
    """Padded so far on each side that some queries see no key."""
    mask = torch.ones(2, length, dtype=torch.long)
    mask[0, :5] = mask[1, -7:] = 0
    return torch.randint(3, 30, (2, length)), mask


@pytest.mark.parametrize(
    "name, attention, padded, keys",
    [
        ("mistral", "eager", True, "from i-5 to i, less padding"),
        ("mistral", "sdpa", False, "from i-5 to i"),
        ("modernbert", "eager", True, "from i-3 to i+3, less padding"),
        ("gemma2", "eager", False, "from i-5 to i"),
    ],
)
def test_no_dense_mask_is_built(name, attention, padded, keys):
    inputs = text()[: 1 + padded]
    rewritten = rewritten_like_eager(Encoder(name, attention), *inputs, disable="contraction")
    (rewrite,) = rewritten.findings.rewrites
    assert rewrite.kind == "window_attention" and rewrite.summary.endswith(keys)
    fakes = (node.meta.get("example_value") for node in rewritten.graphs[-1].graph.nodes)
    assert not any(isinstance(x, torch.Tensor) and x.shape[-2:] == (LENGTH, LENGTH) for x in fakes)


@torch.no_grad()
def test_many_lengths():
    model = Encoder("mistral", "sdpa")
    rewritten = Rewritten(model, disable="contraction")
    for length in range(12, 32):
        inputs = text(length)
        assert_close(rewritten(*inputs), model(*inputs))
    assert rewritten.kinds == ["window_attention"] * 2 and len(rewritten.graphs) == 2
